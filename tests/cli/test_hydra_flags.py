from pathlib import Path

import pytest
import yaml


@pytest.fixture(autouse=True)
def config_folder(working_folder):
    """Its name and that of its primary config are commands too."""
    Path("recipes/model").mkdir(parents=True)
    Path("recipes/model/mine.yaml").write_text("dim: 64")
    Path("recipes/train.yaml").write_text(
        "defaults:\n- model: mine\n- _self_\nvars: {steps: 7}\ntrain:\n  steps: ${vars.steps}\n"
    )


@pytest.mark.parametrize(
    "line",
    [
        "--config-dir recipes --config-name train --cfg job",
        "--cfg=job --resolve --config-name=train.yaml --config-dir=recipes",
        "plan -cd recipes -cn train -c job",
        "data show --cfg +recipe=train hydra.searchpath=[file://recipes]",
    ],
)
def test_a_config_folder_and_a_name(line, call):
    config = yaml.safe_load(call(*line.split(), "run.seed=3"))
    assert (config["model"]["dim"], config["train"]["steps"], config["run"]["seed"]) == (64, 7, 3)


def test_a_name_is_found_in_the_working_folders_configs(call):
    Path("recipes").rename("configs")
    assert yaml.safe_load(call("--config-name", "train", "--cfg"))["model"]["dim"] == 64


def test_the_flags_reach_the_command_that_other_nodes_run(call):
    flags = ["--config-dir", "recipes", "--config-name", "train", "~run.seed", "hydra.run.dir=out"]
    service = yaml.safe_load(call("compose", *flags, "launch.device=cpu"))["services"]["node0"]
    assert call(*service["command"][1:], "--cfg") == call(*flags, "launch.device=cpu", "--cfg")
    script = call("slurm", *flags)
    assert all(word in script for word in ("hydra.searchpath=recipes", "+recipe=train", "~run.seed"))


def test_a_sweep_over_a_config_folder(call, monkeypatch, tmp_path):
    runs = []
    monkeypatch.setattr("hyperlaunch.launch.start.launch", lambda job, *_, **__: runs.append(job.recipe) or 0)
    sweeps = ["model=glob(mi*)", "vars.steps=range(1,3)", "optimizer=choice(sgd,adamw)"]
    call("-m", "-cd", "recipes", "-cn", "train", *sweeps, "hydra.sweep.dir=out")
    assert [(run.model.dim, run.train.steps, run.optimizer.kind) for run in runs] == [
        (64, steps, kind) for steps in (1, 2) for kind in ("sgd", "adamw")
    ]
    assert runs[0].run.dir == f"{tmp_path}/out/model=mine,vars.steps=1,optimizer=sgd"
