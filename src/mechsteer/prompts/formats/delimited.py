"""CSV, TSV and text lines."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from itertools import dropwhile, islice

from mechsteer.errors import InputError
from mechsteer.prompts.columns import Columns
from mechsteer.prompts.formats.grid import HEADER_ROWS, Line, below_header, find_header, header_score
from mechsteer.prompts.formats.table import MAX_BYTES, MAX_CELLS, Row, Table, limited, require_within

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"


def read_delimited(text: str, columns: Columns) -> Table:
    # The header decides the separator: prompts are so full of punctuation that csv.Sniffer guesses wrong.
    tops = {separator: _top(text, separator) for separator in _SEPARATORS}
    separator = max(tops, key=lambda separator: _fit(tops[separator], columns))
    require_within(text.count(separator), MAX_CELLS, "cells")
    top = tops[separator]
    if max((len(line.cells) for line in top if columns.score(line.cells)), default=0) == 1:
        # One column needs no quotes around its commas, unless they split every row alike.
        separator = next((other for other in tops if _splits_alike(tops[other], columns)), _NO_SEPARATOR)
        top = _top(text, separator)
    index = find_header(top, columns)
    names = top[index].cells
    spaced = len(names) > 1 and all(str(name).startswith(" ") for name in names[1:] if name)
    lines = limited(_parse(text, separator, spaced=spaced, strict_from=index))
    header, body = lines[index], [line for line in lines[index + 1 :] if line.filled]
    _require_aligned(header, body)
    return below_header(header, body, columns)


def read_lines(text: str, columns: Columns) -> Table:
    """One prompt a line, unless the first line is a header: Excel saves tables as .txt too."""
    first = text.lstrip().partition("\n")[0]
    if columns.score(first.split("\t")) or header_score(_top(first, ",") + _top(first, ";"), columns) > 1:
        return read_delimited(text, columns)
    if re.match(r'\[?\s*\{\s*"[^"]*"\s*:|[\[{]\s*$', first):
        raise InputError("Its first line looks like JSON. Pass format='json', or give it that extension.")
    lines = enumerate(limited(io.StringIO(text)), start=1)
    return Table(
        [Row(f"line {number}", line.removesuffix("\n")) for number, line in lines if line.strip()],
        padded=True,
    )


def _parse(text: str, separator: str, *, spaced: bool, strict_from: int) -> Iterator[Line]:
    """A title may quote as it likes. Below it, a stray quote could swallow rows, so it is an error."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    stream, start = io.StringIO(text), 1
    for strict, count in ((False, strict_from), (True, None)):
        reader, first = csv.reader(stream, delimiter=separator, skipinitialspace=spaced, strict=strict), start
        try:
            for cells in islice(reader, count):
                yield Line(f"line {start}", cells)
                start = first + reader.line_num
        except csv.Error as error:
            raise InputError(
                f"The row at line {start} has a quote that is not closed where its cell ends ({error}). "
                'Put the whole cell in quotes, and write each quote inside it as "".'
            ) from error


def _top(text: str, separator: str) -> list[Line]:
    lines = _parse(text[:1_000_000], separator, spaced=False, strict_from=HEADER_ROWS)
    return list(islice(lines, HEADER_ROWS))


def _fit(lines: list[Line], columns: Columns) -> tuple[int, int, int]:
    """Most fields named, then the earliest header, then the widest."""
    fits = [(columns.score(line.cells), -index, len(line.cells)) for index, line in enumerate(lines)]
    return max(fits, default=(0, 0, 0))


def _splits_alike(lines: list[Line], columns: Columns) -> bool:
    below = list(dropwhile(lambda line: not columns.score(line.cells), lines))[1:]
    widths = {len(line.cells) for line in below if line.filled}
    return len(widths) == 1 and any(len(line.filled) > 1 for line in below)


def _require_aligned(header: Line, body: list[Line]) -> None:
    named = max(index for index, name in enumerate(header.cells, start=1) if str(name).strip())
    uniform = len({len(line.cells) for line in body}) == 1
    for line in body:
        width = len(line.cells)
        surplus = Line("", line.cells[len(header.cells) :]).filled
        if width < named or surplus or (width > len(header.cells) and not uniform):
            raise InputError(
                f"The row at {line.place} has {width} cell{'s' * (width != 1)}, but the header has "
                f"{len(header.cells)}. Give it one for each column, with quotes around any that holds "
                "a separator or a line break."
            )
