"""GRPO on prompts with pictures, where the sampler is the library's own model."""

import json

import pytest

from hyperlaunch.config.job import Job
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify
from tests.pictures.conftest import checkpoint as checkpoint
from tests.pictures.conftest import own_cache as own_cache
from tests.pictures.reference import picture_run, write_chats, write_records
from tests.reinforcement.making import REWARDS
from tests.train.runs import column, run_here

pytestmark = pytest.mark.slow
KEYS = f"objective=grpo objective.rewards=[{REWARDS}.share_of_even] objective.group_size=3"
KEYS += " generation.max_tokens=12 train.epochs=1"


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_vl", "model.train_vision=true objective.kl_weight=0.1"),
        ("gemma3", "data.share_prefixes=false"),
        ("idefics3", "engine=eager"),
    ],
)
def test_the_trainer_sees_the_pictures_that_the_sampler_saw(tmp_path, checkpoint, family, keys):
    chats = map(json.loads, write_chats(tmp_path).read_text().splitlines())
    records = [{"prompt": x["messages"][:-1], "images": x["images"], "is_flat": False} for x in chats]
    data = write_records(tmp_path / "prompts.jsonl", records)
    job = preflight(
        Job(picture_run(checkpoint(family), data, tmp_path / "run", *f"{KEYS} {keys}".split())), 1
    )
    run_here(train, job)
    assert max(column(job.folder, "sampler_gap")) < 1e-4 < min(column(job.folder, "grad_norm"))
    assert run_here(verify, job).endswith("The layout computes what one process would.\n")
