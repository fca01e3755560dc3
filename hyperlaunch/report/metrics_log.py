"""Everywhere that a run's rows go. Only rank 0 writes files and trackers."""

from contextlib import suppress
from pathlib import Path

from hyperlaunch.checkpoint.health import Health
from hyperlaunch.config.schema.run import Run
from hyperlaunch.report.display import Display, describe_evaluation
from hyperlaunch.report.step_log import Row, StepLog
from hyperlaunch.report.trackers import open_trackers


class MetricsLog:
    def __init__(self, run: Run, folder: Path, resumed_step: int, display: Display, writes: bool) -> None:
        self.display = display
        self._trackers = open_trackers(run, resumed_step, display.say, folder) if writes else []
        names = ("metrics", "eval") if writes else ()
        self._journals = {name: StepLog(folder / f"{name}.jsonl", resumed_step) for name in names}

    @property
    def last_evaluated_step(self) -> int | None:
        return self._journals["eval"].last_step if self._journals else None

    def replay(self, health: Health) -> None:
        """Tell `health` of the steps that earlier launches took."""
        for row in self._journals["metrics"].rows() if self._journals else ():
            with suppress(KeyError, TypeError):  # A row that someone else has put there.
                health.record(int(row["step"]), row["loss"], row["grad_norm"])

    def record_step(self, row: Row) -> None:
        self._write("metrics", row)
        self.display.show_step(row)

    def record_evaluation(self, number: int, row: Row) -> None:
        self._write("eval", {"step": number, **row})
        self.display.say(describe_evaluation(number, row))

    def _write(self, journal: str, row: Row) -> None:
        if self._journals:
            self._journals[journal].append(row)
        for tracker in self._trackers:
            tracker.log(row)

    def sync(self) -> None:
        for journal in self._journals.values():
            journal.sync()

    def close(self, failed: bool) -> None:
        self.display.close()
        for tracker in self._trackers:
            tracker.close(failed)
