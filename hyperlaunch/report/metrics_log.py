"""Everywhere that a run's rows go: the display, the files and the trackers."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hyperlaunch.data.run_length import RunLength
from hyperlaunch.report.answers import Answers, of_eval_prompts, of_rollouts
from hyperlaunch.report.display import Display, describe_evaluation
from hyperlaunch.report.texts import Texts
from hyperlaunch.report.trackers import Tracker
from hyperlaunch.rollouts.store import RolloutStore
from hyperlaunch.run_folder.disk import ANSWERS_FILE, EVAL_FILE, METRICS_FILE
from hyperlaunch.run_folder.step_log import Row, StepLog

log = logging.getLogger(__name__)


class MetricsLog:
    """All ranks but the first have no folder and no trackers."""

    def __init__(
        self,
        length: RunLength,
        display: Display,
        folder: Path | None,
        trackers: Sequence[Tracker],
        answers_every: int = 0,
    ) -> None:
        self._length, self._display, self._trackers = length, display, trackers
        self._store = RolloutStore(folder) if folder and answers_every else None
        self._answers_every = answers_every
        self._files: dict[str, StepLog] = {}
        if folder is not None:
            for name in (METRICS_FILE, EVAL_FILE, ANSWERS_FILE):
                self._files[name] = StepLog(folder / name, length.steps_done)

    def record_step(self, row: Row) -> None:
        row = row | {"epoch": self._length.epoch_after(int(row["step"]))}
        self._write(METRICS_FILE, row)
        self._track(row)
        self._display.show_step(row, self._length)
        step = int(row["step"])
        if "answer_tokens" in row and (step == 1 or self._length.is_due(step, self._answers_every, 0)):
            self._show_rollouts(step, "rollouts", held_out=False)

    def record_evaluation(self, number: int, measured: Row, data_id: int | None) -> None:
        row = {"step": number, **measured}
        if self._length.by_epoch:
            row["epoch"] = self._length.epoch_after(number)
        self._write(EVAL_FILE, row if data_id is None else row | {"eval_data_id": data_id})
        self._track(row)
        log.info(describe_evaluation(number, row))
        if "eval_answer_tokens" in row:
            self._show_rollouts(number, "eval_rollouts", held_out=True)

    def record_answers(self, step: int, rows: Sequence[dict[str, Any]]) -> None:
        """Those to `eval.prompts`. Each row has a `prompt` and a `completion`."""
        if ANSWERS_FILE in self._files:
            self._files[ANSWERS_FILE].extend(rows)
        self._show(of_eval_prompts(step, rows), "answers")

    def record_texts(self, step: int, name: str, rows: list[dict[str, str | float]]) -> None:
        """A table for the trackers. All rows have the same columns."""
        for tracker in self._trackers:
            tracker.log_texts(Texts(step, name, rows))

    def sync(self) -> None:
        for file in self._files.values():
            file.sync()

    def close(self, failed: bool) -> None:
        self._display.end_bar()
        for tracker in self._trackers:
            tracker.close(failed)

    def _show_rollouts(self, step: int, name: str, held_out: bool) -> None:
        if self._store and (rollouts := self._store.read(step, held_out)):
            self._show(of_rollouts(step, rollouts, held_out), name, num_printed=1)

    def _show(self, answers: Answers, name: str, num_printed: int | None = None) -> None:
        self._display.show_answers(answers, num_printed)
        self.record_texts(answers.step, name, answers.table())

    def _write(self, name: str, row: Row) -> None:
        if name in self._files:
            self._files[name].append(row)

    def _track(self, row: Row) -> None:
        for tracker in self._trackers:
            tracker.log(row)
