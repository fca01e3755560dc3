"""Write a profiler trace of chosen steps, which Perfetto and chrome://tracing open."""

from collections.abc import Collection
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from hyperlaunch.distributed.world import World
from hyperlaunch.engine.engine import StepResult
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.run_folder.disk import writing
from hyperlaunch.train.callbacks.metrics import Metrics
from hyperlaunch.train.loop import Callback


class Profiling(Callback):
    """Consecutive steps share a trace, so that it shows what happens between them.

    It follows `Checkpointing`, so that a trace that cannot be written costs no checkpoint.
    """

    def __init__(
        self, steps: Collection[int], folder: Path, world: World, supervisor: Supervisor, metrics: Metrics
    ) -> None:
        self.steps, self.folder = frozenset(steps), folder
        self.world, self.supervisor, self.metrics = world, supervisor, metrics
        self._profile: profile | None = None
        self._first = self._last = 0

    def before_step(self, number: int) -> None:
        if number in self.steps and self._profile is None:
            cuda = [ProfilerActivity.CUDA] if self.world.device.type == "cuda" else []
            with self.metrics.paused():
                self._profile, self._first = profile(activities=[ProfilerActivity.CPU, *cuda]), number
                self._profile.start()
        self._last = number

    def after_step(self, number: int, result: StepResult, lr: float) -> None:
        if self._profile is not None and number + 1 not in self.steps:
            with self.metrics.paused():
                self.close()

    def close(self) -> None:
        if self._profile is None:
            return
        finished, self._profile = self._profile, None
        span = str(self._first) if self._first == self._last else f"{self._first}-{self._last}"
        file = self.folder / f"step-{span}.rank-{self.world.rank}.json"
        with self.supervisor.busy("writing a trace"), writing(file):
            finished.stop()
            self.folder.mkdir(exist_ok=True)
            file.unlink(missing_ok=True)
            finished.export_chrome_trace(str(file))
            if not file.exists():  # The profiler only logs its failure, and leaves what it had written.
                Path(f"{file}.tmp").unlink(missing_ok=True)
                raise OSError("the profiler could not finish it")
