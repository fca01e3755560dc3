"""Preference losses equal their formulas, and the reference stays the starting model."""

import math
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers

from hyperlaunch.config.job import Job
from hyperlaunch.config.stored import load_run
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from hyperlaunch.train.evaluate import evaluate_run
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.trainer import train
from tests.models.hub_folders import save_random
from tests.objectives.pair_files import random_pairs, run_of, save
from tests.pairwise import slow
from tests.tiny_families import save_tiny
from tests.train.runs import column, rows, run_here

BETA, RATE = 0.3, 0.02


def tune(folder, name, *keys):
    return run_here(train, preflight(Job(run_of(folder, name, "objective=dpo", *keys)), 1))


def logprob(model, pair, answer):
    """The sum over the answer, and its length. Text is read as bytes."""
    ids, count = torch.tensor([list((pair["prompt"] + pair[answer]).encode())]), len(pair[answer])
    logits = model(ids).logits[0, -count - 1 : -1]
    return -F.cross_entropy(logits.double(), ids[0, -count:], reduction="sum"), count


def loss_of(kind, model, start, pair):
    (chosen, n), (rejected, m) = (logprob(model, pair, answer) for answer in ("chosen", "rejected"))
    at_start = [logprob(start, pair, answer)[0].detach() for answer in ("chosen", "rejected")]
    if kind == "sigmoid":
        return -F.logsigmoid(BETA * ((chosen - at_start[0]) - (rejected - at_start[1])))
    if kind == "ipo":
        return ((chosen - at_start[0]) / n - (rejected - at_start[1]) / m - 1 / (2 * BETA)) ** 2
    if kind == "simpo":
        return -F.logsigmoid(BETA * (chosen / n - rejected / m) - 0.5)
    odds = [p / (1 - p) for p in ((chosen / n).exp(), (rejected / m).exp())]
    return -BETA * F.logsigmoid((odds[0] / odds[1]).log())


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "family"),
    [("sigmoid", "llama"), slow("ipo", "gpt2"), slow("simpo", "gemma2"), ("orpo", "bloom")],
)
def test_it_equals_the_formula_computed_one_answer_at_a_time(tmp_path, kind, family):
    save_tiny(family, tmp_path / "base")
    keys = f"model.pretrained={tmp_path / 'base'} objective.loss={kind} objective.beta={BETA} optimizer=sgd"
    tune(
        tmp_path,
        "run",
        keys,
        f"optimizer.lr={RATE} train.max_grad_norm=null data.pack=false data.shuffle=false",
    )

    model, start = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base") for _ in range(2))
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for step in range(3):
        pairs = random_pairs(40)[4 * step : 4 * step + 4]
        loss = sum(loss_of(kind, model, start, pair) for pair in pairs) / 4
        if kind == "orpo":
            sums, counts = zip(*(logprob(model, pair, "chosen") for pair in pairs), strict=True)
            loss = loss - sum(sums) / sum(counts)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert column(tmp_path / "run") == pytest.approx(losses, rel=1e-5)
    export(tmp_path / "run", tmp_path / "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for ours, theirs, before in zip(*(each.parameters() for each in (exported, model, start)), strict=True):
        assert (ours - theirs).norm() <= 1e-3 * (theirs - before).norm() + 2e-7 * theirs.norm()


@pytest.mark.slow
def test_with_lora_the_first_loss_is_ln_2_and_held_out_accuracy_rises(tmp_path):
    tune(tmp_path, "run", "lora.rank=4 optimizer.lr=0.02 train.steps=8 data.eval_fraction=0.25")
    first, (last,) = rows(tmp_path / "run")[0], rows(tmp_path / "run", "eval")
    assert (first["loss"], first["margin"]) == (
        pytest.approx(math.log(2), rel=1e-6),
        pytest.approx(0, abs=1e-6),
    )
    assert last["eval_accuracy"] > 0.8 and "eval_perplexity" not in last
    assert last["eval_margin"] == pytest.approx(last["eval_chosen_reward"] - last["eval_rejected_reward"])


@pytest.mark.long
def test_a_resume_never_takes_the_trained_weights_for_the_reference(tmp_path):
    pretrain(tmp_path, "start", "train.steps=1")
    keys, start = "optimizer.lr=0.01 data.eval_fraction=0.2", f"checkpoint.init_from={tmp_path / 'start'}"
    tune(tmp_path, "whole", keys, start, "train.steps=7")
    tune(tmp_path, "parts", keys, start, "train.steps=1")
    pretrain(tmp_path, "start", "train.steps=2")  # the newest checkpoint of that run is another one now
    (file, _) = (tmp_path / "parts/reference").glob("*.npz")
    file.write_bytes(file.read_bytes()[:-40])
    said = tune(tmp_path, "parts", keys, "train.steps=6")
    assert "is damaged" in said and "Computing the starting model's" in said
    assert "Computing" not in tune(tmp_path, "parts", keys, "train.steps=7")
    assert column(tmp_path / "parts") == column(tmp_path / "whole")

    shutil.rmtree(tmp_path / "parts/reference")
    said = run_here(evaluate_run, run_of(tmp_path, "parts", "objective=dpo", keys))
    assert f"eval loss {rows(tmp_path / 'whole', 'eval')[-1]['eval_loss']:.6f}" in said
    assert not (tmp_path / "parts/reference").exists()


def pretrain(folder, name, *keys):
    texts = save(folder / "texts.jsonl", [{"text": pair["prompt"]} for pair in random_pairs(30)])
    run_here(train, run_of(folder, name, f"data.path={texts} optimizer.lr=0.02", *keys))


@pytest.mark.slow
def test_after_another_objective_in_one_folder_the_reference_is_what_that_trained(tmp_path):
    keys = "optimizer=sgd optimizer.lr=0.1 data.pack=false checkpoint.keep=1 checkpoint.every=1"
    pretrain(tmp_path, "run", keys, "train.steps=2")
    tune(tmp_path, "apart", keys, f"checkpoint.init_from={tmp_path / 'run'} train.steps=5")
    tune(tmp_path, "run", keys, "checkpoint.allow_changes=true train.steps=5")
    assert column(tmp_path / "run")[2] == pytest.approx(math.log(2), rel=1e-6)
    assert not (tmp_path / "run/checkpoints/step-00000002").exists()
    assert not load_run(tmp_path / "run").checkpoint.allow_changes
    assert "Computing the starting model's" in tune(tmp_path, "run", keys, "train.steps=7")
    assert column(tmp_path / "run")[2:] == column(tmp_path / "apart")


@pytest.mark.slow
def test_a_run_outlives_the_checkpoint_that_it_started_from(tmp_path):
    save_random(tmp_path / "base")
    keys = f"model.pretrained={tmp_path / 'base'} lora.rank=2 optimizer.lr=0.02 data.pack=false"
    pretrain(tmp_path, "start", keys, "train.steps=2")
    keys += f" checkpoint.init_from={tmp_path / 'start'}"
    tune(tmp_path, "whole", keys, "train.steps=3")
    tune(tmp_path, "parts", keys, "train.steps=1")
    shutil.rmtree(tmp_path / "start")
    assert "Computing the starting model's" in tune(tmp_path, "parts", keys, "train.steps=3")
    assert column(tmp_path / "parts") == column(tmp_path / "whole")

    held_out = save(tmp_path / "held_out.jsonl", random_pairs(4, seed=1))
    one = run_of(
        tmp_path, "parts/checkpoints/step-00000001", "objective=dpo", keys, f"data.eval_path={held_out}"
    )
    assert "eval loss" in run_here(evaluate_run, one)


@pytest.mark.long
def test_a_starting_model_that_has_changed_is_refused(tmp_path):
    save_tiny("llama", tmp_path / "base")
    tune(tmp_path, "run", f"model.pretrained={tmp_path / 'base'} train.steps=1")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.model.norm.weight.data = model.model.norm.weight.data * 1.1
    model.save_pretrained(tmp_path / "other")
    (tmp_path / "other/model.safetensors").replace(tmp_path / "base/model.safetensors")
    with pytest.raises(InputError, match=r"the weights of .*base are no longer those"):
        tune(tmp_path, "run", f"model.pretrained={tmp_path / 'base'}")


@pytest.mark.long
def test_a_reference_that_is_not_finite_is_not_stored(tmp_path):
    model = save_random(tmp_path / "base")
    model.model.norm.weight.data = model.model.norm.weight.data * 3e38
    model.save_pretrained(tmp_path / "base")
    with pytest.raises(InputError, match="log-probabilities are not finite"):
        tune(tmp_path, "run", f"model.pretrained={tmp_path / 'base'}")
    assert not list((tmp_path / "run").glob("reference/*.npz"))


@pytest.mark.long
def test_a_model_that_carries_state_along_the_sequence_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"shift.py:\d+.* from one answer of a pair to the other"):
        tune(tmp_path, "run", "model.kind=shift")


def test_a_teacher_with_another_vocabulary_is_refused(tmp_path):
    save_random(tmp_path / "teacher")
    keys = f"objective=distill objective.teacher={tmp_path / 'teacher'} model.vocab_size=300"
    with pytest.raises(InputError, match="has a vocabulary of 257, and the student one of 300"):
        preflight(Job(run_of(tmp_path, "run", keys)), 1)
