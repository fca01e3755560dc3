"""The records of a Parquet or Arrow file, one at a time."""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from hyperlaunch.data.records.media import FILE_FIELDS, PICTURE_NAME
from hyperlaunch.data.sources.formats import format_of
from hyperlaunch.data.sources.text import Advance
from hyperlaunch.errors import InputError

_BATCH_ROWS = 256


class JsonCell(str):
    """A value of Arrow's JSON type, not yet decoded."""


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
                for column in filter(_holds_json, batch.schema):
                    for values in rows:
                        values[column.name] = _marked(values[column.name], column)
                if rows and not row:
                    # The first row names the columns that are not read, so that they can be reported.
                    rows[0] |= {name: ... for name in all_names if name not in rows[0]}
                yield from enumerate(rows, row + 1)
                row += len(rows)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{file} cannot be read as {kind} ({error}). Copy or write it again.") from None


def class_names(file: Path, columns: Sequence[str]) -> list[str]:
    """Those of the first of these columns that the file has, if `datasets` has stored it as a ClassLabel."""
    if next(read_columnar(file, columns, lambda count: None), None) is None:  # It refuses a broken file.
        return []
    with file.open("rb") as raw:
        read_batches = _arrow_batches if format_of(file) == "arrow" else _parquet_batches
        batch, names = next(read_batches(raw, columns, lambda count: None))
    stored = json.loads((batch.schema.metadata or {}).get(b"huggingface", "{}"))
    column = next((name for name in columns if name in names), None)
    feature = stored.get("info", {}).get("features", {}).get(column)
    is_of_classes = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    return [str(name) for name in feature["names"]] if is_of_classes else []


def _parquet_batches(
    raw: BinaryIO, names: Collection[str], advance: Advance
) -> Iterator[tuple[Any, list[str]]]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
    schema, size = table.schema_arrow, os.fstat(raw.fileno()).st_size
    for batch in table.iter_batches(_BATCH_ROWS, columns=_to_read(schema, names), use_threads=False):
        advance(size * batch.num_rows // max(table.metadata.num_rows, 1))
        yield batch, schema.names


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
    columns, told = _to_read(reader.schema, names), 0
    for batch in batches:
        advance(raw.tell() - told)
        told = raw.tell()
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            yield batch.slice(start, _BATCH_ROWS).select(columns), reader.schema.names


def _to_read(schema: Any, names: Collection[str]) -> list[str]:
    """With no wanted column all are read, so that the refusal can list them."""
    if not any(name in names for name in schema.names):
        return schema.names
    return [x.name for x in schema if x.name in names or PICTURE_NAME.fullmatch(x.name) or _holds_files(x)]


def _children(field: Any) -> list[Any]:
    """The fields of a struct, or the one field that stands for a list's items."""
    return [field.type.field(index) for index in range(field.type.num_fields)]


def _holds_files(field: Any) -> bool:
    children = _children(field)
    return {child.name for child in children} == FILE_FIELDS or any(map(_holds_files, children))


def _is_json(field: Any) -> bool:
    """A pyarrow that does not know the type leaves its name in the metadata."""
    in_metadata = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    return getattr(field.type, "extension_name", in_metadata) == "arrow.json"


def _holds_json(field: Any) -> bool:
    return _is_json(field) or any(map(_holds_json, _children(field)))


def _marked(value: Any, field: Any) -> Any:
    """The value of `field`, with a `JsonCell` wherever its type says JSON."""
    if isinstance(value, str):
        return JsonCell(value) if _is_json(field) else value
    if not isinstance(value, list | tuple | dict) or not (children := _children(field)):
        return value
    if isinstance(value, list):
        return [_marked(item, children[0]) for item in value]
    if isinstance(value, tuple):  # an entry of a map
        return tuple(map(_marked, value, children))
    return {child.name: _marked(value[child.name], child) for child in children}
