"""What a file holds, by its ending."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hyperlaunch.errors import InputError
from hyperlaunch.machine.folders import cache_folder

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
    return with_urls(f"{file}, row {number}" if format_of(file) in COLUMNAR else f"{file}:{number}")


def with_urls(text: str) -> str:
    """For a message: the URL of each object in place of the path that `objects.py` gives it or its copy."""
    if ":/" not in text:
        return text
    text = re.sub(re.escape(str(cache_folder("data"))) + r"/v\d+/objects/[0-9a-f]{32}/", "", text)
    text = re.sub(r"(?<![\w/.+-])([a-z][a-z0-9+.-]+):/(?!/)", r"\1://", text)
    return re.sub(r"\bfile://(?!/)", "file:///", text)


@contextmanager
def naming_urls() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (with_urls(str(error)),)
        raise
