"""The ranks check that they can all use the run folder. Each check fails on all of them or on none."""

import secrets
import time
from collections.abc import Callable
from pathlib import Path

from hyperlaunch.distributed.world import World
from hyperlaunch.errors import InputError
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from hyperlaunch.run_folder.disk import try_writing

_PATIENCE_S = 20.0  # A network file system may be slow to show a new file.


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
    reports = world.gather([seen, with_names(f"{folder} on {world.describe_rank()}")])
    if world.rank == 0:
        probe.unlink(missing_ok=True)
    for seen, place in reports:
        if not seen:
            raise InputError(
                f"run.dir is not shared: {place} is not the same folder as {reports[0][1]}. "
                "Give every node the same run.dir, on a file system that all of them mount."
            )
