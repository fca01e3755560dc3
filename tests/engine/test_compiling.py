"""When inductor.mode=auto compiles."""

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.engine.compiling import with_compiling_settled
from hyperlaunch.errors import InputError
from hyperlaunch.tasks.build import model_of
from hyperlaunch.train.trainer import train
from tests.train.runs import column, run_here, small_run


@pytest.mark.parametrize(
    ("keys", "device", "world_size", "compiles"),
    [
        ("train.steps=80", "cpu", 2, False),
        ("train.steps=2000", "cpu", 2, True),
        ("train.steps=2000", "cpu", 24, False),
        ("train.steps=80 model.dim=1024", "cpu", 2, True),
        ("train.steps=1", "cuda", 2, True),
        ("train.steps=1 inductor.mode=regional", "cpu", 2, True),
        ("train.steps=2000 inductor.mode=none", "cpu", 2, False),
    ],
)
def test_a_rank_needs_enough_work_on_a_cpu(keys, device, world_size, compiles):
    job = Job(compose(["+recipe=tiny", *keys.split()]))
    batch, steps = job.recipe.batch_shape(False), job.recipe.train.steps
    settled = with_compiling_settled(job, model_of(job), batch, steps, device, world_size)
    assert settled.engine.passes.has_regions == compiles


def test_only_a_long_job_needs_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    run_here(train, Job(small_run(tmp_path, "run", "inductor.mode=auto", "train.steps=2")))
    assert len(column(tmp_path / "run")) == 2
    assert "mode: auto" in (tmp_path / "run/config.yaml").read_text().partition("inductor:")[2][:20]
    with pytest.raises(InputError, match=r"inductor.mode=auto needs a C\+\+ compiler"):
        run_here(train, Job(small_run(tmp_path, "run", "inductor.mode=auto", "train.steps=10000000")))
