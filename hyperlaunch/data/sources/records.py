"""The records of a file of any format, one at a time."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from hyperlaunch.data.sources.columnar import read_columnar
from hyperlaunch.data.sources.csv_records import Note, read_csv
from hyperlaunch.data.sources.formats import COLUMNAR, format_of
from hyperlaunch.data.sources.json_records import read_json
from hyperlaunch.data.sources.text import Advance


def read_records(
    file: Path, names: Collection[str], advance: Advance, note: Note = lambda line, text: None
) -> Iterator[tuple[int, Any]]:
    """Each record with its line or row, from 1. Only the fields in `names` are sure to have their values."""
    if format_of(file) in COLUMNAR:
        return read_columnar(file, names, advance)
    if format_of(file) == "json":
        return read_json(file, advance)
    return read_csv(file, names, advance, note)
