"""JSON and JSON Lines, whichever of the two the extension claims."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mechsteer.errors import InputError
from mechsteer.prompts.chat import is_conversation
from mechsteer.prompts.columns import Columns, key
from mechsteer.prompts.formats.table import Row, Table, Unreadable, is_blank, limited

_VALUE_START = re.compile(r"[^\s\ufeff]")  # joined files keep their byte-order marks


def read_json(text: str, columns: Columns) -> Table:
    values = limited(_values(text))
    if len(values) == 1 and (items := _items(values[0][1], columns)) is not None:
        return read_items(items)
    return _table(values)


def read_items(items: Iterable[object]) -> Table:
    return _table(limited((f"item {number}", item) for number, item in enumerate(items, start=1)))


def _table(values: list[tuple[str, Any]]) -> Table:
    rows = []
    for place, value in values:
        if is_conversation(value):
            rows.append(Row(place, {"messages": value}))
        elif not isinstance(value, str | Mapping):
            raise InputError(
                f"{place.capitalize()} is {value!r:.60}, not a prompt. Write a string in quotes, "
                'or an object such as {"prompt": "..."}.'
            )
        elif not is_blank(value):
            rows.append(Row(place, value))
    return Table(rows)


def _values(text: str) -> Iterator[tuple[str, Any]]:
    # A fraction stays as it was written: 1.10 is not 1.1 in a prompt. pandas writes a missing value as NaN.
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=str, parse_constant=lambda _: None)
    line, start, end = 1, 0, 0
    while found := _VALUE_START.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"Line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}), at "
                f"{text[error.pos : error.pos + 30]!r}. Look there and just before for a comment, a code "
                "fence, a spare comma or a cut-off line. For plain lines, pass format='txt'."
            ) from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"The value at line {line} is too deep or too long. Remove it.") from error
        yield f"line {line}", value


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    record = dict(pairs)
    if len(record) < len(pairs):
        twice = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
        record |= dict.fromkeys(twice, Unreadable("is given twice. Keep one"))
    return record


def _items(value: Any, columns: Columns) -> list[Any] | None:
    """The records of a document that holds many, or None when it is one record itself."""
    if isinstance(value, list):
        return None if is_conversation(value) else value
    if not isinstance(value, dict):
        return None
    many = {
        name: part for name, part in value.items() if isinstance(part, list) and not is_conversation(part)
    }
    holders = [name for name in value if columns.score([name])]
    if holders and all(isinstance(part, dict) and "".join(part).isdigit() for part in value.values()):
        rows = dict.fromkeys(row for part in value.values() for row in part)  # as DataFrame.to_json() writes
        return [{name: part.get(row) for name, part in value.items()} for row in rows]
    if holders and holders[0] not in many:
        return None
    shared = {name: part for name, part in value.items() if key(name) in ("label", "category", "system")}
    if len(many) == 1:  # {"prompts": [...]}, perhaps beside a description
        ((name, items),) = many.items()
        if not holders and len(value) > 1 and name != "data" and all(isinstance(item, str) for item in items):
            return None  # one record with a list of tags
        records = ({name if holders else "text": item} if isinstance(item, str) else item for item in items)
        return [shared | record if isinstance(record, dict) else record for record in records]
    if holders and len({len(part) for part in many.values()}) == 1:  # a list for each column
        return [shared | dict(zip(many, row, strict=True)) for row in zip(*many.values(), strict=True)]
    if many:
        raise InputError(
            f"It holds several lists ({', '.join(many):.200}) that are not the columns of one table. Save "
            "each in its own file, or pass one list to load_prompts."
        )
    return None
