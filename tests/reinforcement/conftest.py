import pytest

from hyperlaunch.train.trainer import train
from tests.reinforcement.making import job_of, write_model, write_prompts
from tests.train.runs import run_here


@pytest.fixture
def folder(tmp_path):
    write_model(tmp_path / "base")
    write_prompts(tmp_path / "prompts.jsonl")
    return tmp_path


@pytest.fixture
def go(folder):
    """Train in this process, and return what the user would see. The eager engine needs no capture."""
    return lambda name, *keys, **more: run_here(train, job_of(folder, name, "engine=eager", *keys), **more)
