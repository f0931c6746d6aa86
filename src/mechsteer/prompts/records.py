"""Rows as prompts."""

from __future__ import annotations

import numbers
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mechsteer.errors import InputError
from mechsteer.prompts.chat import is_conversation, read_conversation, read_turns
from mechsteer.prompts.columns import Columns
from mechsteer.prompts.formats.table import (
    MAX_BYTES,
    MAX_CHARACTERS,
    Table,
    Unreadable,
    is_blank,
    require_within,
)
from mechsteer.prompts.prompt import UNLABELLED, Prompt, fold
from mechsteer.storage import digest

PAIR_LABELS = ("matching", "not_matching")
_NAMES = ("label", "category", "group")


def to_prompts(table: Table, columns: Columns, label: str | None, *, verbatim: bool) -> list[Prompt]:
    found = _find(table, columns)
    records = [_fields(cells, found) for _, cells in table.rows]
    # A workbook stores a repeated text once, so a small file can still hold too much.
    size = sum(len(cell) for record in records for cell in record.values() if isinstance(cell, str))
    require_within(size, MAX_BYTES, "characters")
    labelled = any("label" in record for record in records)
    spellings: dict[tuple[str, str], tuple[str, str]] = {}
    prompts = []
    for (place, _), record in zip(table.rows, records, strict=True):
        try:
            parts = _parts(record, found)
            if not verbatim:
                parts = _tidied(parts, table.padded)
            if any(name in parts for name in PAIR_LABELS):
                prompts += _pair(parts, label)
                continue
            if labelled and "label" not in parts:
                raise InputError("The label is missing, but other rows have one. Fill it in, or pass label=.")
            _require_one_spelling(parts, place, spellings)
            parts.setdefault("label", label or UNLABELLED)
            prompts.append(Prompt(**parts))
        except InputError as error:
            raise InputError(f"At {place}: {error}") from None
    if not prompts:
        raise InputError("It holds no prompts. Check that it was saved in full.")
    return prompts


def _find(table: Table, columns: Columns) -> dict[str, str]:
    names = list(
        dict.fromkeys(str(name) for _, cells in table.rows if not isinstance(cells, str) for name in cells)
    )
    found = columns.find(names) if table.rows else {}
    if names and not found.keys() & {"text", "messages"}:
        if names != ["0"]:  # what pandas calls a lone column without a name
            raise InputError(f"{columns.missing('it has', names)}.")
        return {"text": names[0]}
    return found


def _fields(cells: Mapping[str, object] | str, found: dict[str, str]) -> dict[str, object]:
    if isinstance(cells, str):
        return {"text": cells}
    return {field: cells[name] for field, name in found.items() if not is_blank(cells.get(name))}


def _parts(record: dict[str, object], found: dict[str, str]) -> dict[str, Any]:
    chat: dict[str, Any] = {}
    if "messages" in record or is_conversation(record.get("text")):
        text = record.pop("text", None)
        chat = read_conversation(record.pop("messages", text))
    if "history" in record:
        chat["history"] = (*read_turns(record.pop("history")), *chat.get("history", ()))
    parts = {field: _text(field, found.get(field, field), value) for field, value in record.items()}
    for field, value in chat.items():
        if field != "history" and parts.get(field, value) != value:
            raise InputError(
                f"The messages and the column {found[field]!r} each give a {field}. "
                f"Remove one, or pass columns={{{field!r}: None}}."
            )
        if not is_blank(value):
            parts[field] = value
    if "text" not in parts:
        raise InputError(
            "The prompt is empty. Fill it in or delete the row. "
            "(pandas reads a prompt such as NA as missing, unless keep_default_na=False.)"
        )
    for value in parts.values():
        for text in [value] if isinstance(value, str) else [text for _, text in value]:
            _require_usable(text)
    return parts


def _text(field: str, column: str, value: object) -> str:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Unreadable):
        raise InputError(f"{column!r} {value.reason}.")
    if isinstance(value, float) and value.is_integer():  # one gap turns a column of integers into floats
        return str(int(value))
    if isinstance(value, numbers.Number) or getattr(value, "dtype", None) == "bool":
        return str(value)
    fix = (
        "name another column with columns={'text': NAME}"
        if field == "text"
        else f"pass columns={{{field!r}: None}}"
    )
    raise InputError(f"{column!r} holds {value!r:.60}, not text. Make it text, or {fix}.")


def _require_usable(text: str) -> None:
    require_within(len(text), MAX_CHARACTERS, "characters in one cell")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text holds {text[error.start]!r}, half of a character that was cut in two. Remove it."
        ) from None


def _tidied(parts: dict[str, Any], padded: bool) -> dict[str, Any]:
    """One spelling for accents, and no accidental spaces. Those of a reply are tokens, and stay."""
    tidy = {field: _composed(value) for field, value in parts.items()}
    for field in parts.keys() & {*_NAMES, *(("text", "system") if padded else ())}:
        tidy[field] = tidy[field].strip()
    return tidy


def _composed(value: Any) -> Any:
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else tuple(map(_composed, value))


def _pair(parts: dict[str, Any], label: str | None) -> list[Prompt]:
    answers = {name: parts.pop(name, None) for name in PAIR_LABELS}
    if None in answers.values() or len(set(answers.values())) == 1:
        raise InputError("A pair needs two different answers, one matching and one not. Mend or delete it.")
    own_label = parts.pop("label", None)
    parts["category"] = label or parts.get("category", own_label)
    parts.setdefault("group", f"pair-{digest(fold(parts['text']))}")
    return [replace(Prompt(**parts), label=name, response=answer) for name, answer in answers.items()]


def _require_one_spelling(
    parts: dict[str, Any], place: str, seen: dict[tuple[str, str], tuple[str, str]]
) -> None:
    """A stray "Attack" would be a class of its own, and so left out of every fit in silence."""
    for field in ("label", "category"):
        if (name := parts.get(field)) is not None:
            plain = fold(unicodedata.normalize("NFKC", name)).strip(".\0\ufeff\u200b")
            first, first_place = seen.setdefault((field, plain), (name, place))
            if first != name:
                raise InputError(
                    f"The {field} {name!r} is spelled {first!r} at {first_place}. Spell them alike, "
                    f"or leave the column out with columns={{{field!r}: None}}."
                )
