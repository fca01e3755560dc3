"""Keep Python's garbage collector away from the graph, while it is built and while it runs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """A graph only grows while it is built, and each of Python's collections would walk all of it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def until_the_command_ends() -> Iterator[None]:
    """As `without_collection`, and what is left is not walked afterwards."""
    with without_collection():
        try:
            yield
        finally:
            gc.freeze()
            gc.unfreeze()  # All is now in the oldest generation, which is seldom collected.


def collect_recent() -> None:
    """Free the graphs that have been dropped, without walking what has outlived an earlier collection."""
    gc.collect(0)


def freeze_survivors() -> None:
    """Leave all that lives now out of later collections.

    A full collection walks torch, the graph and what Inductor keeps. Each rank would stop for that at a time
    of its own, and hold up all the others.
    """
    gc.collect()
    gc.freeze()
