import pytest
import torch

from hyperlaunch.train import assemble
from hyperlaunch.train.job import train
from tests.train.runs import EagerStep, run_here, small_run


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(assemble, "build_step", EagerStep)
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, threads spend far longer waiting for each other.
    yield
    torch.set_num_threads(num_threads)


@pytest.fixture
def go(tmp_path):
    """Train a small run in this process, and return what the user would see."""
    return lambda name, *overrides, **more: run_here(train, small_run(tmp_path, name, *overrides), **more)


@pytest.fixture
def on_step(monkeypatch):
    return lambda hook: monkeypatch.setattr(EagerStep, "on_step", staticmethod(hook))
