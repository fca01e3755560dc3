"""Which files a path, a folder, a glob or a URL stands for."""

import glob
import os
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from hyperlaunch.config.schema.data import looks_like_hub_id
from hyperlaunch.data.sources.formats import ENDINGS, RECORDS, TOKENS, format_of
from hyperlaunch.data.sources.hub import HubSplit, download_split
from hyperlaunch.data.sources.objects import Object, download, find_objects
from hyperlaunch.data.sources.saved import without_metadata
from hyperlaunch.data.sources.split_names import TRAIN, by_split
from hyperlaunch.errors import InputError, did_you_mean
from hyperlaunch.machine.urls import is_url

# Beside files of other formats, these are more often an index, a list of labels or weights than data.
_SIDE_FORMATS = ("csv", "tsv", "arrow", "bin")


@dataclass(frozen=True)
class Source:
    """The files of one entry of `key`, in a fixed order. One on the `hub` has none until it is `fetched`."""

    key: str
    name: str
    files: tuple[Path, ...] = ()
    skipped: tuple[Path, ...] = ()
    hub: HubSplit | None = None
    held_out: tuple[Path, ...] = ()
    """The entry's files that are not trained on, since they belong to another split or to data.eval_path."""
    objects: Mapping[Path, Object] = field(default_factory=dict, compare=False)
    """For an entry that is a URL, what each of its files stands for."""

    @property
    def has_records(self) -> bool:
        return bool(self.hub or self.of_format(*RECORDS))

    def of_format(self, *formats: str) -> tuple[Path, ...]:
        return tuple(file for file in self.files if format_of(file) in formats)

    def fetched(self, show_progress: bool = False) -> "Source":
        """With its text and its records on this machine. Tokens are read where they lie."""
        if wanted := [file for file in self.files if file in self.objects and format_of(file) not in TOKENS]:
            copies = download([self.objects[file] for file in wanted], show_progress)
            copy_of = dict(zip(wanted, copies, strict=True))
            return replace(self, files=tuple(copy_of.get(file, file) for file in self.files))
        return replace(self, files=(download_split(self.hub).file,)) if self.hub else self


def default_source() -> Source:
    """The modules at the top of the standard library, without those that a build or a site writes."""
    folder = Path(sysconfig.get_path("stdlib"))
    files = [file for file in folder.glob("*.py") if not file.name.startswith(("_sysconfig", "sitecustom"))]
    if not files:
        raise InputError(f"data.path is not set, and {folder} holds no Python source to train on. Set it.")
    return Source("data.path", "Python's standard library", tuple(sorted(files)))


def find_source(key: str, entry: str) -> Source:
    """Expand one entry. A name that exists is taken as it stands, whatever characters it has."""
    objects = find_objects(key, entry) if is_url(entry) else {}
    try:
        found = sorted(objects or {file for match in _matches(key, entry) for file in _walk(match, set())})
    except OSError as error:
        raise InputError(f"{key}: cannot read {error.filename}: {error.strerror}. Check the path.") from None
    found = without_metadata(key, found)
    known = [file for file in found if format_of(file) is not None and file.suffix.lower() != ".py"]
    files = tuple(file for file in known if format_of(file) not in _SIDE_FORMATS) or tuple(known)
    beside = sorted({*known} - {*files})
    if TRAIN in by_split(beside) and not by_split(files):  # as in nanoGPT's folders, beside input.txt
        files = tuple(known)
    if not files:
        problem = "has an unknown ending" if found == [Path(entry)] else "holds no data file"
        raise InputError(f"{key}: {entry} {problem}. Use files that end in {ENDINGS}.")
    for file in files:
        if objects and file not in objects:  # A saved data set names its own files.
            raise InputError(f"{key}: {file} does not exist. Save the data set again.")
        if not objects and not (file.is_file() and os.access(file, os.R_OK)):
            raise InputError(f"{key}: {file} is not a readable file. Check its link and its permissions.")
    used = {*files, *(file.with_suffix(".idx") for file in files if format_of(file) == "bin")}
    return Source(key, entry, files, tuple(file for file in found if file not in used), objects=objects)


def _matches(key: str, entry: str) -> list[Path]:
    path = Path(entry)
    # Megatron's tools name a pair of .bin and .idx by the part that they share.
    shared = entry.removesuffix(".idx")
    if not os.path.lexists(shared) and all(os.path.isfile(shared + end) for end in (".bin", ".idx")):
        return [Path(f"{shared}.bin")]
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
    if key == "data.eval_path" and len(pattern.parts) == 2 and looks_like_hub_id(str(pattern)):
        hint += " For a data set on the hub, name it in data.path and its split in data.eval_split."
    raise InputError(f"{key}: {entry} does not exist.{hint}")


def _walk(path: Path, visited: set[Path]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif path.resolve() not in visited:
        visited.add(path.resolve())
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _walk(child, visited)
