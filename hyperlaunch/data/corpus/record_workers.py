"""Render and tokenize the records of large files on all cores, with the result of doing it on one.

This process reads the records, and joins the workers' tokens in order. It does a batch again by itself if a
worker has failed on it, so errors come as they would without workers.
"""

import pickle
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from hyperlaunch.data.corpus.documents import Tokenized
from hyperlaunch.data.pictures.workers import num_cores, start_workers
from hyperlaunch.data.records.findings import Findings
from hyperlaunch.errors import InputError

BATCH_BYTES = 1 << 17
_BYTES_ALONE = 1 << 19  # These come before any worker starts, and fill the caches that workers inherit.
_MOST_BYTES_FOR_A_WORKER = 1 << 20  # A longer record is tokenized here, in parts, on all cores.
_MOST_WORKERS = 32  # One process reads and joins for no more.
_AHEAD = 2  # batches for each worker


class RecordBatch(NamedTuple):
    file: int
    records: list[tuple[int, Any]]  # each with its line
    num_bytes: int


Tokenize = Callable[[RecordBatch, Findings], Iterable[list[Tokenized]]]
_Result = tuple[list[list[Tokenized]], Findings]
_inherited: tuple[Tokenize, Findings]  # in a worker


def record_batches(file: int, records: Iterable[tuple[int, Any]]) -> Iterator[RecordBatch]:
    """The records before a broken one still come, since one of them may have the file's first fault."""
    batch, size = [], 0
    try:
        for record in records:
            batch.append(record)
            size += _size_of(record)
            if size >= BATCH_BYTES:
                yield RecordBatch(file, batch, size)
                batch, size = [], 0
    except InputError:
        yield RecordBatch(file, batch, size)
        raise
    if batch:
        yield RecordBatch(file, batch, size)


def _size_of(record: Any) -> int:
    try:
        return len(pickle.dumps(record))
    except RecursionError:
        return _MOST_BYTES_FOR_A_WORKER


def on_all_cores(
    batches: Iterable[RecordBatch], tokenize: Tokenize, findings: Findings, num_bytes: int
) -> Generator[Iterable[Tokenized], None, None]:
    """`num_bytes` is the size of the files. They may be compressed, so it only limits the workers."""
    count = min(num_cores(), _MOST_WORKERS, max(num_bytes // _BYTES_ALONE, 2))
    waiting: deque[tuple[RecordBatch, Future[_Result] | None]] = deque()

    def finish(num_left: int) -> Iterator[list[Tokenized]]:
        while len(waiting) > num_left:
            batch, future = waiting.popleft()
            if future and not future.exception() and findings.merge(future.result()[1]):
                yield from future.result()[0]
            else:
                yield from tokenize(batch, findings)

    with ExitStack() as stack:
        pool: ProcessPoolExecutor | None = None
        num_read, source = 0, iter(batches)
        while True:
            try:
                batch = next(source, None)
            except InputError:
                yield from finish(0)
                raise
            if batch is None:
                break
            if pool is None and num_read >= _BYTES_ALONE and count > 1 and sys.platform == "linux":
                pool = start_workers(count, _inherit, (tokenize, findings))
                stack.callback(pool.shutdown, cancel_futures=True)
            num_read += batch.num_bytes
            waiting.append((batch, future := _submit(pool, batch)))
            yield from finish(_AHEAD * count if future else 0)
        yield from finish(0)


def _submit(pool: ProcessPoolExecutor | None, batch: RecordBatch) -> "Future[_Result] | None":
    with suppress(BrokenExecutor):  # If a worker has been killed, this process goes on alone.
        if pool is not None and batch.num_bytes < _MOST_BYTES_FOR_A_WORKER:
            return pool.submit(_work, batch)
    return None


def _inherit(tokenize: Tokenize, findings: Findings) -> None:
    global _inherited
    _inherited = tokenize, findings


def _work(batch: RecordBatch) -> _Result:
    tokenize, so_far = _inherited
    own = so_far.anew()
    results = list(tokenize(batch, own))
    tried, own.tried = own.tried, own.tried - so_far.tried
    so_far.tried = tried
    return results, own
