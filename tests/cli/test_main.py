import io
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from hyperlaunch import __version__
from hyperlaunch.cli.commands import COMMANDS
from hyperlaunch.cli.main import main
from hyperlaunch.config.compose import compose
from hyperlaunch.config.places import recipe_files
from hyperlaunch.config.schema.table import KEYS
from hyperlaunch.config.stored import from_plain, save_run
from hyperlaunch.errors import HyperlaunchError

REFUSALS = {
    "train.stpes=1": "unknown key train.stpes. Did you mean train.steps?",
    "+train.stpes=1": "unknown key train.stpes. Did you mean train.steps?",
    "train.steps=many": "Use a whole number",
    "+recipe=tiny pp.stages=3": "needs a multiple of 3 ranks, and there are 2",
    "pp.stages=9": "needs 9 layers",
    "tp.size=3": "does not divide by tp.size=3",
    "launch.device=cpu train.micro_batch_size=3": "does not divide by 3",
    "+recipe=nothing": "there is no recipe nothing",
    "+recipe=broken.yaml": "broken.yaml:2: broken YAML",
    "data.path=missing.txt": "missing.txt",
    "-m data.path=missing.txt,other.txt": "With data.path=missing.txt: ",
    "trian": "trian is not a command. Did you mean train?",
    "+recipe=tiny plan": "the command comes first",
    "keys nosuchword": "No key has nosuchword",
    "--fast": "unrecognized arguments: --fast",
    "eval": "RUN_DIR",
    "eval --cfg": "RUN_DIR",
    "eval nowhere": "nowhere is not a run folder",
    "export nowhere out": "nowhere is not a run folder",
    "export nowhere out --dtype int4": "invalid choice",
    "compare nowhere": "nowhere is not a run folder",
    "chat nowhere": "nowhere is not a run folder",
    "chat nowhere --temperature -1": "--temperature needs a number from 0",
    "init --from broken.yaml": "broken.yaml:2: broken YAML",
    "--learning_rate 1e-4": "Did you mean optimizer.lr?",
    "data list": "invalid choice",
    "data show --count 0": "too small",
    "doctor --measure box.txt": "name a .yaml file",
    "doctor --measure broken.yaml": "the file exists",
    "--resolve": "--resolve goes with --cfg",
    "--cfg hydra": "Use --cfg job",
    "--config-dir nowhere": "the config folder nowhere does not exist",
    "--config-name nothing": "there is no recipe nothing",
    "slurm -m": "unrecognized arguments: -m",
}
ANSWERS = ["--help", "--version", "+recipe=llama8b --cfg", "keys", "recipes", "schema", "init"]
CALL_EACH = """
import contextlib, io, json, sys
from hyperlaunch.cli.main import main
results = {}
for line in sys.argv[1:]:
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        results[line] = main(line.split()), out.getvalue(), err.getvalue(), "torch" in sys.modules
print(json.dumps(results))
"""


def test_answers_and_refusals_need_no_torch_and_leave_no_run(tmp_path):
    (tmp_path / "broken.yaml").write_text("train:\n  steps: 1: 2\n")
    command = [sys.executable, "-c", CALL_EACH, *REFUSALS, *ANSWERS]
    results = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    for line, message in REFUSALS.items():
        status, out, err, imported_torch = results[line]
        assert (status, out, err.count("\n"), imported_torch) == (2, "", 1, False), (line, err)
        assert message in err
    for line in ANSWERS:
        status, out, err, imported_torch = results[line]
        assert (status, bool(out), err, imported_torch) == (0, True, "", False), line
    assert not (tmp_path / "runs").exists()


def test_help_lists_every_command_on_one_screen(call):
    text = call("--help")
    assert all(f"\n  {name} " in text for name in COMMANDS)
    assert len(text.splitlines()) <= 30 and max(map(len, text.splitlines())) <= 110
    assert "+recipe=tiny" in call() and "train.steps" not in call()
    assert call("--version") == f"hyperlaunch {__version__}\n"


def test_keys_lists_every_key_or_those_with_a_word(call):
    text = call("keys")
    assert all(f"\n  {name}=" in text for name in KEYS) and "+recipe=" in text
    found = call("keys", "WandB")
    assert "log.wandb_project=" in found and "train.steps=" not in found
    assert "Did you mean train.steps?" in call("keys", "train.stpes", status=2)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_explains_itself(name, call):
    assert call(name, "--help").startswith("usage: hyperlaunch")


