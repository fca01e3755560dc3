"""Runs whose ranks and launchers get SIGKILL at random moments, beside an undisturbed one."""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil

from hyperlaunch.run_folder.checkpoint.store import CheckpointStore

DEFAULTS = (
    *("+recipe=tiny", "model.num_layers=2", "inductor.mode=none", "launch.max_restarts=1000"),
    *("train.seq_len=32", "train.global_batch_size=4", "train.micro_batch_size=2", "checkpoint.every=5"),
)
MOMENTS = {"start-up": 1, "training": 2, "saving": 3}
STEPS_PER_KILL = 20
PATIENCE_S = 600
MARK = "HYPERLAUNCH_FAULTS_RUN"


class Trial:
    """One run folder, and the launcher that works on it at present."""

    def __init__(self, folder, overrides):
        self.folder = folder
        self.command = [sys.executable, "-m", "hyperlaunch", *DEFAULTS, *overrides, f"run.dir={folder}"]
        self.output = folder.with_suffix(".txt")
        self.start()

    def start(self):
        with self.output.open("ab") as output:
            environment = {**os.environ, MARK: str(self.folder)}
            self.launcher = subprocess.Popen(self.command, env=environment, stdout=output, stderr=output)

    def wait_for(self, condition):
        """False if the launcher ends first."""
        deadline = time.monotonic() + PATIENCE_S
        while self.launcher.poll() is None:
            if condition():
                return True
            if time.monotonic() > deadline:
                raise TimeoutError(f"The run hangs:\n{self.output.read_text()}")
            time.sleep(0.002)
        return False

    def losses(self):
        with suppress(FileNotFoundError):
            lines = (self.folder / "metrics.jsonl").read_text().split("\n")[:-1]
            return [(row["step"], row["loss"]) for row in map(json.loads, lines)]
        return []

    def unfinished_checkpoints(self):
        return set(CheckpointStore(self.folder).folder.glob(".step-*.partial"))

    def processes(self):
        """Whatever descends from this run's launchers, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARK) == str(self.folder):
                    found.append(process)
        return found

    def ranks(self):
        found = []
        for process in psutil.Process(self.launcher.pid).children():
            with suppress(psutil.Error):
                if "hyperlaunch.launch.rank" in process.cmdline():
                    found.append(process)
        return found

    def kill(self, rng, start_up_s):
        """Returns what was hit and when, or None if the run ended first."""
        moment = rng.choices(list(MOMENTS), list(MOMENTS.values()))[0]
        victim, share, num_steps = rng.choice(["rank", "rank", "launcher"]), rng.random(), rng.randint(1, 5)
        pick, before = rng.random(), len(self.losses())
        if moment == "start-up":
            time.sleep(share * start_up_s)
        # After a restart metrics.jsonl first shrinks to the checkpoint, and then grows past its old end.
        elif not self.wait_for(lambda: len(self.losses()) >= before + num_steps):
            return None
        if not self.wait_for(self.ranks):
            return None
        ranks = self.ranks()
        if moment == "saving" and not self.wait_for(self.unfinished_checkpoints):
            return None
        if moment == "training" and not self.wait_for(lambda: not self.unfinished_checkpoints()):
            return None
        if moment != "start-up":
            time.sleep(share * 0.01)
            moment = "saving" if self.unfinished_checkpoints() else "training"
        if self.launcher.poll() is not None:
            return None
        if victim == "launcher" or not ranks:
            self.launcher.kill()
            self.launcher.wait()
            self.start()
            return "launcher", moment
        with suppress(psutil.NoSuchProcess):
            ranks[int(pick * len(ranks))].kill()
        self.wait_for(lambda: not any(rank.is_running() for rank in ranks))
        return "rank", moment

    def abandon(self):
        self.launcher.kill()

    def finish(self):
        """Wait for the end. Returns the exit status and the number of processes left."""
        try:
            self.wait_for(lambda: time.sleep(0.05))
        finally:
            left = self.processes()
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
        return self.launcher.wait(), len(left)


def run_trials(folder, num_kills, kills_per_run, seed, overrides=(), kind=Trial):
    """Returns the kills by victim and moment, and a description of each run that went wrong."""
    overrides = [f"train.steps={STEPS_PER_KILL * (kills_per_run + 1)}", *overrides]
    started = time.monotonic()
    calm = kind(folder / "undisturbed", overrides)
    calm.wait_for(calm.losses)
    start_up_s = time.monotonic() - started
    if calm.finish() != (0, 0):
        raise SystemExit(f"The undisturbed run failed:\n{calm.output.read_text()}")
    rng, kills, failures = random.Random(seed), Counter(), []
    for number in range(1, num_kills + 1):
        trial, hits = kind(folder / f"run{number}", overrides), []
        try:
            while len(hits) < min(kills_per_run, num_kills - kills.total()):
                if not (hit := trial.kill(rng, start_up_s)):
                    break
                hits.append(hit)
        except BaseException:
            trial.abandon()
            raise
        status, num_left = trial.finish()
        same = trial.losses() == calm.losses()
        kills.update(hits)
        line = f"run {number}: {len(hits)} kills, exit {status}, {num_left} left, same losses: {same}"
        print(line, flush=True)
        if status or num_left or not same:
            failures.append(f"{line}\nkills: {hits}\n{trial.output.read_text()}")
        if kills.total() == num_kills:
            break
    return kills, failures
