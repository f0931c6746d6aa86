"""Prompts from files, DataFrames and datasets."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mechsteer.errors import InputError, require_choice
from mechsteer.prompts.columns import Columns
from mechsteer.prompts.formats.delimited import read_delimited, read_lines
from mechsteer.prompts.formats.frames import read_dataset, read_frame, read_parquet
from mechsteer.prompts.formats.json_values import read_items, read_json
from mechsteer.prompts.formats.table import MAX_BYTES, Table, require_within
from mechsteer.prompts.formats.text import decode
from mechsteer.prompts.prompt_set import PromptSet
from mechsteer.prompts.records import to_prompts
from mechsteer.storage import PathLike

_TEXT_READERS = {
    "csv": read_delimited,
    "tsv": read_delimited,
    "json": read_json,
    "jsonl": read_json,
    "ndjson": read_json,
    "txt": read_lines,
}
FORMATS = (*_TEXT_READERS, "parquet", "xlsx")


def load_prompts(
    source: PathLike | Iterable[Any],
    label: str | None = None,
    *,
    columns: Mapping[str, str | None] | None = None,
    format: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    verbatim: bool = False,
) -> PromptSet:
    """Read a file, a DataFrame, a Hugging Face dataset, or a list of strings or records.

    `label` labels every row, in place of a label column; A/B pairs keep their labels and take it as their
    category. `columns` maps a field to its column, or to None to leave it unread. `format` stands in for the
    extension, `sheet` picks a workbook's sheet, and `encoding` names a text file's. `verbatim` keeps outer
    spaces and decomposed accents. Whatever is ambiguous raises an `InputError` that names the row.
    """
    if label is not None and not (isinstance(label, str) and label.strip()):
        raise InputError(f"A label must be a non-empty string, not {label!r}.")
    if format is not None:
        require_choice("format", format, FORMATS)
    names = Columns({**(columns or {}), **({"label": None} if label else {})})
    try:
        if isinstance(source, str | os.PathLike):
            table = _read_file(Path(source).expanduser(), names, format, sheet, encoding)
        else:
            table = _read_object(source)
        return PromptSet(to_prompts(table, names, label, verbatim=verbatim))
    except InputError as error:
        name = source if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"
        raise InputError(f"Cannot load {name}. {error}") from error.__cause__


def _read_file(
    path: Path, columns: Columns, format: str | None, sheet: str | None, encoding: str | None
) -> Table:
    try:
        require_within(path.stat().st_size, MAX_BYTES, "bytes")
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise InputError(f"{error.strerror}. Give the path of a prompt file.") from error
    require_within(len(content), MAX_BYTES, "bytes")
    format = format or path.suffix.lower().removeprefix(".")
    if format not in FORMATS:
        raise InputError(
            f"Its extension is none of {', '.join(FORMATS)}. Save it as one of them or, if it is one, "
            "say which with format=."
        )
    if not content:
        raise InputError("It is empty. Check that it was saved in full.")
    if format == "xlsx":
        from mechsteer.prompts.formats.workbook import read_workbook  # openpyxl is slow to import

        return read_workbook(content, columns, sheet)
    if sheet is not None:
        raise InputError("Only a workbook has sheets. Leave out sheet=.")
    if format == "parquet":
        return read_parquet(content)
    return _TEXT_READERS[format](decode(content, encoding), columns)


def _read_object(source: object) -> Table:
    # Told by their attributes, so that neither pandas nor datasets has to be imported.
    if hasattr(source, "iloc"):
        return read_frame(source)
    if hasattr(source, "with_format"):
        return read_dataset(source)
    if isinstance(source, list | tuple):
        return read_items(source)
    raise InputError(
        "Pass a path, a pandas DataFrame, a Hugging Face dataset, or a list of strings or records."
    )
