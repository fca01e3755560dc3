import json
import shutil

import pytest
import yaml

from hyperlaunch.config.compose import compose
from hyperlaunch.config.stored import from_plain, load_run, save_run, to_plain
from hyperlaunch.errors import InputError

AWKWARD = [
    *("+recipe=shift", "hardware=h100", "run.dir=é [a]=b, c", "log.wandb_project=\\${x} ???"),
    *("model._target_=my.Net", "model.args={a:'2e-5',b:2e-5,c:'off',d:off,e:'010',f:[{g:null}],h:''}"),
    *("passes.extra={_target_:my.Pass,after:dce}", "checkpoint.async=false", "launch.nnodes=1:4"),
]


@pytest.fixture
def run(tmp_path):
    run = compose(AWKWARD)
    (tmp_path / "é [a]=b, c").mkdir()
    save_run(run, f"{run.run.dir}/config.yaml")
    return run


def test_a_run_comes_back_from_json_and_from_its_folder(run, tmp_path):
    assert from_plain(json.loads(json.dumps(to_plain(run)))) == run
    assert load_run("é [a]=b, c") == run
    assert load_run(run.run.dir, ["run.seed=0"]) == run
    assert compose([f"+recipe={run.run.dir}/config.yaml"]) == run
    assert yaml.safe_load((tmp_path / run.run.dir / "config.yaml").read_text()) == to_plain(run)


def test_a_moved_folder_is_the_runs_folder(run, tmp_path):
    (tmp_path / run.run.dir).rename("moved")
    assert load_run("moved").run.dir == str(tmp_path / "moved")
    changed = load_run("moved", ["cp.size=1", "data.eval_path=a.txt"])
    assert (changed.run.dir, changed.data.eval_path) == (str(tmp_path / "moved"), (str(tmp_path / "a.txt"),))
    assert (changed.pass_config.cp.size, changed.model) == (1, run.model)


def test_the_config_of_a_copied_run_folder_trains_on_in_the_copy(run, tmp_path):
    shutil.copytree(run.run.dir, "copy")
    assert compose(["+recipe=copy/config.yaml"]).run.dir == run.run.dir  # Only the file, with no run.
    (tmp_path / "copy/checkpoints").mkdir()
    assert compose(["+recipe=copy/config.yaml"]).run.dir == str(tmp_path / "copy")
    assert compose(["+recipe=copy/config.yaml", "run.dir=/other"]).run.dir == "/other"


def test_keys_that_a_stored_run_lacks_take_their_defaults():
    assert from_plain({"format_version": 1, "train": {"steps": 3}}).train.seq_len == 256


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is not a run folder"),
        ("format_version: 4", "has format_version 4, and this release reads up to 3"),
        ("train: {steps: 1}", "has no format_version"),
        ("format_version: 1\ntrain: {stpes: 1}", "unknown key train.stpes"),
    ],
)
def test_a_folder_that_cannot_be_read_is_named(content, message, write):
    write(content or "", "old/config.yaml" if content else "old/other.yaml")
    for overrides in ([], ["run.seed=1"]):
        with pytest.raises(InputError, match=f"^old.*{message}"):
            load_run("old", overrides)
