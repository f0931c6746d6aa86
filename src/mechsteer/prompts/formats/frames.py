"""Parquet files, DataFrames and Hugging Face datasets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from mechsteer.errors import InputError
from mechsteer.prompts.formats.table import MAX_BYTES, MAX_ROWS, Row, Table, is_blank, limited, require_within


def read_parquet(content: bytes) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def records(file: Any) -> Iterator[dict[str, object]]:
        size = 0
        for batch in file.iter_batches(batch_size=128):  # repeated values unpack to more than is declared
            size += batch.nbytes
            require_within(size, MAX_BYTES, "bytes unpacked")
            yield from batch.to_pylist()

    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        require_within(file.metadata.num_rows, MAX_ROWS, "rows")
        require_within(sum(group.total_byte_size for group in groups), MAX_BYTES, "bytes unpacked")
        return _table(enumerate(records(file)))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"It is damaged or not a Parquet file ({error}). Export it again.") from error


def read_frame(frame: Any) -> Table:
    require_within(len(frame), MAX_ROWS, "rows")
    frame = frame.to_frame() if frame.ndim == 1 else frame
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    names = [str(name) for name in frame.columns]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"It has two columns named {twice[0]!r}. Rename or drop one.")
    rows = frame.itertuples(index=False, name=None)
    gaps = frame.isna().to_numpy().tolist()
    records = (
        {name: None if gap else cell for name, cell, gap in zip(names, row, missing, strict=True)}
        for row, missing in zip(rows, gaps, strict=True)
    )
    return _table(enumerate(records))


def read_dataset(dataset: Any) -> Table:
    if isinstance(dataset, dict):
        if len(dataset) != 1:
            raise InputError(f"It has the splits {', '.join(map(str, dataset))}. Pass one: dataset[NAME].")
        (dataset,) = dataset.values()
    require_within(getattr(dataset, "num_rows", 0), MAX_ROWS, "rows")
    # A ClassLabel column stores numbers, with -1 for none.
    classes = {
        column: dict(enumerate(feature.names))
        for column, feature in (dataset.features or {}).items()
        if hasattr(feature, "int2str")
    }
    records = (
        record | {column: names.get(record[column]) for column, names in classes.items()}
        for record in dataset.with_format(None)
    )
    return _table(enumerate(records))


def _table(records: Iterable[tuple[int, dict[str, object]]]) -> Table:
    # A gap in a lone column is no blank row: it is what pandas makes of the prompt "NA".
    return Table(
        [
            Row(f"row {number} (counted from 0)", record)
            for number, record in limited(records)
            if len(record) == 1 or not all(map(is_blank, record.values()))
        ]
    )
