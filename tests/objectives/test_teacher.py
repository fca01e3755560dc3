"""A run keeps to its teacher and to its pretrained config."""

import json

import pytest

from hyperlaunch.errors import InputError
from hyperlaunch.train.evaluate import evaluate_run
from hyperlaunch.train.job import train
from tests.models.hub_folders import save_random
from tests.objectives.pair_files import random_pairs, run_of, save
from tests.train.runs import run_here


@pytest.fixture
def distill(tmp_path):
    texts = save(tmp_path / "texts.jsonl", [{"text": pair["prompt"]} for pair in random_pairs(30)])
    keys = f"objective=distill objective.teacher={tmp_path}/teacher model.pretrained={tmp_path}/student"
    data = f"data.path={texts} data.eval_path={texts} train.steps=0"
    return lambda *more, entry=train: run_here(entry, run_of(tmp_path, "run", keys, data, *more))


def test_a_teacher_or_a_config_that_has_changed_is_refused(tmp_path, distill):
    save_random(tmp_path / "student")
    teacher = save_random(tmp_path / "teacher")
    distill()
    (tmp_path / "teacher/model.safetensors").unlink()
    teacher.save_pretrained(tmp_path / "teacher", max_shard_size="20KB")
    assert "has reached" in distill()

    teacher.model.norm.weight.data[0] += 1
    teacher.save_pretrained(tmp_path / "teacher", max_shard_size="20KB")
    for entry in (train, evaluate_run):
        with pytest.raises(
            InputError, match=r"a weight or the config\.json of objective\.teacher=.* has changed"
        ):
            distill("train.steps=1", entry=entry)
    assert "has changed" in distill("train.steps=1 checkpoint.allow_changes=true")
    assert "has changed" not in distill("train.steps=1")

    config = tmp_path / "student/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.1}))
    with pytest.raises(InputError, match=r"the config\.json of model\.pretrained=.* has changed"):
        distill("train.steps=2")
