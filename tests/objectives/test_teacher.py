"""A run keeps to its teacher and its pretrained config, and the two vocabularies must agree."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from hyperlaunch.tasks.build import model_of
from hyperlaunch.train.evaluate import evaluate_run
from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify
from tests.data.making import write_tokenizer
from tests.models.hub_folders import save_random
from tests.objectives.pair_files import random_pairs, run_of, save
from tests.ranks import on_ranks
from tests.train.runs import rows, run_here
from tests.train.test_layouts import in_turn


@pytest.fixture
def distill(tmp_path):
    texts = save(tmp_path / "texts.jsonl", [{"text": pair["prompt"]} for pair in random_pairs(30)])
    keys = f"objective=distill objective.teacher={tmp_path}/teacher model.pretrained={tmp_path}/student"
    data = f"data.path={texts} data.eval_path={texts} train.steps=0"
    return lambda *more, entry=train: run_here(entry, run_of(tmp_path, "run", keys, data, *more))


@pytest.mark.long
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
    with pytest.raises(InputError, match=r"config\.json is not the one that .* trained with"):
        export(tmp_path / "run", tmp_path / "out")


def padded(folder, student_rows, teacher_rows):
    """Two models with one tokenizer, the tokens of one sequence, and the keys of a run on them."""
    models = []
    for name, family, size in (("student", "qwen3", student_rows), ("teacher", "qwen2", teacher_rows)):
        models.append(save_random(folder / name, family, vocab_size=size))
        write_tokenizer(folder / name)
    tokens = np.random.RandomState(0).randint(0, 256, 65).astype(np.uint16)
    np.save(folder / "tokens.npy", tokens)
    keys = f"objective=distill model.pretrained={folder}/student objective.teacher={folder}/teacher"
    keys += f" data.path={folder}/tokens.npy objective.cross_entropy_weight=0.5"
    return *models, torch.from_numpy(tokens.astype(np.int64)), keys


@pytest.mark.long
@pytest.mark.parametrize("sizes", [(320, 351), (351, 320)], ids=["larger teacher", "larger student"])
def test_the_divergence_is_over_the_rows_that_both_models_have(tmp_path, sizes):
    student, teacher, tokens, keys = padded(tmp_path, *sizes)
    run_here(train, run_of(tmp_path, "run", keys, "train.steps=1"))
    own, target = (model(tokens[None, :-1]).logits[0] for model in (student, teacher))
    p, q = (logits[:, :320].log_softmax(-1) for logits in (target, own))
    (row,) = rows(tmp_path / "run")
    assert row["kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-5)
    assert row["cross_entropy"] == pytest.approx(F.cross_entropy(own, tokens[1:]).item(), rel=1e-5)


@pytest.mark.ranks
@pytest.mark.slow
def test_spare_rows_pass_verify_with_a_sharded_vocabulary(tmp_path):
    jobs = []
    for name, sizes in (("a", (320, 351)), ("b", (351, 320))):
        keys = padded(tmp_path / name, *sizes)[-1]
        jobs.append((verify, run_of(tmp_path, "unused", keys, "tp.size=2")))
    for said in on_ranks(2, in_turn, jobs)[0]:
        assert said.endswith("The layout computes what one process would.\n")


def test_rows_that_hold_tokens_are_not_spare(tmp_path):
    keys = padded(tmp_path, 320, 257)[-1]
    with pytest.raises(InputError, match="the further rows hold tokens"):
        model_of(Job(run_of(tmp_path, "run", keys)))
