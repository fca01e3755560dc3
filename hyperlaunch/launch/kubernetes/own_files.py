"""The user's files that a run needs, and that neither the image nor a volume has.

They travel in a ConfigMap, and the pods see them under the paths that they have here. So the command needs no
change, and neither does a relative path in a recipe.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path

from hyperlaunch.config.compose import config_files
from hyperlaunch.config.job import Job
from hyperlaunch.config.places import shipped
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.schema.table import KEYS, run_to_tree
from hyperlaunch.config.values import shown
from hyperlaunch.errors import InputError
from hyperlaunch.launch.kubernetes.options import Claim, is_on
from hyperlaunch.run_folder.provenance import imported_names

MAX_BYTES = 160 * 1024
"""`kubectl apply` keeps a copy of each object as JSON in an annotation, which may hold 256 KiB."""
_OUTPUTS = ("run.dir", "generation.server_dir")


@dataclass
class OwnFiles:
    carried: dict[Path, bytes]
    left_out: list[str]
    """As `KEY=PATH`: folders, large files, and those that only the pods may have, as in the user's image."""

    def take(self, file: Path) -> bool:
        """Returns whether it is carried."""
        room = MAX_BYTES - sum(map(len, self.carried.values()))
        if file not in self.carried and os.path.isfile(file) and file.stat().st_size <= room:
            self.carried[file] = file.read_bytes()
        return file in self.carried


def own_files(run: Run, overrides: Sequence[str], claims: Sequence[Claim]) -> OwnFiles:
    configs, built_in = config_files(overrides), [shipped("recipes"), shipped("configs")]
    own = [file for file in configs if not any(map(file.is_relative_to, built_in))]
    own_text = " ".join([*overrides, *(file.read_text("utf-8", "replace") for file in own)])

    def is_in_image(file: Path) -> bool:
        """There it has another path, so this holds only for one that the user has not named by its path."""
        folders = [*built_in, shipped("recipes").parent / "examples"]
        return any(map(file.is_relative_to, folders)) and file.name not in own_text

    found = OwnFiles({}, [])
    for file in (*(file for file in configs if not is_in_image(file)), *_code_files(run)):
        if not is_on(claims, file) and not found.take(file):
            raise InputError(
                f"{shown(str(file))} does not fit into the manifest, which holds {MAX_BYTES // 1024} KiB of "
                "files. Put it on a volume, and add --volume CLAIM:PATH."
            )
    for key, path in _inputs(run):
        if not is_in_image(path) and not is_on(claims, path) and not found.take(path):
            found.left_out.append(f"{key}={path}")
    return found


def _inputs(run: Run) -> Iterator[tuple[str, Path]]:
    """The local paths of the run's keys. One that comes from a variable is known only in the pod."""
    tree, left_out = run_to_tree(run), {*_OUTPUTS, *(reference.name for reference in run.references)}
    for name in (name for name, key in KEYS.items() if key.path and name not in left_out):
        value = reduce(lambda part, inner: part and part[inner], name.split("."), tree)
        for text in value if isinstance(value, list | tuple) else [value]:
            if isinstance(text, str) and text.startswith("/"):
                yield name, Path(text)


def _code_files(run: Run) -> list[Path]:
    """The modules and packages that the keys name, and those beside them that these import."""
    pending = [target.replace(":", ".").partition(".")[0] for target in Job(run).targets]
    seen, files = {"hyperlaunch"}, []
    while pending:
        if (name := pending.pop(0)) in seen or not name.isidentifier():
            continue
        seen.add(name)
        found = next(filter(None, (_module_files(Path(folder, name)) for folder in run.search_path)), [])
        files += found
        pending += [imported for file in found for imported in imported_names(file.read_bytes())]
    return files


def _module_files(stem: Path) -> list[Path]:
    if not (stem / "__init__.py").is_file():
        if stem.with_suffix(".py").is_file():
            return [stem.with_suffix(".py")]
        if (installed := PathFinder.find_spec(stem.name)) and installed.origin:  # as beside a folder ./wandb
            return []
    return sorted(filter(Path.is_file, stem.rglob("*.py"))) if stem.is_dir() else []
