"""The records of JSON and Parquet files, one at a time."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from hyperlaunch.data.sources.files import format_of
from hyperlaunch.data.sources.text import Advance, read_text
from hyperlaunch.errors import InputError

# Files that were joined with `cat` have a byte-order mark between records.
_NEXT_SIGN = re.compile(r"[^ \t\n,\ufeff]")
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


def place(file: Path, number: int) -> str:
    """Where a record stands, for a message."""
    return f"{file}, row {number}" if format_of(file) == "parquet" else f"{file}:{number}"


def read_records(file: Path, names: Collection[str], advance: Advance) -> Iterator[tuple[int, Any]]:
    """Each record with its line or row, from 1. Only the fields in `names` are sure to have their values."""
    return _read_parquet(file, names, advance) if format_of(file) == "parquet" else _read_json(file, advance)


def without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives each nested object the fields of all the others, as nulls. They were never written."""
    return {name: _unpadded(value) for name, value in row.items()}


def _unpadded(value: Any) -> Any:
    if type(value) is list:
        is_map = value and type(value[0]) is tuple
        return _unpadded(dict(value)) if is_map else [_unpadded(item) for item in value]
    if type(value) is dict:
        return {name: _unpadded(item) for name, item in value.items() if item is not None}
    return value


def _read_json(file: Path, advance: Advance) -> Iterator[tuple[int, Any]]:
    """Values follow one another or stand in an array, so one reader serves JSON Lines and JSON."""
    blocks, decode = read_text(file, advance), json.JSONDecoder().raw_decode
    text, at, line, in_array = "", 0, 1, False
    while True:
        sign = _NEXT_SIGN.search(text, at)
        start = sign.start() if sign else len(text)
        line += text.count("\n", at, start)
        if sign is None:
            text, at = next(blocks, ""), 0
            if not text:
                break
        elif sign.group() == ("]" if in_array else "["):
            at, in_array = start + 1, not in_array
        else:
            try:
                record, at = decode(text, start)
            except json.JSONDecodeError as error:
                at_end = error.msg.startswith("Unterminated") or len(text) - error.pos <= _LONGEST_ESCAPE
                if at_end and (more := _at_least(blocks, len(text) - start)):
                    text, at = text[start:] + more, 0
                    continue
                near = text[max(start, error.pos - 20) : error.pos + 20].strip()
                raise _broken(file, line, f"{error.msg.removesuffix(' at')}, near {near!r}") from None
            except (ValueError, RecursionError):
                raise _broken(file, line, "it is nested too deeply, or a number is too long") from None
            yield line, record
            line += text.count("\n", start, at)
    if in_array:
        raise InputError(f"{file}:{line}: the file ends inside its array. Copy it again, or add the `]`.")


def _at_least(blocks: Iterator[str], length: int) -> str:
    """Doubling what is held keeps the cost of a long record linear."""
    taken = []
    while length > 0 and (block := next(blocks, "")):
        taken.append(block)
        length -= len(block)
    return "".join(taken)


def _broken(file: Path, line: int, reason: str) -> InputError:
    return InputError(f"{file}:{line}: the record is not valid JSON ({reason}). Fix or remove it.")


def _read_parquet(file: Path, names: Collection[str], advance: Advance) -> Iterator[tuple[int, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{file} needs pyarrow. Run: pip install 'hyperlaunch[parquet]'") from None
    try:
        with file.open("rb") as raw:
            table = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            # With no wanted column all are read, so that the refusal can list them.
            columns = [name for name in table.schema_arrow.names if name in names] or None
            # The first row names the other columns, so that they can be reported.
            unread = {name: ... for name in table.schema_arrow.names if columns and name not in columns}
            size, row = file.stat().st_size, 0
            for batch in table.iter_batches(256, columns=columns, use_threads=False):
                advance(size * batch.num_rows // max(table.metadata.num_rows, 1))
                rows = batch.to_pylist()
                if rows and not row:
                    rows[0] |= unread
                yield from enumerate(rows, row + 1)
                row += batch.num_rows
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{file} cannot be read as Parquet ({error}). Copy or write it again.") from None
