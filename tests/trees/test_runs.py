"""When a run has trees, what it says of them, and that a resume keeps its sequences."""

from pathlib import Path

import pytest

from hyperlaunch.cli.main import main
from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.tasks.build import build_task
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.resolve import resolve
from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify
from tests.data.making import write_records
from tests.models.hub_folders import save_random
from tests.objectives.pair_files import run_of
from tests.pairwise import slow
from tests.recurrent.hybrids import save_hybrid
from tests.train.runs import column, rows, run_here
from tests.trees.forests import random_samples

EXPERTS = "model.num_experts=4 model.expert_dim=8"


def run_on_trees(folder, *keys, name="run"):
    file = write_records(folder / "samples.jsonl", random_samples(0, 40))
    return run_of(folder, name, f"data.path={file} train.seq_len=160", *keys)


def data_of(job):
    return build_task(job.task).load_data(job.data, None, None)


def tune(folder, *keys, name="run"):
    return run_here(train, preflight(Job(run_on_trees(folder, *keys, name=name)), 1))


def assert_apart(job, words):
    data = data_of(job)
    (note,) = (note for note in data.notes if "samples repeat the prefixes" in note)
    assert words in note and not data.has_trees and not data.num_shared and data.packed


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("lora.rank=2 lora.dropout=0.1", "With dropout"),
        (f"{EXPERTS} moe.aux_loss_weight=0.01", "Balancing the experts"),
        slow("objective._target_=tests.objectives.own.focal", "An objective of your own"),
        slow("model._target_=tests.objectives.own.WithPenalty +objective.aux_losses.1=0.5", "aux_losses"),
        slow("model._target_=tests.engine.dynamic_models.Branching", "The eager engine"),
    ],
)
def test_where_sharing_would_differ_samples_stay_whole_and_the_run_says_why(tmp_path, keys, words):
    assert_apart(resolve(Job(run_on_trees(tmp_path, keys))), words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        ("gpt2", {}, "With dropout"),
        ("mixtral", {"output_router_logits": True, "num_local_experts": 4}, "The router's loss"),
    ],
)
def test_a_models_own_config_turns_trees_off_too(tmp_path, family, fields, words):
    save_random(tmp_path / "base", family, **fields)
    assert_apart(resolve(Job(run_on_trees(tmp_path, f"model.pretrained={tmp_path / 'base'}"))), words)


@pytest.mark.slow
def test_a_model_that_mixes_tokens_by_itself_is_packed_without_trees(tmp_path):
    model = "model._target_=tests.trees.forests.MasksItsShift"
    assert_apart(resolve(Job(run_on_trees(tmp_path, model))), "from one branch of a tree")
    with pytest.raises(InputError, match=r"from one branch of a tree.*data\.share_prefixes=false"):
        resolve(Job(run_on_trees(tmp_path, model, "data.share_prefixes=true")))


@pytest.mark.slow
def test_cuda_graphs_keep_recurrent_layers_without_trees(tmp_path):
    save_hybrid("qwen3_5_text", tmp_path / "base")
    keys = f"model.pretrained={tmp_path / 'base'} launch.device=cuda inductor.mode=regional"
    assert data_of(resolve(Job(run_on_trees(tmp_path, keys)))).has_trees
    assert_apart(resolve(Job(run_on_trees(tmp_path, keys, "inductor.cuda_graphs=true"))), "cannot replay")


@pytest.mark.slow
def test_trees_that_are_asked_for_with_dropout_pass_verify(tmp_path):
    job = resolve(Job(run_on_trees(tmp_path, "lora.rank=2 lora.dropout=0.1 data.share_prefixes=true")))
    assert data_of(job).num_shared
    assert run_here(verify, job).endswith("The layout computes what one process would.\n")


@pytest.mark.parametrize("keys", ["data.pack=false", "objective._target_=tests.objectives.own.focal"])
def test_trees_that_cannot_be_had_are_refused(tmp_path, keys):
    with pytest.raises(InputError, match=f"data.share_prefixes=true .*{keys.partition('=')[0]}"):
        resolve(Job(run_on_trees(tmp_path, keys, "data.share_prefixes=true")))


@pytest.mark.slow
def test_a_run_on_trees_resumes_on_the_other_engine_and_evaluates(tmp_path):
    keys = "data.eval_fraction=0.3 optimizer.lr=0.003"
    assert "\nTrees       save " in tune(tmp_path, keys, "train.steps=4", name="whole")
    tune(tmp_path, keys, "train.steps=2")
    assert "Resuming after step 2" in tune(tmp_path, keys, "train.steps=4 engine=eager")
    assert column(tmp_path / "run") == pytest.approx(column(tmp_path / "whole"), rel=1e-5)
    last = [rows(tmp_path / name, "eval")[-1]["eval_loss"] for name in ("run", "whole")]
    assert last[0] == pytest.approx(last[1], rel=1e-5)


def test_data_show_has_the_sequences_that_training_will_get(capsys):
    command = [
        "data",
        "show",
        f"data.path={Path(__file__).with_name('questions.jsonl')}",
        "train.seq_len=128",
    ]
    assert main(command) == 0 and "Trees save " in capsys.readouterr().out
    assert main([*command, "lora.rank=2", "lora.dropout=0.1"]) == 0
    said = capsys.readouterr().out
    assert "With dropout" in said and "Trees save " not in said and "a branch" not in said
