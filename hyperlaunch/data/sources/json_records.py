"""The records of a JSON or JSON Lines file, one at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hyperlaunch.data.sources.text import Advance, read_text
from hyperlaunch.errors import InputError

# Files that were joined with `cat` have a byte-order mark between records.
_NEXT_SIGN = re.compile(r"[^ \t\n,\ufeff]")
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


def read_json(file: Path, advance: Advance) -> Iterator[tuple[int, Any]]:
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
