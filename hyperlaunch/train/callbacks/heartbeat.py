"""Show the launcher that the run is alive, and stop it when asked."""

from contextlib import ExitStack

from hyperlaunch.engine.engine import StepResult
from hyperlaunch.graph.ir.garbage_collection import freeze_survivors
from hyperlaunch.launch.ranks.stop_poll import StopPoll
from hyperlaunch.launch.ranks.supervisor import Stopped
from hyperlaunch.train.loop import Callback


class Heartbeat(Callback):
    """Reports progress, and ends the loop at a boundary that all ranks agree on."""

    def __init__(self, stop_poll: StopPoll, first: int) -> None:
        self.stop_poll, self.first = stop_poll, first
        self.warming_up = ExitStack()

    def before_step(self, number: int) -> None:
        if self.stop_poll.signal is not None:
            raise Stopped(self.stop_poll.signal)
        if number == self.first:  # It loads kernels and opens connections.
            self.warming_up.enter_context(self.stop_poll.supervisor.busy("running the first step"))

    def after_step(self, number: int, result: StepResult, lr: float) -> None:
        if number == self.first:
            freeze_survivors()
        self.stop_poll.beat()
        self.warming_up.close()
