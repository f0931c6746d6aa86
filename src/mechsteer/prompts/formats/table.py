"""What every format is read into, and how large it may be."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeVar

from mechsteer.errors import InputError

MAX_BYTES = 200_000_000
MAX_ROWS = 1_000_000
MAX_CELLS = 20_000_000
MAX_CHARACTERS = 1_000_000
Item = TypeVar("Item")


class Row(NamedTuple):
    """`place` is how the user finds it, such as "line 7". A string in `cells` is a bare prompt."""

    place: str
    cells: Mapping[str, object] | str


@dataclass(frozen=True)
class Table:
    """`padded` marks formats that people edit in place, where spaces around a prompt are accidents."""

    rows: list[Row]
    padded: bool = False


@dataclass(frozen=True)
class Unreadable:
    """A cell whose text is lost. It is an error only in a column that is used."""

    reason: str


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def require_within(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(f"It holds more than {limit:,} {unit}, the limit. Load a sample, or split it up.")


def limited(rows: Iterable[Item]) -> list[Item]:
    """Stops reading at the limit, so an endless source is refused too."""
    kept = list(islice(rows, MAX_ROWS + 1))
    require_within(len(kept), MAX_ROWS, "rows")
    return kept
