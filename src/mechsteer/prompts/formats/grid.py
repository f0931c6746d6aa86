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
    top = lines[:HEADER_ROWS]
    widest = max(top, key=lambda line: len(line.filled), default=Line("", ()))
    if not widest.filled:
        raise InputError("It holds no prompts. Check that it was saved in full.")
    named = [index for index, line in enumerate(top) if columns.score(line.cells)]
    if not named:
        raise InputError(f"{columns.missing(f'{widest.place} has', widest.filled)}, or add a header row.")
    best = max(named, key=lambda index: columns.score(top[index].cells))
    index, *later = (index for index in named if len(top[index].filled) >= len(top[best].filled))
    if later and later[0] <= index + 2 and [key(str(cell))[-1:] for cell in top[index].filled] == ["s"]:
        index = later[0]  # the title "Prompts" above the header "prompt"
    _require_clear(lines, index, columns)
    return index


def _require_clear(lines: Sequence[Line], index: int, columns: Columns) -> None:
    header, above = lines[index], [line for line in lines[:index] if line.filled]
    for line in above:
        if str(line.filled[0]).startswith("```"):
            raise InputError(f"There is a Markdown code fence at {line.place}. Delete both fences.")
    # A usual name can be a mere value, as "question" is in a column of types.
    width = len(header.filled)
    if width == 1:
        doubtful = len(above) > 1 and key(str(header.filled[0])) != "prompt"
    else:
        doubtful = columns.score(header.cells) < width
    if doubtful and index and len(lines[index - 1].filled) >= width:
        raise InputError(
            f"It is unclear whether {header.place} is the header or, like the row above, data. Delete "
            "what is above the header, or name the prompts' column with columns={'text': NAME}."
        )
    below = next((line for line in lines[index + 1 :] if line.filled), header)
    if width == 1 and not all(map(is_blank, below.cells[header.cells.index(header.filled[0]) + 1 :])):
        raise InputError(
            f"One column is named in {header.place}, but {below.place} has more cells. If it is the header, "
            "name every column and quote cells that hold a separator. If it is a title, delete it."
        )


def below_header(header: Line, body: Sequence[Line], columns: Columns) -> Table:
    names = ["" if cell is None else str(cell).strip() for cell in header.cells]
    for field, name in columns.find(list(dict.fromkeys(names))).items():
        if names.count(name) > 1:
            raise InputError(f"The {field} column {name!r} is in {header.place} twice. Rename one of them.")
    telling = [key(name) not in _COUNTERS or columns.score([name]) > 0 for name in names]
    rows = []
    for line in body:
        if line.filled == header.filled:
            raise InputError(f"The header is repeated at {line.place}. Delete that row.")
        # A row with nothing but its index is blank.
        if any(tells and not is_blank(cell) for tells, cell in zip(telling, line.cells, strict=False)):
            rows.append(Row(line.place, dict(zip(names, line.cells, strict=False))))
    return Table(rows, padded=True)
