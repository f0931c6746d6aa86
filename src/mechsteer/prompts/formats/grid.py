"""Finding the header in rows of cells, as CSV files and spreadsheets have them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mechsteer.errors import InputError
from mechsteer.prompts.columns import Columns, key
from mechsteer.prompts.formats.table import Row, Table, is_blank

HEADER_ROWS = 30
_COUNTERS = {"", "id", "index", "unnamed0", "#"}


class Line(NamedTuple):
    place: str
    cells: Sequence[object]

    @property
    def filled(self) -> list[object]:
        return [cell for cell in self.cells if not is_blank(cell)]


def header_score(lines: Sequence[Line], columns: Columns) -> int:
    return max((columns.score(line.cells) for line in lines[:HEADER_ROWS]), default=0)


def find_header(lines: Sequence[Line], columns: Columns) -> int:
    """The index of the line that names the most fields. What is above it is a title."""
    score = header_score(lines, columns)
    if not score:
        first = max(lines[:HEADER_ROWS], key=lambda line: len(line.filled), default=Line("", ()))
        if not first.filled:
            raise InputError("It holds no prompts. Check that it was saved in full.")
        raise InputError(f"{columns.missing(f'{first.place} has', first.filled)}, or add a header row.")
    # Of two such lines with only a title's plural in the first ("Prompts", then "prompt"), take the second.
    found = [index for index, line in enumerate(lines[:HEADER_ROWS]) if columns.score(line.cells) == score]
    titled = len(lines[found[0]].filled) == 1 and key(str(lines[found[0]].filled[0])).endswith("s")
    index = found[1] if titled and found[1:] and found[1] - found[0] <= 2 else found[0]

    header, above = lines[index], [line for line in lines[:index] if line.filled]
    for line in above:
        if str(line.filled[0]).startswith("```"):
            raise InputError(f"{line.place.capitalize()} is a Markdown code fence. Delete both fences.")
    # One usual name can be a mere value, as "question" is in a column of types.
    lone_title = len(above) == len(header.filled) == 1
    if score == 1 and index and not lone_title and len(lines[index - 1].filled) >= len(header.filled):
        raise InputError(
            f"{header.place.capitalize()} could be the header or, like the row above it, data. Delete "
            "what is above the header, or name the prompts' column with columns={'text': NAME}."
        )
    return index


def below_header(header: Line, body: Sequence[Line], columns: Columns) -> Table:
    names = ["" if cell is None else str(cell).strip() for cell in header.cells]
    for field, name in columns.find(list(dict.fromkeys(names))).items():
        if names.count(name) > 1:
            raise InputError(f"The {field} column {name!r} is in {header.place} twice. Rename one of them.")
    telling = [key(name) not in _COUNTERS or columns.score([name]) > 0 for name in names]
    rows = []
    for line in body:
        if line.filled == header.filled:
            raise InputError(f"{line.place.capitalize()} repeats the header. Delete it.")
        # A row with nothing but its index is blank.
        if any(tells and not is_blank(cell) for tells, cell in zip(telling, line.cells, strict=False)):
            rows.append(Row(line.place, dict(zip(names, line.cells, strict=False))))
    return Table(rows, padded=True)
