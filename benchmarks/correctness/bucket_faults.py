"""Kill the ranks, launchers and S3 server of a run on two nodes, and resume it from empty disks each time.

    python -m benchmarks bucket_faults [--kills 30] [--seed 0] [OVERRIDES]

Each node has a TMPDIR and a cache of its own, which are removed after every kill. moto keeps the objects, and
the server that is killed is a process in front of it, so requests are cut off half way. Launchers and ranks
are forked from a process that has imported torch. The exit status is 1 unless the run ends with the losses of
an undisturbed one on a disk, bit for bit and each step once, and no checkpoint was damaged, or lost after it
had been reported as saved.
"""

import argparse
import glob
import json
import os
import random
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path

import numpy as np

from tests.bucket_server import Bucket
from tests.forking import forked_processes
from tests.launch.kills import DEFAULTS, MOMENTS
from tests.launch.launchers import ROOT, Launcher, eventually, free_port, losses

VICTIMS = ("rank", "launcher", "server")
TWO_NODES = ("launch.nnodes=2", "launch.nproc_per_node=1", "launch.max_restarts=0", "launch.timeout_s=30")


class Server:
    def __init__(self, bucket):
        self.port, self._target = free_port(), bucket.port
        self.start()

    def start(self):
        command = [sys.executable, "-m", "benchmarks.harness.relay", str(self.port), str(self._target)]
        self._process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE)
        self._process.stdout.readline()

    def kill(self):
        with self._process:
            self._process.kill()


class Nodes(ExitStack):
    """Two launchers, each with a disk that begins empty and goes with it."""

    def __init__(self, overrides, environment):
        super().__init__()
        self.enter_context(redirect_stdout(None))  # A launcher prints all its output when it is left.
        endpoint = f"launch.rdzv_endpoint=127.0.0.1:{free_port()}"
        command = [sys.executable, "-m", "hyperlaunch", *DEFAULTS, *TWO_NODES, endpoint, *overrides]
        self.disks = [
            self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)) for _ in "ab"
        ]
        self.launchers = [
            self.enter_context(Launcher(command, TMPDIR=disk, HYPERLAUNCH_CACHE=disk, **environment))
            for disk in self.disks
        ]

    @property
    def output(self):
        return "".join(launcher.output for launcher in self.launchers)

    def last(self, pattern):
        return max(map(int, re.findall(pattern, self.output)), default=0)

    def num_steps(self):
        return len(re.findall(r"^step \d+/", self.output, re.MULTILINE))

    def logs(self):
        files = (file for disk in self.disks for file in glob.glob(f"{disk}/hyperlaunch-logs-*/rank*.log"))
        return "".join(Path(file).read_text() for file in files)

    def ranks(self):
        return [int(pid) for pid in re.findall(r"--- rank \d+, process (\d+)", self.logs())]

    def until(self, condition):
        deadline = time.monotonic() + 180
        while not condition():
            if any(x.process.poll() is not None for x in self.launchers) or time.monotonic() > deadline:
                raise SystemExit(f"The run has ended or hangs:\n{self.output}")
            time.sleep(0.02)

    def finish(self):
        if [launcher.wait() for launcher in self.launchers] != [0, 0]:
            raise SystemExit(f"The run has failed:\n{self.output}")


def strike(nodes, bucket, server, victim, rng):
    """Returns when it was."""

    def is_saving():
        return bool(bucket.keys("run/checkpoints/.step-"))

    moment, num_steps = rng.choices(list(MOMENTS), list(MOMENTS.values()))[0], rng.randint(5, 20)
    nodes.until(lambda: len(nodes.ranks()) == 2)
    if moment != "start-up":
        nodes.until(lambda: nodes.num_steps() >= num_steps)
        nodes.until(lambda: is_saving() == (moment == "saving"))
    time.sleep(rng.random() * {"start-up": 1.5, "training": 0.0, "saving": 0.3}[moment])
    moment = "start-up" if not nodes.num_steps() else "saving" if is_saving() else "training"

    if victim == "server":
        server.kill()
        nodes.until(lambda: "Cannot reach" in nodes.output + nodes.logs())
        if rng.random() < 0.5:  # The nodes are lost during the outage.
            for launcher in nodes.launchers:
                launcher.process.kill()
            server.start()
        else:
            server.start()
            saved = nodes.last(r"Saved checkpoints/step-(\d+)")
            nodes.until(lambda: nodes.last(r"Saved checkpoints/step-(\d+)") > saved)
        return moment
    with suppress(ProcessLookupError):
        pids = nodes.ranks() if victim == "rank" else [launcher.process.pid for launcher in nodes.launchers]
        os.kill(rng.choice(pids), signal.SIGKILL)
    if moment != "start-up":  # Before that, the other node would wait for this one to come back.
        eventually(lambda: all(launcher.process.poll() is not None for launcher in nodes.launchers))
    return moment


def newest_checkpoint(bucket):
    found = (re.fullmatch(r"run/checkpoints/step-(\d+)/manifest.json", key) for key in bucket.keys("run/"))
    return max((int(match[1]) for match in found if match), default=0)


def run(folder, bucket, server, given):
    np.save(folder / "tokens.npy", np.random.RandomState(0).randint(0, 256, 50_000).astype(np.uint8))
    own = [f"data.path={folder / 'tokens.npy'}", "log.every=1", "launch.device=cpu", *given.overrides]
    in_bucket = [*own, f"run.dir={bucket.url}/run"]
    environment = bucket.environment(server.port) | {"HYPERLAUNCH_SECRET": secrets.token_hex(16)}
    environment["OMP_NUM_THREADS"] = "1"
    rng, kills, failures = random.Random(given.seed), Counter(), []
    for number in range(given.kills):
        victim = VICTIMS[number % len(VICTIMS)]
        with Nodes([*in_bucket, "train.steps=1000000"], environment) as nodes:
            moment = strike(nodes, bucket, server, victim, rng)
            saved, output = nodes.last(r"Saved checkpoints/step-(\d+)"), nodes.output
        kills[victim, moment] += 1
        print(
            f"kill {number + 1}: {victim}, {moment}; newest checkpoint {newest_checkpoint(bucket)}",
            flush=True,
        )
        if newest_checkpoint(bucket) < saved or "is damaged" in output:
            failures.append(f"Kill {number + 1} has met a lost or damaged checkpoint:\n{output}")

    steps = f"train.steps={newest_checkpoint(bucket) + 12}"
    for overrides in (in_bucket, [*own, f"run.dir={folder / 'undisturbed'}"]):
        with Nodes([*overrides, steps], environment) as nodes:
            nodes.finish()
    rows = map(json.loads, bucket.get("run/metrics.jsonl").splitlines())
    found = [(row["step"], row["loss"]) for row in rows]
    is_same = found == losses(folder / "undisturbed")
    print(f"{len(found)} steps; the losses of the undisturbed run, each step once: {is_same}")
    if left := [key for key in bucket.keys("run/") if re.search(r"\.partial|\.lease|damaged", key)]:
        failures.append(f"The bucket still holds {left}.")
    return kills, failures + ([] if is_same else ["The losses differ."])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Bucket() as bucket, forked_processes():
        server = Server(bucket)
        try:
            kills, failures = run(Path(folder), bucket, server, given)
        finally:
            server.kill()
    print(f"\n{'killed':10}" + "".join(f"{moment:>10}" for moment in MOMENTS))
    for victim in VICTIMS:
        print(f"{victim:10}" + "".join(f"{kills[victim, moment]:10}" for moment in MOMENTS))
    print(*failures, f"{kills.total()} kills, {len(failures)} failures.", sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
