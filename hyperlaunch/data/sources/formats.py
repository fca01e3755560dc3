"""What a file holds, by its ending."""

import os
from pathlib import Path

RECORDS = ("json", "csv", "tsv", "parquet", "arrow")
COLUMNAR = ("parquet", "arrow")
TOKENS = ("npy", "bin")
ENDINGS = ".txt, .jsonl, .ndjson, .json, .csv or .tsv (also with .gz or .zst), .parquet, .arrow, .npy or .bin"

_TEXT_FORMATS = {".txt": "text", ".jsonl": "json", ".ndjson": "json", ".json": "json"}
_TEXT_FORMATS |= {".csv": "csv", ".tsv": "tsv"}
_BINARY_FORMATS = {".parquet": "parquet", ".arrow": "arrow", ".npy": "npy", ".bin": "bin"}
_COMPRESSED = (".gz", ".zst", ".zstd")


def format_of(file: Path) -> str | None:
    """`text`, or one of `RECORDS` and `TOKENS`. The ending may be in any case."""
    stem, ending = os.path.splitext(file.name.lower())
    if ending in _COMPRESSED:
        return _TEXT_FORMATS.get(os.path.splitext(stem)[1])
    # Python's sources are the default corpus. `find_source` never returns one.
    return "text" if ending == ".py" else _TEXT_FORMATS.get(ending) or _BINARY_FORMATS.get(ending)


def place(file: Path, number: int) -> str:
    """Where a record stands, for a message."""
    return f"{file}, row {number}" if format_of(file) in COLUMNAR else f"{file}:{number}"
