import gc
import sys
from contextlib import nullcontext

import pytest

from tests.forking import forked_processes


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch and transformers makes many objects and no garbage, so no collection need walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    # Files that start ranks take longest. With those first, the workers finish together.
    with_ranks = {item.path for item in items if item.get_closest_marker("ranks")}
    items.sort(key=lambda item: item.path not in with_ranks)

    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing:
        import torch

        for item in [] if torch.cuda.is_available() else needing:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # the tests' tensors are too small to share out


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """This encloses the test's fixtures too. A process that uses a GPU is never forked."""
    marks = {mark.name for mark in item.iter_markers()}
    forks = sys.platform == "linux" and "ranks" in marks and not marks & {"fresh", "gpu", "rehearsal"}
    with forked_processes() if forks else nullcontext():
        return (yield)
