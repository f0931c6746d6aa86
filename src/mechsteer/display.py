"""Tables and progress bars for the terminal and for notebooks."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from html import escape
from typing import TYPE_CHECKING

from tqdm.auto import tqdm

if TYPE_CHECKING:
    from pandas import DataFrame

_in_progress = ContextVar("in_progress", default=False)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def is_first_process() -> bool:
    """False for all but one of the processes that torchrun or accelerate starts."""
    return int(os.environ.get("RANK", 0)) <= 0


@contextlib.contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], object]]:
    """A bar on stderr for work that takes over a second. Only the outermost one shows."""
    silent = _in_progress.get() or not is_first_process()
    hidden = {"disable": True} if silent else {}  # otherwise TQDM_DISABLE decides
    with tqdm(desc=description, total=total, delay=1, leave=False, **hidden) as bar:
        token = _in_progress.set(True)
        try:
            yield bar.update
        finally:
            _in_progress.reset(token)


def cell(value: object) -> str:
    """An undefined number reads "n/a", never 0, and neither does a small one such as a p-value."""
    if value is None or value != value:
        return "n/a"
    if not type(value).__name__.startswith("float"):  # numpy's too, but not an Estimate
        return str(value)
    return f"{value:.0e}" if value and f"{value:.3f}".lstrip("-") == "0.000" else f"{value:.3f}"


def one_line(text: str) -> str:
    """Control characters spelled out, so that a prompt or reply cannot drive the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def table(rows: Iterable[Mapping[str, object]]) -> DataFrame:
    """A DataFrame whose cells stay as they are, so that an estimate keeps its interval."""
    from pandas import DataFrame

    return DataFrame(list(rows), dtype=object)


def _lines(frame: DataFrame) -> Iterator[list[str]]:
    """The header and each row, as text."""
    for row in [] if frame.empty else [frame.columns, *frame.to_numpy(dtype=object)]:
        yield [one_line(cell(value)) for value in row]


def _as_text(title: str, frame: DataFrame) -> str:
    lines = list(_lines(frame))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join([one_line(title), *("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)])


def _as_html(title: str, frame: DataFrame) -> str:
    rows = (
        "".join(f"<{tag}>{escape(text)}</{tag}>" for text in line)
        for number, line in enumerate(_lines(frame))
        for tag in ["td" if number else "th"]
    )
    return f"<p><b>{escape(title)}</b></p><table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


class Tabular:
    """A result that prints, and displays in a notebook, as titled tables."""

    def tables(self) -> dict[str, DataFrame]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(_as_text(*titled) for titled in self.tables().items())

    def _repr_html_(self) -> str:
        tables = "".join(_as_html(*titled) for titled in self.tables().items())
        return f'<div class="tex2jax_ignore mathjax_ignore">{tables}</div>'  # "$" in a prompt is no formula
