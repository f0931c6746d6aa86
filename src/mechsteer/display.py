"""Tables and progress bars for the terminal and for notebooks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from html import escape
from typing import TYPE_CHECKING

from tqdm.auto import tqdm

if TYPE_CHECKING:
    from pandas import DataFrame

_in_progress = ContextVar("in_progress", default=False)


@contextlib.contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], object]]:
    """A bar on stderr for work that takes over a second. Only the outermost one shows."""
    hidden = {"disable": True} if _in_progress.get() else {}  # otherwise TQDM_DISABLE decides
    with tqdm(desc=description, total=total, delay=1, leave=False, **hidden) as bar:
        token = _in_progress.set(True)
        try:
            yield bar.update
        finally:
            _in_progress.reset(token)


def cell(value: object) -> str:
    """An undefined number reads "n/a", never 0."""
    if value is None or value != value:
        return "n/a"
    return f"{value:.3f}" if type(value).__name__.startswith("float") else str(value)


def table(rows: Iterable[Mapping[str, object]]) -> DataFrame:
    """A DataFrame whose cells stay as they are, so that an estimate keeps its interval."""
    from pandas import DataFrame

    return DataFrame(list(rows), dtype=object)


def text_table(frame: DataFrame) -> DataFrame:
    return table(
        {name: cell(value) for name, value in zip(frame.columns, row, strict=True)}
        for row in frame.to_numpy()
    )


class Tabular:
    """A result that prints, and displays in a notebook, as titled tables."""

    def tables(self) -> dict[str, DataFrame]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(
            title if frame.empty else f"{title}\n{text_table(frame).to_string(index=False)}"
            for title, frame in self.tables().items()
        )

    def _repr_html_(self) -> str:
        return "".join(
            f"<p><b>{escape(title)}</b></p>{'' if frame.empty else text_table(frame).to_html(index=False)}"
            for title, frame in self.tables().items()
        )