@pytest.mark.parametrize("name", recipe_files())
@pytest.mark.long
def test_cfg_prints_a_recipe_that_means_the_same(name, call):
    text = call(f"+recipe={name}", "--cfg")
    assert yaml.safe_load(text)["run"]["dir"] is None
    Path("copy.yaml").write_text(text)
    assert call("plan", "--cfg", "job", "recipe=copy.yaml") == text


def test_cfg_of_a_sweep_and_of_a_run_folder(call, tmp_path):
    configs = yaml.safe_load_all(call("-m", "--cfg", "run.seed=1,2"))
    assert [config["run"]["seed"] for config in configs] == [1, 2]
    save_run(compose(["train.steps=3"]), "config.yaml")
    config = yaml.safe_load(call("eval", ".", "run.seed=5", "--cfg"))
    assert (config["train"]["steps"], config["run"]) == (3, {"dir": str(tmp_path), "seed": 5})


@pytest.mark.parametrize(
    ("trained", "typed", "expected"),
    [
        ({}, "", ("1", None, 2, 1)),
        ({"pp": {"stages": 4}}, "launch.nnodes=1", ("1", None, None, 1)),
        ({}, "launch.rdzv_endpoint=new", ("4", "new", 2, 2)),
        ({"launch": {"nproc_per_node": 2}}, "", ("1", None, 2, 2)),
    ],
)
def test_eval_runs_on_this_machine_unless_nodes_are_named(trained, typed, expected, call, monkeypatch):
    nodes = {"nnodes": 4, "rdzv_endpoint": "old", "nproc_per_node": 2}
    save_run(from_plain({"launch": nodes, "fsdp": {"replicas": 2}, **trained}), "config.yaml")
    runs = []
    monkeypatch.setattr("hyperlaunch.launch.start.launch", lambda job, *_, **__: runs.append(job.recipe) or 0)
    call("eval", ".", *typed.split())
    launch, fsdp = runs[0].launch, runs[0].pass_config.fsdp
    assert (launch.nnodes, launch.rdzv_endpoint, launch.nproc_per_node, fsdp.replicas) == expected


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [
        (HyperlaunchError("rank 1 [died]"), 1, "rank 1 [died]\n"),
        (PermissionError(13, "Permission denied", "/x"), 1, "/x: Permission denied.\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_failure_is_one_message_and_its_status(failure, status, message, call, monkeypatch):
    def launch(*args, **kwargs):
        raise failure

    monkeypatch.setattr("hyperlaunch.launch.start.launch", launch)
    assert call("train", status=status) == message


def test_a_closed_pipe_is_quiet():
    process = subprocess.Popen(
        [sys.executable, "-m", "hyperlaunch", "--help"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 141)
    process.stderr.close()


def test_a_name_that_is_not_utf8_is_printed_as_it_is(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "utf-8"))
    assert main(["slurm", "run.dir=caf\udce9"]) == 0
    assert b"caf\xe9'" in sys.stdout.buffer.getvalue()


def test_a_config_is_printed_as_utf8_in_an_ascii_locale(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", "surrogateescape"))
    assert main(["log.wandb_project=café", "--cfg"]) == 0
    assert "café".encode() in sys.stdout.buffer.getvalue()


def test_data_show(call):
    Path("a [1],é.txt").write_text("[bold]plain words[/bold] " * 20)
    assert "[bold]plain words" in call(
        "data", "show", "data.path=a [1],é.txt", "--count=1", "train.seq_len=64"
    )


def test_compose_and_slurm_print_their_files(call):
    overrides = ["+recipe=tiny", "launch.nnodes=2", "run.dir=a b=c,[é]"]
    assert len(yaml.safe_load(call("compose", *overrides))["services"]) == 2
    assert "--nodes=2" in call("slurm", *overrides)


def test_doctor_measures_into_a_file_that_hardware_takes(call, monkeypatch):
    measure = SimpleNamespace(measure_into=lambda file: file.write_text("memory_gib: 3\n"))
    monkeypatch.setitem(sys.modules, "hyperlaunch.plan.measure", measure)
    monkeypatch.setattr("hyperlaunch.launch.doctor.doctor", lambda console: 0)
    assert "hardware=box.yaml" in call("doctor", "--measure", "box.yaml")
    assert compose(["hardware=box.yaml"]).hardware.memory_gib == 3
