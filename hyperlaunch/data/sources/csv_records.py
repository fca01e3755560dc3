"""The records of a CSV or TSV file, one at a time. Every cell is text.

Spreadsheets separate cells by the habits of their country, whatever the file's ending. The header decides:
the separator is the one that divides it into names that we look for.
"""

import csv
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from hyperlaunch.data.sources.text import Advance, read_text
from hyperlaunch.errors import InputError

Note = Callable[[int, str], None]
"""Told a line, and what the user should hear of it."""

_SEPARATORS = {",": "comma", "\t": "tab", ";": "semicolon", "|": "bar"}
_NO_SEPARATOR = "\x1f"
_HEADER_WITHIN_LINES = 32
_LONGEST_CELL = 2**31 - 1
_SWALLOWED_ROWS = (
    "a quoted cell runs over several lines that each look like a row, and they are read as one record. If "
    "the quotes are part of the text, put each such cell in quotes, and write the quotes inside it twice."
)


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    separator: str
    is_spaced: bool
    """Whether a space follows each separator, as people type it."""


def read_csv(
    file: Path, names: Collection[str], advance: Advance, note: Note
) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(_LONGEST_CELL)
    lines = _lines(read_text(file, advance))
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    if not "".join(top).strip():
        return
    if top[0].startswith("sep="):  # Excel's hint at the separator
        top[0] = "\n"
    header = _find_header(file, top, names)
    for line, above in enumerate(top[: header.line - 1], 1):
        if above.strip(f'{header.separator} "\n'):
            note(line, "the line stands above the header, and is skipped.")
    rows = _rows(file, header, chain(top[header.line - 1 :], lines))
    _, header_cells = next(rows)
    for line, cells in rows:
        # Files that were joined with `cat` repeat their header.
        if any(map(str.strip, cells)) and [cells[0].lstrip("\ufeff"), *cells[1:]] != header_cells:
            if header.separator == "\t" and _looks_like_several_rows(cells):
                note(line, _SWALLOWED_ROWS)
            yield line, _record(file, line, header, cells)


def _looks_like_several_rows(cells: list[str]) -> bool:
    """Many programs write TSV without quoting. Two stray quotes then enclose the rows between them."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    """Only a newline ends one: `splitlines` would also cut at characters that a cell may hold."""
    begun: list[str] = []
    for block in blocks:
        *whole, rest = block.split("\n")
        for line in whole:
            yield "".join([*begun, line, "\n"])
            begun = []
        begun.append(rest)
    if any(begun):
        yield "".join(begun)


def _find_header(file: Path, top: list[str], names: Collection[str]) -> _Header:
    """The first line that holds one of `names`. Only a title, which fills fewer cells, may stand above it."""
    spelling = {name.casefold(): name for name in names}
    for at, line in enumerate(top):
        separator = max(_SEPARATORS, key=lambda sign: _num_known(_cells(line, sign), spelling))
        cells = _cells(line, separator)
        is_widest = all(_num_filled(_cells(above, separator)) < _num_filled(cells) for above in top[:at])
        if not (_num_known(cells, spelling) and is_widest):
            continue
        found = [cell if cell in names else spelling.get(cell.casefold(), cell) for cell in cells]
        if twice := [name for name in names if found.count(name) > 1]:
            raise InputError(f"{file}:{at + 1}: two columns are named {twice[0]}. Rename or remove one.")
        if len(cells) == 1:  # Then a spreadsheet may leave any of the separators unquoted.
            return _Header(at + 1, found, _NO_SEPARATOR, is_spaced=False)
        found[0] = found[0] or "index"  # pandas gives that column no name.
        found = [name or f"column {number}" for number, name in enumerate(found, 1)]
        return _Header(at + 1, found, separator, line.count(separator) == line.count(f"{separator} "))
    at, first = next(((at, line) for at, line in enumerate(top) if line.strip()), (0, ""))
    raise InputError(
        f"{file}:{at + 1}: the header {first.strip()[:100]!r} names no column that is read. Make the first "
        "line a header such as prompt,completion or messages or text, or name your columns, as in "
        "data.fields.prompt=NAME data.fields.completion=NAME."
    )


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _num_known(cells: list[str], spelling: dict[str, str]) -> int:
    return sum(cell.casefold() in spelling for cell in cells)


def _num_filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _rows(file: Path, header: _Header, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """From the header on, each row with the line on which it begins."""
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True)
    line = header.line
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num
    except csv.Error:
        raise InputError(
            f"{file}:{line}: a cell opens with a quote and does not end with one. Put the whole cell in "
            'quotes, and write each quote inside it twice, as in "She said ""no""."'
        ) from None


def _record(file: Path, line: int, header: _Header, cells: list[str]) -> dict[str, str]:
    width = len(header.names)
    if len(cells) < width or any(map(str.strip, cells[width:])):
        separator = _SEPARATORS.get(header.separator, "separator")
        raise InputError(
            f"{file}:{line}: the header has {width} cells, and this row has {len(cells)}. Give every row all "
            f"of them, and put a cell in quotes if it holds a {separator} or a line break."
        )
    return dict(zip(header.names, cells, strict=False))
