"""Excel workbooks."""

from __future__ import annotations

import functools
import io
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

import openpyxl

from mechsteer.errors import InputError, require_choice
from mechsteer.prompts.columns import Columns
from mechsteer.prompts.formats.grid import HEADER_ROWS, Line, below_header, find_header, header_score
from mechsteer.prompts.formats.table import (
    MAX_BYTES,
    MAX_CELLS,
    Table,
    Unreadable,
    is_blank,
    limited,
    require_within,
)

_AS_TEXT = "Format the column as text and type the cell again"


def read_workbook(content: bytes, columns: Columns, sheet: str | None) -> Table:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it drops
            lines = _read_sheet(content, columns, sheet)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(
            f"It is damaged, has a password or is not an xlsx workbook ({error}). Save it as xlsx or CSV."
        ) from error
    index = find_header(lines, columns)
    table = below_header(lines[index], lines[index + 1 :], columns)
    _warn_of_gaps(table, columns)
    return table


def _warn_of_gaps(table: Table, columns: Columns) -> None:
    """A merged cell has its value in the first row only, and openpyxl's streaming reader shows no merges."""
    rows = [(place, cells) for place, cells in table.rows if not isinstance(cells, str)]
    found = columns.find(list({name for _, cells in rows for name in cells}))
    for name in filter(None, map(found.get, ("category", "group", "system"))):
        gaps = [place for place, cells in rows if is_blank(cells.get(name))]
        if 0 < len(gaps) < len(rows):
            warnings.warn(f"{name!r} is empty at {gaps[0]}. If cells are merged, fill each in.", stacklevel=5)


def _read_sheet(content: bytes, columns: Columns, name: str | None) -> list[Line]:
    # zipfile never unpacks more than an entry declares, so the declared sizes can be trusted.
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        require_within(sum(entry.file_size for entry in archive.infolist()), MAX_BYTES, "bytes unpacked")
    book = _Book(content)
    if name is not None:
        require_choice("sheet", name, book.open(False).sheetnames)
        return limited(book.lines(name))
    names = [sheet.title for sheet in book.open(False).worksheets if sheet.sheet_state == "visible"]
    tables = [name for name in names if header_score(list(islice(book.lines(name), HEADER_ROWS)), columns)]
    if len(tables) > 1:
        raise InputError(
            f"The sheets {' and '.join(map(repr, tables))} each hold prompts. "
            f"Load them one at a time, as in sheet={tables[0]!r}."
        )
    return limited(book.lines((tables or names)[0]))


class _Book:
    """openpyxl shows formulas or their saved results. It takes both to tell a lost result from a blank."""

    def __init__(self, content: bytes) -> None:
        self.open = functools.cache(
            lambda results: openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=results)
        )

    def _rows(self, name: str, *, results: bool) -> Iterator[Any]:
        sheet = self.open(results)[name]
        sheet.reset_dimensions()  # some exporters declare too small a range, which would drop rows
        yield from sheet.iter_rows()

    def lines(self, name: str) -> Iterator[Line]:
        results, count = enumerate(self._rows(name, results=True), start=1), 0
        for number, row in enumerate(self._rows(name, results=False), start=1):
            count += len(row)
            require_within(count, MAX_CELLS, "cells")
            saved = row
            if any(cell.data_type == "f" for cell in row):
                saved = next(cells for reached, cells in results if reached == number)
            yield Line(f"row {number} of sheet {name!r}", list(map(_value, row, saved)))


def _value(cell: Any, saved: Any) -> object:
    value = saved.value
    if value is None:
        lost = cell.data_type == "f" and saved.data_type != "str"
        return Unreadable(f"is a formula with no saved result. {_AS_TEXT}") if lost else None
    if saved.data_type == "e":
        return Unreadable(f"is the spreadsheet error {value}. {_AS_TEXT}")
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")  # Excel's escape for a carriage return
    if saved.data_type != "b" and saved.number_format not in ("General", "@", "0"):
        return Unreadable(f"is stored as {value} but shown in the format {saved.number_format!r}. {_AS_TEXT}")
    return value
