"""Processes that decode pictures, or tokenize records."""

import copy
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.process import BaseProcess
from typing import Any
from unittest.mock import patch

WORKER_DIED = "A process that decodes pictures has died, perhaps for lack of memory. Start again."
_MOST_WORKERS = 8


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def num_workers(num_pools: int = 1) -> int:
    """That decode pictures, for each of the `num_pools` that share this machine."""
    return min(max(num_cores() // num_pools, 1), _MOST_WORKERS)


_CONTEXT: Any = copy.copy(multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn"))

_Process: Any = _CONTEXT.Process


class _Worker(_Process):
    # Once one has died, the pool terminates the others and waits for them. They ignore SIGTERM.
    terminate = BaseProcess.kill


_CONTEXT.Process = _Worker


def start_workers(
    count: int, begin: Callable[..., None] | None = None, arguments: tuple[Any, ...] = ()
) -> ProcessPoolExecutor:
    """On Linux they are forked, as a DataLoader's are, and so need not import `transformers` again.

    Load the processor first, and they inherit that too. Each calls `begin` with the `arguments`.
    """
    pool = ProcessPoolExecutor(count, _CONTEXT, initializer=_begin, initargs=(begin, arguments))
    with (
        patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
    ):
        pool.submit(int).result()  # The first call starts them all.
    return pool


def _begin(begin: Callable[..., None] | None, arguments: tuple[Any, ...]) -> None:
    if torch := sys.modules.get("torch"):  # Some processors use it, and its threads hang after a fork.
        torch.set_num_threads(1)
    _follow_parent()
    if begin is not None:
        begin(*arguments)


def _follow_parent() -> None:
    """A worker outlasts the signal on which its parent saves a checkpoint, and never the parent itself."""
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
