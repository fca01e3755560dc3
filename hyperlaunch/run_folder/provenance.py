"""The code that a run trains with: the versions of the libraries, and the user's own source files. No torch.

RUN_DIR/source/DIGEST/    one copy of the user's files for each state of them that has trained
provenance.json           in the run folder and in each checkpoint: the versions, and the files' checksums
"""

import ast
import hashlib
import json
import os
import platform
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from hyperlaunch.config.job import Job
from hyperlaunch.machine.urls import Place
from hyperlaunch.version import __version__

FORMAT = 1
PROVENANCE = "provenance.json"
_LIBRARIES = ("torch", "triton", "numpy", "transformers", "tokenizers", "safetensors", "jinja2")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Provenance:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.sources: dict[str, bytes] = {}
        self.versions = _versions(("python", "hyperlaunch", *_LIBRARIES))

    def note_imports(self) -> None:
        """Read the user's files that are new among the imports. Call it soon after: they may be edited."""
        for name, file in _imported_files(self.job).items():
            if name not in self.sources:
                with suppress(OSError):  # A module in a zip file, for one.
                    self.sources[name] = file.read_bytes()

    def keep_in(self, run_dir: Path) -> None:
        self.versions |= _versions(self._further_libraries())
        for name, content in self.sources.items():
            copy = run_dir / self._source_folder() / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        (run_dir / PROVENANCE).write_text(self.to_text())

    def to_text(self) -> str:
        content = {
            "format": FORMAT,
            "versions": self.versions,
            "source_folder": self._source_folder() if self.sources else None,
            "sources": self.checksums(),
        }
        return json.dumps(content, indent=1) + "\n"

    def _further_libraries(self) -> list[str]:
        """The distributions that hold a `_target_`, or that the user's files import."""
        names = set(_targets(self.job)).union(*map(imported_names, self.sources.values()))
        names -= {
            *sys.stdlib_module_names,
            *self.versions,
            *(Path(name).parts[0].removesuffix(".py") for name in self.sources),
        }
        distributions = metadata.packages_distributions() if names else {}  # It reads every package's files.
        return sorted({each for name in names for each in distributions.get(name, ())})

    def checksums(self) -> dict[str, str]:
        return {name: _sha256(content) for name, content in sorted(self.sources.items())}

    def _source_folder(self) -> str:
        return f"source/{_sha256(json.dumps(self.checksums()).encode())[:12]}"


def code_changes(job: Job, checkpoint: Place, loaded_only: bool = False) -> list[str]:
    """How the code differs from that of a checkpoint, as sentences. Call it once the model is built.

    `loaded_only` leaves out files that this process has not imported, such as passes during an export.
    """
    if not (checkpoint / PROVENANCE).exists():
        return []
    stored = json.loads((checkpoint / PROVENANCE).read_bytes())
    if stored["format"] > FORMAT:
        return [f"A later hyperlaunch wrote {checkpoint / PROVENANCE}, so the code is not compared with it."]
    changes, imported = [], _imported_files(job)
    folders = [] if loaded_only else [*job.recipe.search_path, *sys.path]
    for name, checksum in stored["sources"].items():
        candidates = [imported[name]] if name in imported else [Path(folder, name) for folder in folders]
        file = next((each for each in candidates if os.path.isfile(each)), None)
        if file is not None and _sha256(file.read_bytes()) != checksum:
            copy = f"{stored['source_folder']}/{name}"
            changes.append(f"{file} has been edited. The run folder has the earlier text in {copy}")
    now = _versions(stored["versions"])
    libraries = [
        f"{name} was {version} and is {now.get(name, 'not installed')}"
        for name, version in stored["versions"].items()
        if now.get(name) != version
    ]
    if libraries:
        changes.append(", ".join(libraries))
    return [f"Changed since the checkpoint: {change}." for change in changes]


def _targets(job: Job) -> list[str]:
    """The top-level modules that the `_target_` keys name."""
    return [target.replace(":", ".").partition(".")[0] for target in job.targets]


def _imported_files(job: Job) -> dict[str, Path]:
    """The user's modules, by their path below the folder that they were imported from.

    They are the imported ones that are not installed in Python's own folders, so also those on PYTHONPATH.
    """
    if not _targets(job):
        return {}
    files = {}
    for name, module in list(sys.modules.items()):
        # Not getattr: lazy modules import on any attribute that they lack.
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.partition(".")[0] in ("hyperlaunch", *_LIBRARIES):
            continue
        stem = name.replace(".", "/")
        for relative in (f"{stem}.py", f"{stem}/__init__.py"):
            if file.endswith(f"/{relative}") and not _is_installed(file):
                files[relative] = Path(file)
    return files


def _is_installed(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) or "/site-packages/" in file or "/dist-packages/" in file


def imported_names(source: bytes) -> Iterator[str]:
    """The top-level modules that a file's import statements name."""
    with suppress(SyntaxError, ValueError):  # It was being edited.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _versions(names: Iterable[str]) -> dict[str, str]:
    own = {"python": platform.python_version(), "hyperlaunch": __version__}
    versions = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = own.get(name) or metadata.version(name)
    return versions


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
