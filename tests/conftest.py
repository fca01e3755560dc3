import functools
import gc
import sys
import zlib
from collections import Counter
from contextlib import nullcontext

import pytest

from tests.forking import forked_processes

NUM_SLOW_PARTS = 16


def pytest_addoption(parser):
    parser.addoption("--slow-part", type=int, help=f"a part of the slow tests, modulo {NUM_SLOW_PARTS}")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch and transformers makes many objects and no garbage, so no collection need walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def own_programs(monkeypatch, tmp_path_factory):
    """A test may patch a pass, which the cache's key cannot see."""
    if cache := sys.modules.get("hyperlaunch.passes.cache"):
        folder = functools.cache(lambda: tmp_path_factory.mktemp("programs"))
        monkeypatch.setattr(cache, "programs_folder", folder)


@pytest.fixture
def bucket(monkeypatch):
    """An empty bucket on an S3 server of this test's own."""
    from tests.bucket_server import serving_bucket

    with serving_bucket(monkeypatch) as served:
        yield served


def _shared_by(item):
    """What a slow test shares with others of its file: the name in `slow(shares=...)`, or a fixture."""
    if "shares" in (options := item.get_closest_marker("slow").kwargs):
        return options["shares"]
    fixtures = [each[-1] for each in item._fixtureinfo.name2fixturedefs.values()]
    return min((x.argname for x in fixtures if x.scope == "module"), default=None)


def _slow_parts(items):
    """A test's name gives its part, so a new test moves no other. Its cases go to successive parts."""
    num_cases = Counter()
    for item in filter(lambda item: item.get_closest_marker("slow"), items):
        function = item.nodeid.partition("[")[0]
        if (shared := _shared_by(item)) is not None:
            number = zlib.crc32(f"{function.partition('::')[0]} {shared}".encode())
        else:
            number = zlib.crc32(function.encode()) + num_cases[function]
            num_cases[function] += 1
        yield item, number % NUM_SLOW_PARTS


def pytest_collection_modifyitems(config, items):
    if (part := config.getoption("--slow-part")) is not None:
        chosen = [item for item, own in _slow_parts(items) if own == part % NUM_SLOW_PARTS]
        config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
        items[:] = chosen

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
