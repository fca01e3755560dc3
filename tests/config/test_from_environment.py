"""Text from the environment is stored and shown as its reference."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from torch import nn

from hyperlaunch.cli.main import main
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.stored import from_launcher, load_run, save_run, to_plain, to_ranks
from hyperlaunch.errors import InputError
from hyperlaunch.run_folder.changes import check_changes
from hyperlaunch.train.preflight import preflight, preflight_eval
from hyperlaunch.train.trainer import train
from tests.train.runs import SMALL, column, run_here, token_file

FIRST, SECOND = "/first+secret", "/second+secret"
OWN = "model._target_: my.Net\nrun.dir: run\n"
RECIPES = [
    "model.args.token: ${oc.env:TOKEN}",
    "model.args.token: Bearer ${oc.env:TOKEN,none} \\${kept} ${train.steps}",
    "model.args.auth: {user: me, keys: ['${oc.env:TOKEN}', 3]}",
    "vars: {name: TOKEN, key: '${oc.env:${vars.name}}', url: 'x/${.key}'}\nmodel.args.url: ${vars.url}",
    "vars.all: {a: '${oc.env:TOKEN}', b: 2}\nmodel.args: ${vars.all}",
    "log.wandb_project: ${oc.env:TOKEN}\nmodel.args.token: ${log.wandb_project}",
]


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("TOKEN", FIRST)


def stored(run):
    Path(run.run.dir).mkdir(exist_ok=True)
    save_run(run, f"{run.run.dir}/config.yaml")
    return Path(run.run.dir)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.long
def test_the_reference_is_stored_and_read_anew(recipe, write, monkeypatch):
    overrides = [write(OWN + recipe)]
    run = compose(overrides)
    folder = stored(run)
    assert FIRST in str(run.model.args) and FIRST not in (folder / "config.yaml").read_text()
    in_rank = from_launcher(json.loads(json.dumps(to_ranks(Job(run))))).recipe
    assert in_rank == run and to_plain(in_rank) == to_plain(run)

    monkeypatch.setenv("TOKEN", SECOND)
    rotated = compose(overrides)
    for again in (load_run(folder), load_run(folder, ["run.seed=0"]), compose(["+recipe=run/config.yaml"])):
        assert again == rotated and to_plain(again) == to_plain(run)
    assert check_changes(rotated, folder) == []

    monkeypatch.delenv("TOKEN")
    assert load_run(folder).train == run.train
    with pytest.raises(InputError, match=r"comes from the environment.* Set TOKEN"):
        compose(["+recipe=run/config.yaml"])


@pytest.mark.parametrize("command", ["train --cfg", "slurm", "compose", "compare run other --html page.html"])
def test_no_command_prints_the_value(command, write, capsys):
    recipe = write(OWN + RECIPES[3])
    stored(compose([recipe]))
    stored(compose(["run.dir=other"]))
    assert main([*command.split(), *[recipe] * ("compare" not in command)]) == 0
    assert "secret" not in capsys.readouterr().out + "".join(map(Path.read_text, Path().glob("*.html")))


def test_resolve_shows_the_value(write, capsys):
    assert main([write(OWN + RECIPES[0]), "--cfg", "--resolve"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["model"]["args"] == {"token": FIRST}


def test_a_change_is_refused_without_either_value(write, monkeypatch):
    folder = stored(compose([write(OWN + RECIPES[0])]))
    with pytest.raises(InputError, match=r"token was \$\{oc.env:TOKEN\} and is a\$\{oc.env:TOKEN\}\."):
        check_changes(compose([write(OWN + "model.args.token: a${oc.env:TOKEN}")]), folder)

    run = compose([write(OWN + RECIPES[0])])
    stored(replace(run, references=()))  # as release 0.2.0 did
    assert check_changes(run, folder) == []
    monkeypatch.setenv("TOKEN", SECOND)
    with pytest.raises(InputError, match=r"token was another value and is \$\{oc.env:TOKEN\}\."):
        check_changes(compose([write(OWN + RECIPES[0])]), folder)


def test_what_decides_the_model_is_still_compared_and_needs_no_variable(write, monkeypatch):
    overrides = [write(OWN + "run.seed: ${oc.env:N}\nmodel.args.width: ${oc.decode:${oc.env:N}}")]
    monkeypatch.setenv("N", "8")
    folder = stored(compose(overrides))
    monkeypatch.setenv("N", "9")
    with pytest.raises(InputError, match=r"run\.seed was 8 and is 9; model\.args\.width was 8 and is 9"):
        check_changes(compose(overrides), folder)
    monkeypatch.delenv("N")
    assert load_run(folder).model.args == {"width": 8}


def test_a_path_stays_relative_to_its_recipe(write, monkeypatch, tmp_path):
    monkeypatch.setenv("CORPUS", "texts")
    folder = stored(compose([write("data.eval_path: ${oc.env:CORPUS}/a.txt", "sub/my.yaml"), "run.dir=run"]))
    monkeypatch.setenv("CORPUS", "moved")
    assert load_run(folder).data.eval_path == (str(tmp_path / "sub/moved/a.txt"),)
    monkeypatch.delenv("CORPUS")
    with pytest.raises(InputError, match=r"data\.eval_path comes from .* Set CORPUS"):
        preflight_eval(Job(load_run(folder)), 1)


def guarded_samples(token):
    assert token in (FIRST, SECOND)
    rows = np.random.RandomState(0).randint(0, 33, (40, 9))
    return [{"tokens": row[:-1], "labels": row[1:]} for row in rows]


@pytest.mark.long
def test_a_run_goes_on_after_its_key_is_rotated(monkeypatch, tmp_path):
    data = [
        "data._target_=tests.config.test_from_environment.guarded_samples",
        "data.args.token=${oc.env:TOKEN}",
    ]

    def go(name, steps, **changes):
        run = replace(
            compose([*SMALL, *data, "engine=eager", f"run.dir={name}", f"train.steps={steps}"]), **changes
        )
        return run_here(train, preflight(Job(run), 1))

    said = go("whole", 3) + go("parts", 1)
    go("released", 1, references=())  # as release 0.2.0 did
    said += go("released", 2)
    monkeypatch.setenv("TOKEN", SECOND)
    said += go("parts", 3) + go("released", 3)
    assert column("parts") == column("released") == column("whole")
    assert "data.args" not in said and "secret" not in said
    files = [file for file in (tmp_path / "parts").rglob("*") if file.is_file() and file.suffix != ".py"]
    assert len(files) > 5 and not [file for file in files if b"+secret" in file.read_bytes()]


def guarded_model(token):
    assert token in (FIRST, SECOND)
    return nn.Sequential(nn.Embedding(256, 4), nn.Linear(4, 256))


@pytest.mark.long
def test_an_export_needs_the_variables_of_the_model_alone(monkeypatch, capsys):
    monkeypatch.setenv("CORPUS", str(token_file(Path("tokens.npy"), 20)))
    model = [
        "model._target_=tests.config.test_from_environment.guarded_model",
        "model.args.token=${oc.env:TOKEN}",
    ]
    keys = [key for key in SMALL if not key.startswith("model.")]
    run_here(train, compose([*keys, *model, "data.path=${oc.env:CORPUS}", "run.dir=run", "engine=eager"]))
    monkeypatch.delenv("CORPUS")
    monkeypatch.delenv("TOKEN")
    assert main(["export", "run", "out"]) == 2 and "Set TOKEN" in capsys.readouterr().err
    monkeypatch.setenv("TOKEN", SECOND)
    assert main(["export", "run", "out"]) == 0
    assert not [file for file in Path("out").iterdir() if b"+secret" in file.read_bytes()]
