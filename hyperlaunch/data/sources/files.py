"""Which files a path, a folder or a glob stands for."""

import glob
import os
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hyperlaunch.errors import InputError, did_you_mean

_TEXT_FORMATS = {".txt": "text", ".jsonl": "json", ".ndjson": "json", ".json": "json"}
_BINARY_FORMATS = {".parquet": "parquet", ".npy": "tokens"}
_COMPRESSED = (".gz", ".zst", ".zstd")
_ENDINGS = ".txt, .jsonl, .ndjson or .json (also with .gz or .zst), .parquet or .npy"


@dataclass(frozen=True)
class Source:
    """The files of one entry of `data.path`, in a fixed order."""

    name: str
    files: tuple[Path, ...]
    skipped: tuple[Path, ...] = ()

    def of_format(self, *formats: str) -> tuple[Path, ...]:
        return tuple(file for file in self.files if format_of(file) in formats)


def format_of(file: Path) -> str | None:
    """`text`, `json`, `parquet` or `tokens`, by the ending in any case."""
    stem, ending = os.path.splitext(file.name.lower())
    if ending in _COMPRESSED:
        return _TEXT_FORMATS.get(os.path.splitext(stem)[1])
    # Python's sources are the default corpus. `find_source` never returns one.
    return "text" if ending == ".py" else _TEXT_FORMATS.get(ending) or _BINARY_FORMATS.get(ending)


def default_source() -> Source:
    """The modules at the top of the standard library, without those that a build or a site writes."""
    folder = Path(sysconfig.get_path("stdlib"))
    files = [file for file in folder.glob("*.py") if not file.name.startswith(("_sysconfig", "sitecustom"))]
    if not files:
        raise InputError(f"data.path is not set, and {folder} holds no Python source to train on. Set it.")
    return Source("Python's standard library", tuple(sorted(files)))


def find_source(key: str, entry: str) -> Source:
    """Expand one entry. A name that exists is taken as it stands, whatever characters it has."""
    try:
        found = sorted({file for match in _matches(key, entry) for file in _walk(match, set())})
    except OSError as error:
        raise InputError(f"{key}: cannot read {error.filename}: {error.strerror}. Check the path.") from None
    for file in found:
        if file.suffix == ".arrow" and file.with_name("state.json") in found:
            raise InputError(
                f"{key}: {file.parent} is a folder from datasets' save_to_disk, which cannot be read. "
                'Write it as Parquet, with load_from_disk(FOLDER).to_parquet("data.parquet"), and name that.'
            )
    usable = {file: format_of(file) is not None and file.suffix.lower() != ".py" for file in found}
    files = tuple(file for file in found if usable[file])
    if not files:
        problem = "has an unknown ending" if found == [Path(entry)] else "holds no data file"
        raise InputError(f"{key}: {entry} {problem}. Use files that end in {_ENDINGS}.")
    for file in files:
        if not (file.is_file() and os.access(file, os.R_OK)):
            raise InputError(f"{key}: {file} is not a readable file. Check its link and its permissions.")
    return Source(entry, files, tuple(file for file in found if not usable[file]))


def _matches(key: str, entry: str) -> list[Path]:
    path = Path(entry)
    if os.path.lexists(path):
        return [path]
    # The folders that exist are no pattern: the working folder may well have a `[` in its name.
    base = next(parent for parent in path.parents if os.path.isdir(parent))
    pattern = path.relative_to(base)
    matches = [base / match for match in glob.glob(str(pattern), root_dir=base, recursive=True)]
    if matches:
        return matches
    if any(sign in str(pattern) for sign in "*?["):
        raise InputError(f"{key}: no file matches {entry}. Check the pattern.")
    hint = did_you_mean(pattern.parts[0], os.listdir(base)) or " Check the path."
    raise InputError(f"{key}: {entry} does not exist.{hint}")


def _walk(path: Path, visited: set[Path]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif path.resolve() not in visited:
        visited.add(path.resolve())
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _walk(child, visited)
