"""The batch script, under shellcheck and under bash with stand-ins for srun and scontrol."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.errors import InputError
from hyperlaunch.launch.portable import train_arguments
from hyperlaunch.launch.slurm import slurm_script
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
sys.exit(int(os.environ["STATUS"]))
"""
SCONTROL = """#!/bin/sh
case "$1 $2" in
    "show hostnames") printf 'gpu-1\\ngpu-2\\n' ;;
    "show job") echo "JobId=7 PreemptEligibleTime=2026-01-01T00:00:00 PreemptTime=$PREEMPTED" ;;
    "requeue 7") test -e saved && touch requeued ;;
esac
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    (tmp_path / ODD).mkdir()
    monkeypatch.chdir(tmp_path / ODD)
    overrides = ["+recipe=llama8b", "launch.nnodes=2", "train.global_batch_size=16", f"data.path=./{ODD}"]
    (tmp_path / "job.sh").write_text(slurm_script(compose(overrides), overrides))
    return tmp_path / "job.sh"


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
    for name, text in (("srun", f"#!{sys.executable}{SRUN}"), ("scontrol", SCONTROL)):
        script.with_name(name).write_text(text)
        script.with_name(name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "gpu-[1-2]", "PREEMPTED": preempted}
    environment = (
        os.environ | slurm | {"STATUS": str(status), "PATH": f"{script.parent}:{os.environ['PATH']}"}
    )
    job = subprocess.Popen(["bash", script], cwd="/", env=environment)
    eventually(Path("srun.json").exists)
    if sent:
        job.send_signal(sent)
    assert job.wait(60) == status
    assert Path("requeued").exists() == requeued and not Path("x").exists()

    words = json.loads(Path("srun.json").read_text())
    run = compose(words[words.index("train") + 1 :])
    assert run.data.path == (str(Path.cwd() / ODD),)
    assert run.launch.endpoint == ("gpu-1", 29400) and not run.dir_is_generated


@pytest.mark.parametrize("folder", ["null", "runs/${now:%f}", "a \\${b}"])
def test_every_start_of_the_command_finds_the_same_run_folder(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my.yaml").write_text(f"run.dir: {folder}")
    run = compose(["+recipe=my.yaml"])
    assert compose(train_arguments(run, ["+recipe=my.yaml"], {})[1:]).run.dir == run.run.dir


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
