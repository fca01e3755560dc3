"""The progress of a pass over files: a bar on a terminal, else a plain line now and then."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from hyperlaunch.data.sources.text import Advance

_LINE_EVERY_S = 10


@contextmanager
def progress(label: str, num_bytes: int, shown: bool) -> Iterator[Advance]:
    console = Console(stderr=True)
    label_column = TextColumn("{task.description}", markup=False)
    columns = (label_column, BarColumn(), DownloadColumn(), TimeRemainingColumn())
    if shown and console.is_terminal:
        with Progress(*columns, console=console, transient=True) as bar:
            task = bar.add_task(label, total=num_bytes)
            yield lambda count: bar.advance(task, count)
        return
    done, said_at = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, said_at
        done += count
        if shown and time.monotonic() - said_at >= _LINE_EVERY_S:
            said_at = time.monotonic()
            console.out(
                f"{label}: {done / max(num_bytes, 1):.0%} of {num_bytes / 1e6:,.0f} MB", highlight=False
            )

    yield advance
