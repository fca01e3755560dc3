"""The records of a Parquet or Arrow file, one at a time."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from hyperlaunch.data.sources.formats import format_of
from hyperlaunch.data.sources.text import Advance
from hyperlaunch.errors import InputError

_BATCH_ROWS = 256


def read_columnar(file: Path, names: Collection[str], advance: Advance) -> Iterator[tuple[int, Any]]:
    try:
        import pyarrow
    except ImportError:
        raise InputError(f"{file} needs pyarrow. Run: pip install 'hyperlaunch[parquet]'") from None
    kind, read_batches = (
        ("Arrow", _arrow_batches) if format_of(file) == "arrow" else ("Parquet", _parquet_batches)
    )
    try:
        with file.open("rb") as raw:
            row = 0
            for batch, all_names in read_batches(raw, names, advance):
                rows = batch.to_pylist()
                if rows and not row:
                    # The first row names the columns that are not read, so that they can be reported.
                    rows[0] |= {name: ... for name in all_names if name not in rows[0]}
                yield from enumerate(rows, row + 1)
                row += len(rows)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{file} cannot be read as {kind} ({error}). Copy or write it again.") from None


def _parquet_batches(
    raw: BinaryIO, names: Collection[str], advance: Advance
) -> Iterator[tuple[Any, list[str]]]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
    all_names, size = table.schema_arrow.names, os.fstat(raw.fileno()).st_size
    for batch in table.iter_batches(_BATCH_ROWS, columns=_to_read(all_names, names), use_threads=False):
        advance(size * batch.num_rows // max(table.metadata.num_rows, 1))
        yield batch, all_names


def _arrow_batches(
    raw: BinaryIO, names: Collection[str], advance: Advance
) -> Iterator[tuple[Any, list[str]]]:
    """`datasets` writes Arrow's stream format, and pandas and Polars its file format."""
    import pyarrow

    is_file_format = raw.read(6) == b"ARROW1"
    raw.seek(0)
    if is_file_format:
        reader = pyarrow.ipc.open_file(raw)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = batches = pyarrow.ipc.open_stream(raw)
    all_names, told = reader.schema.names, 0
    for batch in batches:
        advance(raw.tell() - told)
        told = raw.tell()
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            yield batch.slice(start, _BATCH_ROWS).select(_to_read(all_names, names)), all_names


def _to_read(all_names: list[str], names: Collection[str]) -> list[str]:
    """With no wanted column all are read, so that the refusal can list them."""
    return [name for name in all_names if name in names] or all_names


def without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each nested object the fields of all the others, as nulls. They were never written."""
    return {name: _unpadded(value) for name, value in row.items()}


def _unpadded(value: Any) -> Any:
    if type(value) is list and value and type(value[0]) is not int:  # Lists of tokens are long.
        is_map = type(value[0]) is tuple
        return _unpadded(dict(value)) if is_map else [_unpadded(item) for item in value]
    if type(value) is dict:
        return {name: _unpadded(item) for name, item in value.items() if item is not None}
    return value
