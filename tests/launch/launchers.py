"""Launchers as real processes, and what a test asks about them."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PATIENCE_S = 180
SMALL_TRAINING = [
    *("+recipe=tiny", "model.num_layers=1", "inductor.mode=none", "launch.device=cpu"),
    *("train.seq_len=16", "train.global_batch_size=4", "train.micro_batch_size=2"),
]


def job_command(job, *overrides):
    program = [sys.executable, "-m", "tests.launch.job_launcher", f"tests.launch.jobs:{job}"]
    return [*program, "launch.device=cpu", *map(str, overrides)]


def train_command(*overrides):
    return [sys.executable, "-m", "hyperlaunch", *SMALL_TRAINING, *map(str, overrides)]


class Launcher:
    """Use it in a `with`, which kills what is left."""

    def __init__(self, command, cwd=ROOT, **environment):
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        self.process = subprocess.Popen(
            command,
            cwd=cwd,
            env=inherited | environment,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        print(self.output)
        self._output.close()

    @property
    def output(self):
        return os.pread(self._output.fileno(), 1 << 20, 0).decode()

    def wait(self):
        return self.process.wait(PATIENCE_S)

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def until(self, condition):
        def met():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, f"the launcher ended with {self.process.returncode}"
            return value

        return eventually(met)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def take_note(folder):
    """What the ranks of `jobs.count` say once they run, or None."""
    with suppress(FileNotFoundError):
        facts = json.loads((folder / "counting").read_text())
        (folder / "counting").unlink()
        return facts
    return None


def all_gone(facts):
    for pid in (pid for rank in facts for pid in rank["pids"]):
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def losses(folder):
    file = folder / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [(row["step"], row["loss"]) for row in map(json.loads, lines)]
