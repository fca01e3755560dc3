"""What a rank does with its assignment, whether our launcher or torchrun has started it."""

import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from hyperlaunch.config.job import Job
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.ranks import out_of_memory
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.launch.torchrun.place import mark_as_rank

if TYPE_CHECKING:
    from torch.distributed import Store

    from hyperlaunch.distributed.world import World

# The launcher finds silent ranks, and names the cause. A collective's own limit is for when that fails too.
# It must outlast the first step, in which each stage of a pipeline waits while the ones before it tune
# kernels.
_LEAST_COLLECTIVE_TIMEOUT_S = 1800.0


class _Terminal(io.FileIO):
    """A closed terminal or pipe must not keep the run from saving."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data)
        return len(data)


def stop_on(supervisor: Supervisor, *numbers: int) -> None:
    def ask_to_stop(number: int, frame: FrameType | None) -> None:
        supervisor.stop_signal = supervisor.stop_signal or number

    for number in numbers:
        signal.signal(number, ask_to_stop)


def take_assignment(assignment: Mapping[str, Any]) -> None:
    """From here on, all that the rank prints goes to its log."""
    os.environ.update(assignment["environment"])
    mark_as_rank()
    with open(assignment["log"], "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def join_world(
    assignment: Mapping[str, Any], supervisor: Supervisor, console_fd: int, store: "Store | None" = None
) -> tuple[Job, "World"]:
    from hyperlaunch.config.stored import from_launcher
    from hyperlaunch.distributed.world import World

    if os.environ["RANK"] == "0":
        terminal = io.BufferedWriter(_Terminal(console_fd, "w"))
        supervisor.console = io.TextIOWrapper(terminal, sys.stdout.encoding, "replace", line_buffering=True)
    supervisor.log = Path(assignment["log"])
    job = from_launcher(assignment)
    timeout_s = max(_LEAST_COLLECTIVE_TIMEOUT_S, 3 * job.recipe.launch.timeout_s)
    return job, World.join(assignment["device"], timeout_s, store)


def run_entry(
    entry: Callable[[Job, "World", Supervisor], None], job: Job, world: "World", supervisor: Supervisor
) -> int:
    """The exit status of a job that is done or stopped. Any other end is raised."""
    status = 0
    try:
        entry(job, world, supervisor)
    except Stopped as stopped:
        status = 128 + stopped.signal
    except Exception as error:
        if not out_of_memory.is_out_of_memory(error):
            raise
        traceback.print_exc()
        advice = out_of_memory.advice(error, job.recipe.pass_config, job.recipe.train.micro_batch_size)
        raise HyperlaunchError(advice) from None
    finally:
        if supervisor.console:
            supervisor.console.flush()
    world.close()
    return status
