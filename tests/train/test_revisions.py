"""A run stays at its hub commits while `main` moves in the cache that it shares with other programs."""

import json
import subprocess
import sys

import pytest
from huggingface_hub import snapshot_download

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.stored import load_run, run_to_evaluate
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from hyperlaunch.train.evaluate import evaluate_run
from hyperlaunch.train.preflight import preflight, preflight_eval
from hyperlaunch.train.trainer import train
from tests.data.making import write_tokenizer
from tests.hub_server import NAME, serving_hub
from tests.models.hub_folders import edit_config, save_random
from tests.train.runs import column, run_here

pytestmark = [pytest.mark.usefixtures("eager"), pytest.mark.long]
MODEL = f"model.pretrained={NAME}"
TOKENIZER = (f"data.tokenizer={NAME}", "model.vocab_size=320", "model.dim=16", "model.num_layers=1")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    save_random(tmp_path / "repo", vocab_size=320)
    write_tokenizer(tmp_path / "repo")
    (tmp_path / "repo/chat_template.jinja").write_text("first")
    (tmp_path / "text.txt").write_text("Some text to train on. " * 20)
    with serving_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.first = hub.push(tmp_path / "repo")
        yield hub


@pytest.fixture
def move_main(hub, tmp_path):
    def move_main():
        edit_config(tmp_path / "repo", rms_norm_eps=0.5)
        (tmp_path / "repo/chat_template.jinja").write_text("second")
        commit = hub.push(tmp_path / "repo")
        snapshot_download(NAME)
        return commit

    return move_main


def overrides(tmp_path, name, num_steps, *keys):
    return [
        *(f"run.dir={tmp_path / name}", f"data.path={tmp_path / 'text.txt'}", f"train.steps={num_steps}"),
        *("train.seq_len=8", "train.global_batch_size=2", "lr_schedule.kind=constant"),
        *("inductor.mode=none", "launch.device=cpu", *keys),
    ]


@pytest.fixture
def launch(tmp_path):
    return lambda *given: run_here(train, preflight(Job(compose(overrides(tmp_path, *given))), 1))


@pytest.mark.parametrize(
    "keys",
    [pytest.param((MODEL,), marks=pytest.mark.slow), (MODEL, "model.revision=main"), TOKENIZER],
    ids=str,
)
def test_resume_eval_and_export_read_the_first_commit(tmp_path, hub, move_main, launch, keys):
    def evaluate():
        run = run_to_evaluate(str(tmp_path / "whole"), [f"data.eval_path={tmp_path / 'text.txt'}"])
        return run_here(evaluate_run, preflight_eval(Job(run), 1)).splitlines()[-1]

    launch("whole", 4, *keys)
    launch("parts", 2, *keys)
    before = evaluate()
    move_main()
    hub.requests.clear()
    assert "Changed" not in launch("parts", 4, *keys).replace("Changed since the checkpoint: train.steps", "")
    assert column(tmp_path / "parts") == column(tmp_path / "whole")
    assert evaluate() == before
    export(tmp_path / "parts", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["rms_norm_eps"] != 0.5
    assert (tmp_path / "out/chat_template.jinja").read_text() == "first"
    assert not hub.requests


def test_a_named_revision_is_trained_and_another_one_is_a_change(tmp_path, hub, move_main, launch):
    hub.branches["v1"] = hub.first
    second = move_main()
    launch("run", 1, MODEL, "model.revision=v1")
    assert load_run(tmp_path / "run").model.revision == f"v1@{hub.first}"
    launch("run", 2, MODEL, f"model.revision={hub.first}")
    for other in ("main", second):
        with pytest.raises(InputError, match=f"model.revision was v1@{hub.first} and is .*{second}"):
            launch("run", 3, MODEL, f"model.revision={other}")
    launch("new", 1, MODEL)
    assert column(tmp_path / "new")[0] != column(tmp_path / "run")[0]
    local = run_to_evaluate(str(tmp_path / "run"), [f"model.pretrained={tmp_path / 'repo'}"])
    assert local.model.revision is None


def test_a_run_that_stored_no_commit_goes_on_and_says_which_it_takes(tmp_path, hub, launch, capsys):
    run_here(train, compose(overrides(tmp_path, "run", 1, MODEL)))
    assert load_run(tmp_path / "run").model.revision is None
    export(tmp_path / "run", tmp_path / "out")
    assert f"The export takes {hub.first}" in capsys.readouterr().out
    assert f"goes on with {hub.first}" in launch("run", 2, MODEL)
    assert load_run(tmp_path / "run").model.revision == hub.first


@pytest.mark.ranks
@pytest.mark.slow
def test_the_ranks_get_the_commit_and_resume_offline(tmp_path, hub, move_main, monkeypatch):
    def start(num_steps):
        keys = overrides(tmp_path, "run", num_steps, MODEL, "model.revision=main", "launch.nproc_per_node=2")
        subprocess.run([sys.executable, "-m", "hyperlaunch", *keys], check=True, timeout=180)

    start(1)
    move_main()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    start(2)
    assert load_run(tmp_path / "run").model.revision == f"main@{hub.first}"
