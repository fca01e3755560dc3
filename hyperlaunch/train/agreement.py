"""Before training, ranks check that they are parts of one run. Each check fails on all ranks or on none."""

import hashlib
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from hyperlaunch.checkpoint.changes import flat_keys
from hyperlaunch.checkpoint.disk import try_writing
from hyperlaunch.checkpoint.store import CheckpointStore
from hyperlaunch.config.schema.run import Run
from hyperlaunch.data.load import Data
from hyperlaunch.errors import InputError
from hyperlaunch.runtime.world import World
from hyperlaunch.version import __version__

# Nodes may reach the same things by different paths. The data and the run folder are compared by content.
_OWN_TO_A_NODE = (
    *("launch.", "run.dir"),
    *("data.path", "data.eval_path", "data.tokenizer", "data.chat_template"),
)
_PATIENCE_S = 20.0  # A network file system may be slow to show a new file.


def check_same_setup(run: Run, world: World) -> None:
    versions = {"The version of hyperlaunch": __version__, "The version of torch": str(torch.__version__)}
    _check_same(versions, world, "Install the same on every node.")
    keys = {key: value for key, value in flat_keys(run).items() if not key.startswith(_OWN_TO_A_NODE)}
    _check_same(keys, world, "Give every node the same recipe and overrides.")


def check_same_data(data: Data, world: World) -> None:
    facts = {
        "The fingerprint of the training data": data.fingerprint,
        "The fingerprint of the evaluation data": data.eval_fingerprint,
    }
    _check_same(facts, world, "Give every node the same files and tokenizer.")


def check_writable(folder: Path, world: World, with_names: Callable[[str], str] = str) -> None:
    """Every node tries, since each has its own mounts. The first save may be hours away."""
    store, problem = CheckpointStore(folder), ""
    store.check_readable()
    if world.local_rank == 0:
        problem = with_names(try_writing(folder, appends=True) or try_writing(store.folder))
    if problems := [each for each in world.gather(problem) if each]:
        raise InputError(f"{problems[0]} Fix that, or choose a run.dir on another file system.")


def check_shared_folder(
    folder: Path, world: World, patience_s: float = _PATIENCE_S, with_names: Callable[[str], str] = str
) -> None:
    """Each rank writes its part of a checkpoint, and may need any other part to resume."""
    name = f".shared-{secrets.token_hex(8)}"
    if world.rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob(".shared-*"):
            stale.unlink(missing_ok=True)
        (folder / name).touch()
    probe = folder / world.gather(name)[0]
    deadline = time.monotonic() + patience_s
    # Listing the folder refreshes what NFS has cached about it.
    while not (seen := probe in folder.glob(".shared-*")) and time.monotonic() < deadline:
        time.sleep(0.2)
    reports = world.gather([seen, with_names(f"{folder} on {_who(world)}")])
    if world.rank == 0:
        probe.unlink(missing_ok=True)
    for seen, place in reports:
        if not seen:
            raise InputError(
                f"run.dir is not shared: {place} is not the same folder as {reports[0][1]}. "
                "Give every node the same run.dir, on a file system that all of them mount."
            )


def _check_same(facts: Mapping[str, str], world: World, fix: str) -> None:
    digest = hashlib.sha256(repr(sorted(facts.items())).encode()).hexdigest()
    if len(set(world.gather(digest))) == 1:
        return
    (first, expected), *others = world.gather([_who(world), dict(facts)])
    other, found = next((who, theirs) for who, theirs in others if theirs != expected)
    differences = [
        f"{name} is {expected.get(name, 'unset')} on {first} and {found.get(name, 'unset')} on {other}."
        for name in {**expected, **found}
        if expected.get(name) != found.get(name)
    ]
    raise InputError(f"The nodes differ. {' '.join(differences)} {fix}")


def _who(world: World) -> str:
    return f"rank {world.rank} ({socket.gethostname()})"
