"""The batch script, under shellcheck and under bash with stand-ins for srun and scontrol."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hyperlaunch.cli import cluster
from hyperlaunch.config.compose import compose
from hyperlaunch.errors import InputError
from hyperlaunch.launch.cluster.restart_command import train_arguments
from hyperlaunch.launch.cluster.slurm import slurm_script
from hyperlaunch.run_folder.checkpoint.manifest import MANIFEST
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from tests.launch.launchers import eventually

ODD = "a b=c,[é] 'q' \"d\" $HOME $(touch x) `y` \\ {z}\n#SBATCH --mem=1"
SRUN = """
import json, os, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
with open("srun.new", "w") as file:
    json.dump(sys.argv[1:], file)
os.rename("srun.new", "srun.json")
if os.environ["STATUS"] == "138":
    signal.sigwait([signal.SIGUSR1])
    time.sleep(0.1)
open("saved", "w")
if checkpoint := os.environ.get("CHECKPOINT"):
    os.makedirs(checkpoint)
    open(f"{checkpoint}/manifest.json", "w")
sys.exit(int(os.environ["STATUS"]))
"""
SCONTROL = """#!/bin/sh
case "$1 $2" in
    "show hostnames") printf 'gpu-1\\ngpu-2\\n' ;;
    "show node") test "$3" = gpu-1 && echo "NodeName=gpu-1 ${ADDRESS:+NodeAddr=$ADDRESS} Port=6818" ;;
    "show job") echo "JobId=7 PreemptEligibleTime=2026-01-01T00:00:00 PreemptTime=$PREEMPTED" ;;
    "requeue 7") test -e saved && touch requeued ;;
esac
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    (tmp_path / ODD).mkdir()
    monkeypatch.chdir(tmp_path / ODD)
    overrides = ["+recipe=llama8b", "launch.nnodes=2", "train.global_batch_size=16", f"data.path=./{ODD}"]
    overrides.append("run.dir=my run [1]")
    (tmp_path / "job.sh").write_text(slurm_script(compose(overrides), overrides))
    return tmp_path / "job.sh"


def run_script(script, sent=None, preempted="None", status=0, **variables):
    for name, text in (("srun", f"#!{sys.executable}{SRUN}"), ("scontrol", SCONTROL)):
        script.with_name(name).write_text(text)
        script.with_name(name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "gpu-[1-2]", "PREEMPTED": preempted}
    environment = (
        os.environ | slurm | {"STATUS": str(status), "PATH": f"{script.parent}:{os.environ['PATH']}"}
    )
    job = subprocess.Popen(["bash", script], cwd="/", env=environment | variables)
    eventually(Path("srun.json").exists)
    if sent:
        job.send_signal(sent)
    assert job.wait(60) == status


def started_run():
    words = json.loads(Path("srun.json").read_text())
    return compose(words[words.index("train") + 1 :])


def test_shellcheck_has_no_remark(script):
    if not shutil.which("shellcheck"):
        pytest.skip("shellcheck is not installed")
    script.with_name("one.sh").write_text(slurm_script(compose([]), []))
    checked = subprocess.run(
        ["shellcheck", script, script.with_name("one.sh")], capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize(
    ("sent", "preempted", "status", "requeued"),
    [
        (None, "None", 0, False),
        (None, "None", 1, False),
        (signal.SIGUSR1, "None", 138, True),
        (signal.SIGTERM, "2026-01-01T00:00:00", 138, True),
        (signal.SIGTERM, "None", 138, False),  # scancel
    ],
)
def test_it_requeues_after_the_save_and_only_when_interrupted(script, sent, preempted, status, requeued):
    run_script(script, sent, preempted, status)
    assert Path("requeued").exists() == requeued and not Path("x").exists()
    run = started_run()
    assert run.data.path == (str(Path.cwd() / ODD),)
    assert run.launch.endpoint == ("gpu-1", 29400) and not run.dir_is_generated


@pytest.mark.parametrize("address", ["10.0.0.7", "gpu-1-ib.cluster", "fd00::7"])
def test_the_nodes_meet_at_the_address_that_slurm_has_for_the_first(script, address):
    run_script(script, ADDRESS=address)
    assert started_run().launch.endpoint == (address, 29400)


@pytest.mark.parametrize(
    ("saves", "preempted", "requeued"),
    [(True, "None", True), (False, "None", False), (False, "2026-01-01T00:00:00", True)],
)
def test_a_requeued_job_that_runs_out_of_time_must_have_saved(script, capfd, saves, preempted, requeued):
    earlier = CheckpointStore(Path("my run [1]")).final(1)
    earlier.mkdir(parents=True)
    (earlier / MANIFEST).touch()
    checkpoint = str(CheckpointStore(Path("my run [1]")).final(2)) if saves else ""
    run_script(script, signal.SIGUSR1, preempted, 138, SLURM_RESTART_COUNT="1", CHECKPOINT=checkpoint)
    assert Path("requeued").exists() == requeued
    assert ("Submit with a longer --time" in capfd.readouterr().err) != requeued


@pytest.mark.parametrize("command", [cluster.slurm, cluster.compose_file])
@pytest.mark.parametrize("key", ["data.path", "data.eval_path", "data.chat_template", "model.pretrained"])
def test_a_missing_file_is_refused_before_the_job_waits_in_a_queue(command, key, tmp_path, capsys):
    with pytest.raises(InputError, match=key):
        command(["+recipe=tiny", f"{key}={tmp_path}/absent.txt"])
    assert not capsys.readouterr().out


@pytest.mark.parametrize("folder", ["null", "runs/${now:%f}", "a \\${b}"])
def test_every_start_of_the_command_finds_the_same_run_folder(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my.yaml").write_text(f"run.dir: {folder}")
    run = compose(["+recipe=my.yaml"])
    assert compose(train_arguments(run.run.dir, ["+recipe=my.yaml"], {})[1:]).run.dir == run.run.dir


def test_it_asks_for_what_the_run_needs():
    def options(*overrides):
        lines = slurm_script(compose(overrides), overrides).splitlines()
        return {line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")}

    assert {"nodes=8", "gpus-per-node=8", "requeue"} <= options("+recipe=llama70b")
    assert {"nodes=1-4", "gpus-per-node=2"} <= options(
        "+recipe=tiny", "launch.nnodes=1:4", "train.micro_batch_size=1"
    )
    assert not any("gpus" in option for option in options("+recipe=tiny", "launch.device=cpu"))
    with pytest.raises(InputError, match="global_batch_size"):
        options("+recipe=llama8b", "launch.nnodes=3")
