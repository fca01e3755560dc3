"""Run folders that earlier releases wrote. `losses.json` has the losses of the same run, never stopped."""

import json
import shutil
from pathlib import Path

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.stored import load_run
from hyperlaunch.errors import InputError
from hyperlaunch.run_folder import provenance
from hyperlaunch.run_folder.checkpoint.manifest import FORMAT
from hyperlaunch.run_folder.checkpoint.read import open_weights
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.trainer import train
from tests.samples.write import own_loop, take_steps
from tests.train.runs import column, rows, run_here

SAMPLES = sorted(file.parent for file in Path(__file__).parent.glob("*/losses.json"))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_a_run_of_that_release_resumes(tmp_path, sample):
    folder, losses = (
        shutil.copytree(sample / "run", tmp_path / "run"),
        json.loads((sample / "losses.json").read_text()),
    )
    tokens = shutil.copy(sample / "tokens.npy", tmp_path)
    keys = [f"data.path={tokens}", f"data.eval_path={tokens}", f"train.steps={len(losses)}"]
    if (sample / "base").exists():  # It has moved since the run.
        keys += [f"model.pretrained={sample / 'base'}", "checkpoint.allow_changes=true"]
    run = load_run(folder, [*keys, "launch.nproc_per_node=1", "passes.extra=[]"])
    preflight(run, 1)
    assert "Resuming after step 3" in run_here(train, run)
    assert column(folder) == pytest.approx(losses, rel=1e-5)
    for name in ("metrics", "eval"):
        assert rows(folder, name)[0].keys() <= rows(folder, name)[-1].keys()


@pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("*/own_loop")), ids=lambda f: f.parent.name
)
def test_what_a_users_own_loop_saved_loads(folder):
    step, optimizer = own_loop()
    assert step.load(folder, optimizer) == 2
    losses = json.loads((folder / "losses.json").read_text())
    assert take_steps(step, optimizer, 2) == pytest.approx(losses, rel=1e-5)


def test_a_run_with_a_stored_reference_experts_and_muon_resumes(tmp_path):
    sample = shutil.copytree(Path(__file__).parent / "0.2.0-dpo", tmp_path / "sample")
    keys = [f"data.path={sample}/pairs.jsonl", "train.steps=6", "launch.nproc_per_node=1", "ep.size=1"]
    said = run_here(train, load_run(sample / "run", keys))
    assert "Resuming after step 3" in said and "Computing the starting model's" not in said
    assert column(sample / "run") == pytest.approx(column(sample), rel=1e-5)


def test_a_run_on_data_that_its_release_misread_is_told_so(tmp_path):
    sample = shutil.copytree(Path(__file__).parent / "0.2.0-dpo", tmp_path / "sample")
    (tmp_path / "pairs").mkdir()
    lines = (sample / "pairs.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "pairs/a_train.jsonl").write_text("".join(lines[:3]))
    (tmp_path / "pairs/b_val.jsonl").write_text("".join(lines[3:]))
    keys = [f"data.path={tmp_path}/pairs", "train.steps=6", "launch.nproc_per_node=1", "ep.size=1"]
    with pytest.raises(
        InputError, match=r"release 0\.2\.0 read it differently: .*b_val\.jsonl was trained on"
    ):
        preflight(load_run(sample / "run", keys), 1)
    preflight(load_run(sample / "run", [*keys, "data.split=all"]), 1)


def test_the_current_format_has_a_sample():
    manifests = (file for sample in SAMPLES for file in sample.glob("run/checkpoints/*/manifest.json"))
    assert FORMAT in {json.loads(file.read_text())["format"] for file in manifests}
    records = (file for sample in SAMPLES for file in sample.glob("run/checkpoints/*/provenance.json"))
    assert provenance.FORMAT in {json.loads(file.read_text())["format"] for file in records}


def test_stored_source_files_are_compared(tmp_path, monkeypatch):
    folder = Path(__file__).parent / "0.1.0-provenance/run"
    (kept,) = folder.glob("source/*/sample_pass.py")
    monkeypatch.syspath_prepend(tmp_path)
    for edit in ("", "# edited\n"):
        (tmp_path / kept.name).write_text(kept.read_text() + edit)
        changes = provenance.code_changes(load_run(folder), folder / "checkpoints/step-00000003")
        assert any(str(kept.relative_to(folder)) in change for change in changes) == bool(edit)


def test_a_run_whose_rendering_has_been_corrected_resumes_and_says_so(tmp_path):
    """Release 0.1.0 trained it with data=alpaca, and put nothing between a question and its answer."""
    sample = shutil.copytree(Path(__file__).parent / "0.1.0-alpaca", tmp_path / "sample")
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

    def resume(steps):
        run = compose([*command, f"data.path={records}", f"run.dir={folder}", f"train.steps={steps}"])
        return run_here(train, preflight(run, 1))

    original = records.read_text()
    records.write_text(original.replace("noon", "dusk"))
    with pytest.raises(InputError, match="the training data differs"):
        resume(3)
    records.write_text(original)
    shown = resume(3)
    assert "Resuming after step 2" in shown and "records.jsonl:1" in shown and "corrected data" in shown
    assert open_weights(folder).progress.num_samples == 3
    assert "corrected data" not in resume(4)
