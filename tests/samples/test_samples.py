"""Run folders that earlier releases wrote. `losses.json` has the losses of the same run, never stopped."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.migrations import CHECKPOINT_FORMAT, RENDERED_ANEW
from hyperlaunch.config.stored import load_run
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from hyperlaunch.rollouts.store import RolloutStore
from hyperlaunch.run_folder import provenance
from hyperlaunch.run_folder.checkpoint.read import open_weights
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.trainer import train
from tests.run_folder.saving import read
from tests.samples import write_grpo
from tests.samples.write import own_loop, take_steps
from tests.samples.write_prompts import KEYS
from tests.train.runs import column, rows, run_here

HERE = Path(__file__).parent
SAMPLES = sorted(file.parent for file in HERE.glob("*/losses.json"))
RUNS = sorted(folder.parent for folder in HERE.glob("*/run"))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
@pytest.mark.long
def test_a_run_of_that_release_resumes(tmp_path, monkeypatch, sample):
    folder = shutil.copytree(sample / "run", tmp_path / "run")
    losses = json.loads((sample / "losses.json").read_text())
    for file in sample.rglob("sample_*.py"):
        shutil.copy(file, tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    tokens = shutil.copy(sample / "tokens.npy", tmp_path)
    keys = [f"data.path={tokens}", f"data.eval_path={tokens}", f"train.steps={len(losses)}"]
    if (sample / "base").exists():  # It has moved since the run.
        keys += [f"model.pretrained={sample / 'base'}", "checkpoint.allow_changes=true"]
    run = load_run(folder, [*keys, "launch.nproc_per_node=1", "passes.extra=[]"])
    assert "Resuming after step 3" in run_here(train, preflight(Job(run), 1))
    assert column(folder) == pytest.approx(losses, rel=1e-5)
    for name in ("metrics", "eval"):
        assert rows(folder, name)[0].keys() <= rows(folder, name)[-1].keys()
    if (sample / "eval.jsonl").exists():  # With train.ema_decay, it is that of the average.
        assert rows(folder, "eval")[-1] == pytest.approx(rows(sample, "eval")[-1], rel=1e-5)
    if run.train.callbacks:
        assert column(folder, "total")[-1] == pytest.approx(sum(losses), rel=1e-5)


@pytest.mark.parametrize("sample", RUNS, ids=lambda sample: sample.name)
def test_a_run_of_that_release_exports(tmp_path, sample):
    base = sample / "base" if (sample / "base").exists() else None
    export(sample / "run", tmp_path / "out", base=base)
    exported, saved = (
        load_file(tmp_path / "out/model.safetensors"),
        open_weights(sample / "run"),
    )
    if load_run(sample / "run").train.ema_decay is not None:
        saved.use_average()
    assert torch.equal(exported["model.embed_tokens.weight"], read(saved, "model.embed_tokens.weight"))


def test_no_sample_is_left_out():
    """The others have tests of their own. That of the adapter is in train/test_served_adapters.py."""
    others = {folder.name for folder in HERE.glob("[0-9]*") if folder not in SAMPLES}
    assert others == {"0.1.0-alpaca", "0.2.0-adapter", "0.2.0-dpo", "0.2.0-prompts", "0.3.0-grpo"}


@pytest.mark.parametrize("folder", sorted(HERE.glob("*/own_loop")), ids=lambda f: f.parent.name)
def test_what_a_users_own_loop_saved_loads(folder):
    step, optimizer = own_loop()
    assert step.load(folder, optimizer) == 2
    losses = json.loads((folder / "losses.json").read_text())
    assert take_steps(step, optimizer, 2) == pytest.approx(losses, rel=1e-5)


@pytest.mark.long
def test_a_run_with_a_stored_reference_experts_and_muon_resumes(tmp_path):
    sample = shutil.copytree(HERE / "0.2.0-dpo", tmp_path / "sample")
    keys = [f"data.path={sample}/pairs.jsonl", "train.steps=6", "launch.nproc_per_node=1", "ep.size=1"]
    said = run_here(train, load_run(sample / "run", keys))
    assert "Resuming after step 3" in said and "Computing the starting model's" not in said
    assert column(sample / "run") == pytest.approx(column(sample), rel=1e-5)


@pytest.mark.long
def test_a_run_with_stored_rollouts_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "0.3.0-grpo", tmp_path / "sample"))
    rewards = [[each.reward for each in RolloutStore(Path("run")).read(step)] for step in range(1, 5)]
    assert [sum(of_step) / 8 for of_step in rewards] == column(".", "reward")
    assert "Resuming after step 2" in run_here(train, preflight(Job(compose(write_grpo.KEYS)), 1))
    assert min(column("run", "grad_norm")) > 0
    for name in ("reward", "grad_norm"):
        assert column("run", name) == pytest.approx(column(".", name), rel=1e-5)


@pytest.mark.long
def test_a_run_from_before_trees_resumes_on_its_own_sequences(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "0.2.0-prompts", tmp_path / "sample"))

    def launch(*keys):
        return run_here(train, preflight(Job(compose([*KEYS, *keys])), 1))

    assert "Trees" not in launch("run.dir=run", "train.steps=4")
    assert "Trees" not in launch("run.dir=run", "train.steps=6", "checkpoint.allow_changes=true")
    assert column("run") == pytest.approx(column("."), rel=1e-5)
    with pytest.raises(InputError, match=r"the training data differs \(.*data.share_prefixes was false"):
        launch("run.dir=run", "train.steps=7", "data.share_prefixes=true")
    assert "Trees" in launch("run.dir=new", "train.steps=1")


def test_a_run_on_data_that_its_release_misread_is_told_so(tmp_path):
    sample = shutil.copytree(HERE / "0.2.0-dpo", tmp_path / "sample")
    (tmp_path / "pairs").mkdir()
    lines = (sample / "pairs.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "pairs/a_train.jsonl").write_text("".join(lines[:3]))
    (tmp_path / "pairs/b_val.jsonl").write_text("".join(lines[3:]))
    keys = [f"data.path={tmp_path}/pairs", "train.steps=6", "launch.nproc_per_node=1", "ep.size=1"]
    with pytest.raises(
        InputError,
        match=r"the release that wrote the checkpoint read it differently: .*b_val\.jsonl was trained on",
    ):
        preflight(Job(load_run(sample / "run", keys)), 1)
    preflight(Job(load_run(sample / "run", [*keys, "data.split=all"])), 1)


def test_the_current_format_has_a_sample():
    manifests = (file for sample in SAMPLES for file in sample.glob("run/checkpoints/*/manifest.json"))
    assert CHECKPOINT_FORMAT in {json.loads(file.read_text())["format"] for file in manifests}
    records = (file for sample in SAMPLES for file in sample.glob("run/checkpoints/*/provenance.json"))
    assert provenance.FORMAT in {json.loads(file.read_text())["format"] for file in records}


def test_stored_source_files_are_compared(tmp_path, monkeypatch):
    folder = HERE / "0.1.0-provenance/run"
    (kept,) = folder.glob("source/*/sample_pass.py")
    monkeypatch.syspath_prepend(tmp_path)
    for edit in ("", "# edited\n"):
        (tmp_path / kept.name).write_text(kept.read_text() + edit)
        changes = provenance.code_changes(Job(load_run(folder)), folder / "checkpoints/step-00000003")
        assert any(str(kept.relative_to(folder)) in change for change in changes) == bool(edit)


@pytest.mark.long
def test_a_run_whose_rendering_has_been_corrected_resumes_and_says_so(tmp_path):
    """Release 0.1.0 trained it with data=alpaca, and put nothing between a question and its answer."""
    sample = shutil.copytree(HERE / "0.1.0-alpaca", tmp_path / "sample")
    folder, records = sample / "run", sample / "records.jsonl"
    command = [
        *("data=alpaca", "optimizer=sgd", "train.seq_len=48", "train.global_batch_size=1"),
        *(
            "model.dim=2",
            "model.num_layers=1",
            "model.num_heads=1",
            "model.num_kv_heads=1",
            "model.ffn_dim=2",
        ),
        *("model.tie_embeddings=true", "launch.device=cpu", "inductor.mode=none"),
    ]

    def resume(steps, *more):
        run = compose([*command, f"data.path={records}", f"run.dir={folder}", f"train.steps={steps}", *more])
        return run_here(train, preflight(Job(run), 1))

    for other_data in (f"data.path={shutil.copy(records, sample / 'other.jsonl')}", "data.shuffle=false"):
        with pytest.raises(InputError, match="the training data differs"):
            resume(3, other_data)
    shown = resume(3)
    assert "Resuming after step 2" in shown and RENDERED_ANEW in shown
    assert open_weights(folder).progress.num_samples == 3
    assert RENDERED_ANEW not in resume(4)
    records.write_text(records.read_text().replace("noon", "dusk"))
    with pytest.raises(InputError, match="the training data differs"):
        resume(5)
