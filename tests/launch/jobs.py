"""Small jobs for real ranks. The launcher never imports this module."""

import ast
import inspect
import json
import os
import signal
import subprocess
import time
import weakref
from pathlib import Path

import psutil
import torch

from hyperlaunch.errors import InputError
from hyperlaunch.launch.ranks.supervisor import Stopped


def _note(run, name, value):
    file = Path(run.run.dir) / name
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
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        ast.dump(ast.parse(inspect.getsource(json.decoder)))


def faults(run, world, supervisor):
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
                _work_slowly(1.5 * run.launch.timeout_s)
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
        weakref.finalize(world, time.sleep, 2 * run.launch.timeout_s)


def count(run, world, supervisor):
    """Counts until the file `enough` appears. A stop saves the count, and a new round goes on from there."""
    folder = Path(run.run.dir)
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
            facts |= {"threads": torch.get_num_threads(), "listening": listening}
            facts = world.gather(facts)
            if world.rank == 0:
                _note(run, "counting", facts)
        if stop or enough:
            with supervisor.busy("saving"):
                time.sleep(float(os.environ.get("SAVE_S", 0)))
                if world.rank == 0:
                    _note(run, "saved", step)
                world.gather(None)
            if stop:
                raise Stopped(stop)
            return
        time.sleep(0.05)
