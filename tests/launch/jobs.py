"""Small jobs for real ranks. The launcher never imports this module."""

import json
import os
import signal
import subprocess
import time
import weakref

import psutil
import torch

from hyperlaunch.errors import InputError
from hyperlaunch.launch.ranks.supervisor import Stopped


def _note(job, name, value):
    file = job.folder / name
    file.with_suffix(".new").write_text(json.dumps(value))
    file.with_suffix(".new").replace(file)


def _work_slowly(seconds):
    """In each of the ways that count as work: in a child, in files, and in Python."""
    subprocess.run(["timeout", str(seconds), "sha256sum", "/dev/zero"])
    end = time.monotonic() + seconds
    with open(os.devnull, "wb", buffering=0) as file:
        while time.monotonic() < end:
            file.write(bytes(2**16))
            time.sleep(0.05)
    _compute(round(seconds / 0.1))


def _compute(num_tenths):
    """Each tenth of a second has a stack of its own. A loop may be seen at the same line every time."""
    end = time.monotonic() + 0.1
    while time.monotonic() < end:
        pass
    if num_tenths > 1:
        _compute(num_tenths - 1)


def faults(job, world, supervisor):
    """Each round meets the next fault of $FAULTS, on the last rank."""
    script = os.environ["FAULTS"].split()
    fault = script[min(int(os.environ["TORCHELASTIC_RESTART_COUNT"]), len(script) - 1)]
    print(f"rank {world.rank} meets {fault}")
    supervisor.beat()
    world.gather(None)
    if world.rank == world.size - 1:
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "raise":
            raise ValueError("the [red]first[/red] cause")
        elif fault == "refuse":
            raise InputError("data.path is wrong. Mend it.")
        elif fault == "hang":
            time.sleep(600)
        elif fault == "freeze":
            with supervisor.busy("compiling"):
                os.kill(os.getpid(), signal.SIGSTOP)
        elif fault == "slow":
            with supervisor.busy("compiling"):
                _work_slowly(1.5 * job.recipe.launch.timeout_s)
        elif fault == "stall":
            with supervisor.busy("saving"):
                while True:  # as one that polls for a lock does
                    time.sleep(0.05)
        elif fault == "spin":
            with supervisor.busy("running the first step"):
                while True:  # as a launch does behind a full queue
                    pass
        elif fault == "exhaust":
            torch.empty(2**60, dtype=torch.uint8)
    world.gather(None)
    if supervisor.console:
        print("finished", file=supervisor.console)
    if fault == "slow":  # Freeing the world takes long too, as that of process groups can.
        weakref.finalize(world, time.sleep, 2 * job.recipe.launch.timeout_s)


def count(job, world, supervisor):
    """Counts until the file `enough` appears. A stop saves the count, and a new round goes on from there."""
    folder = job.folder
    child = subprocess.Popen(["sleep", "600"])
    family = [psutil.Process(), psutil.Process().parent()]
    listening = [c.laddr.ip for p in family for c in p.net_connections("tcp") if c.status == "LISTEN"]
    step = first = json.loads((folder / "saved").read_text()) if (folder / "saved").exists() else 0
    while True:
        step += 1
        supervisor.beat()
        views = world.gather([supervisor.stop_signal or 0, (folder / "enough").exists()])
        stop, enough = map(max, zip(*views, strict=True))
        if step == first + 1:
            facts = {"size": world.size, "first": first, "pids": [os.getpid(), child.pid]}
            facts |= {"threads": torch.get_num_threads(), "listening": listening, "hash": hash("a")}
            facts |= {"local_rank": world.local_rank, "family": [os.getppid(), os.getsid(0)]}
            facts = world.gather(facts)
            if world.rank == 0:
                _note(job, "counting", facts)
        if stop or enough:
            with supervisor.busy("saving"):
                time.sleep(float(os.environ.get("SAVE_S", 0)))
                if world.rank == 0:
                    _note(job, "saved", step)
                world.gather(None)
            if stop:
                raise Stopped(stop)
            return
        time.sleep(0.05)
