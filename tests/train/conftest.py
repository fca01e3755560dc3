from dataclasses import replace

import pytest

from hyperlaunch.config.job import Job
from hyperlaunch.engine.eager.engine import EagerEngine
from hyperlaunch.train.trainer import train
from tests.train.runs import run_here, small_run


@pytest.fixture
def eager(monkeypatch):
    """Every job of this process takes the eager engine, which needs no capture and trains in milliseconds."""
    as_resolved = Job.engine.fget
    monkeypatch.setattr(Job, "engine", property(lambda job: replace(as_resolved(job), is_eager=True)))


@pytest.fixture
def go(tmp_path):
    """Train a small run in this process, and return what the user would see."""
    return lambda name, *overrides, **more: run_here(train, small_run(tmp_path, name, *overrides), **more)


@pytest.fixture
def on_step(monkeypatch):
    """Takes `hook(index, tokens, result)`, which may spoil the tensors of a result, or send a signal."""
    step = EagerEngine.step

    def install(hook):
        def hooked(engine, batch, index):
            result = step(engine, batch, index)
            hook(index, batch["tokens"], result)
            return result

        monkeypatch.setattr(EagerEngine, "step", hooked)

    return install
