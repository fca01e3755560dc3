"""How a node takes hold of the run's folder, for as long as its ranks run."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from hyperlaunch.errors import InputError
from hyperlaunch.launch.ranks.processes import NodeLaunch
from hyperlaunch.machine.urls import Url
from hyperlaunch.run_folder.held_folder import HeldFolder, hold_folder, shared_with_ranks
from hyperlaunch.run_folder.lock import lock_folder


@contextmanager
def take_folder(node: NodeLaunch) -> Iterator[HeldFolder | None]:
    """On the node that has rank 0, before any other node looks at the folder. None for a bucket."""
    if isinstance(name := node.job.folder, Url):
        with _beside_bucket(node, name):
            yield None
        return
    with lock_folder(name) as (folder, node.lock), shared_with_ranks(folder):
        yield folder


@contextmanager
def join_folder(node: NodeLaunch) -> Iterator[HeldFolder | None]:
    """On the other nodes. None also if this one cannot see the folder, which the ranks will report."""
    if isinstance(name := node.job.folder, Url):
        with _beside_bucket(node, name):
            yield None
    elif not os.path.isdir(name):
        yield None
    else:
        with hold_folder(name) as folder, shared_with_ranks(folder):
            yield folder


@contextmanager
def scratch_folder(node: NodeLaunch, saves: bool = False) -> Iterator[None]:
    """For the logs of a job that has no run folder on a disk."""
    node.scratch = scratch = Path(tempfile.mkdtemp(prefix="hyperlaunch-logs-"))
    node.saves = saves
    try:
        yield
    finally:
        with suppress(OSError):
            scratch.rmdir()


def _beside_bucket(node: NodeLaunch, run_dir: Url) -> AbstractContextManager[None]:
    """The launcher writes nothing there. Rank 0 takes the lease, and each rank uploads its own log."""
    if run_dir.scheme in ("memory", "http", "https"):
        raise InputError(f"run.dir={run_dir} cannot keep a run. Use a bucket, such as s3://bucket/key.")
    run_dir.check("run.dir=")
    return scratch_folder(node, saves=True)


def remove_scratch(node: NodeLaunch, last_words: str) -> None:
    """The message of a crash names a log, which then stays. A refusal says all by itself."""
    if node.scratch and str(node.scratch) not in last_words:
        shutil.rmtree(node.scratch, ignore_errors=True)
