"""How a node takes hold of the run's folder, for as long as its ranks run."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hyperlaunch.launch.ranks.processes import NodeLaunch
from hyperlaunch.run_folder.held_folder import HeldFolder, hold_folder, shared_with_ranks
from hyperlaunch.run_folder.lock import lock_folder


@contextmanager
def take_folder(node: NodeLaunch) -> Iterator[HeldFolder]:
    """On the node that has rank 0, before any other node looks at the folder."""
    with lock_folder(node.job.folder) as (folder, node.lock), shared_with_ranks(folder):
        yield folder


@contextmanager
def join_folder(node: NodeLaunch) -> Iterator[HeldFolder | None]:
    """On the other nodes. None if this one cannot see the folder, which the ranks will report."""
    if not os.path.isdir(node.job.folder):
        yield None
        return
    with hold_folder(node.job.folder) as folder, shared_with_ranks(folder):
        yield folder


@contextmanager
def scratch_folder(node: NodeLaunch) -> Iterator[None]:
    """For the logs of a job that saves nothing."""
    node.scratch = scratch = Path(tempfile.mkdtemp(prefix="hyperlaunch-logs-"))
    try:
        yield
    finally:
        with suppress(OSError):
            scratch.rmdir()


def remove_scratch(node: NodeLaunch, last_words: str) -> None:
    """The message of a crash names a log, which then stays. A refusal says all by itself."""
    if node.scratch and str(node.scratch) not in last_words:
        shutil.rmtree(node.scratch, ignore_errors=True)
