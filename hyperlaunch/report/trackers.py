"""Send rows and texts to TensorBoard, Weights & Biases and MLflow. Each is an optional extra.

A tracker only mirrors `metrics.jsonl` and `eval.jsonl`, so it must never end or hold up a run. All calls into
its library are made by a thread of its own, which the run waits for only briefly.
"""

import logging
import queue
import textwrap
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.training import LogConfig
from hyperlaunch.errors import InputError
from hyperlaunch.report.mlflow_writer import MlflowWriter
from hyperlaunch.report.texts import Texts, describe_error
from hyperlaunch.report.wandb_writer import WandbWriter, end_service
from hyperlaunch.run_folder.step_log import Row

log = logging.getLogger(__name__)

_START_PATIENCE_S = 5.0
_PATIENCE_S = 60.0
_PATIENCE_AFTER_FAILURE_S = 15.0  # The failure's message, or a scheduler, is waiting.
_MAX_BACKLOG = 100_000
_NOTHING_LOST = "The run's metrics.jsonl and eval.jsonl have every row."


class Writer(Protocol):
    def log(self, row: Row) -> None: ...

    def log_texts(self, texts: Texts) -> None: ...

    def close(self, failed: bool) -> None: ...


def check_installed(config: LogConfig) -> None:
    for key, wanted, package in (
        ("log.tensorboard", config.tensorboard, "tensorboard"),
        ("log.wandb_project", config.wandb_project, "wandb"),
        ("log.mlflow_experiment", config.mlflow_experiment, "mlflow"),
    ):
        if wanted and find_spec(package) is None:
            raise InputError(
                f"{key} needs {package}. Run pip install 'hyperlaunch[{package}]', or remove the key."
            )


def open_trackers(
    job: Job, resumed_step: int, folder: Path | None = None, goes_back: bool = False
) -> list["Tracker"]:
    """W&B and MLflow get the whole config. `folder` leads to the run folder, if `run.dir` does not."""
    config, folder, trackers = job.recipe.log, folder or Path(job.recipe.run.dir), []
    if config.wandb_project:
        name = f"W&B (log.wandb_project={config.wandb_project})"
        trackers.append(Tracker(name, partial(WandbWriter, job, folder), end_service))
    if config.mlflow_experiment:
        name = f"MLflow (log.mlflow_experiment={config.mlflow_experiment})"
        trackers.append(Tracker(name, partial(MlflowWriter, job, folder, resumed_step, goes_back)))
    if config.tensorboard:
        name = f"TensorBoard ({job.folder / 'tensorboard'})"
        trackers.append(Tracker(name, partial(_TensorBoardWriter, folder, resumed_step)))
    return trackers


class Tracker:
    """Hands rows to a writer in a thread. Whatever the writer does, no method raises or waits for long.

    `abandon` is called when the writer is left stuck.
    """

    def __init__(
        self,
        name: str,
        open_writer: Callable[[], Writer],
        abandon: Callable[[], None] = lambda: None,
    ) -> None:
        self._name, self._abandon = name, abandon
        self._backlog: queue.SimpleQueue[Row | Texts | None] = queue.SimpleQueue()  # None ends it.
        self._last_progress = time.monotonic()
        self._has_given_up = self._is_late = self._run_failed = False
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._work, args=(open_writer,), name=name, daemon=True)
        self._thread.start()
        self._started.wait(_START_PATIENCE_S)

    def log(self, row: Row) -> None:
        self._hand_over(dict(row))

    def log_texts(self, texts: Texts) -> None:
        if texts.rows:
            self._hand_over(texts)

    def _hand_over(self, item: Row | Texts) -> None:
        if self._has_given_up:
            return
        num_waiting = self._backlog.qsize()
        if num_waiting >= _MAX_BACKLOG:
            self._give_up(f"is {num_waiting:,} rows behind, and gets none from step {_step_of(item)} on")
            return
        if num_waiting and not self._is_late and time.monotonic() - self._last_progress > _PATIENCE_S:
            self._is_late = True
            log.warning(f"{self._name} does not answer. Training goes on, and the rows wait for it.")
        self._backlog.put(item)

    def close(self, failed: bool) -> None:
        self._run_failed = failed
        self._backlog.put(None)
        patience_s = _PATIENCE_AFTER_FAILURE_S if failed else _PATIENCE_S
        self._thread.join(patience_s)
        if self._thread.is_alive():
            self._give_up(f"did not finish within {patience_s:g} s, and may lack rows")
            self._abandon()

    def _work(self, open_writer: Callable[[], Writer]) -> None:
        # A library may also call sys.exit.
        try:
            writer = open_writer()
        except BaseException as error:
            self._give_up(f"could not start, and gets no rows from this launch: {describe_error(error)}")
            return
        finally:
            self._started.set()
        while (item := self._backlog.get()) is not None:
            self._last_progress = time.monotonic()
            try:
                if isinstance(item, Texts):
                    writer.log_texts(item)
                else:
                    writer.log(item)
            except BaseException as error:
                step = _step_of(item)
                self._give_up(f"failed at step {step}, and gets no more rows: {describe_error(error)}")
                with suppress(BaseException):
                    writer.close(failed=True)
                return
        try:
            writer.close(self._run_failed)
        except BaseException as error:
            self._give_up(f"could not finish, and may lack rows: {describe_error(error)}")

    def _give_up(self, what: str) -> None:
        if not self._has_given_up:
            self._has_given_up = True
            log.warning(f"{self._name} {what}. {_NOTHING_LOST}")


def _step_of(item: Row | Texts) -> float:
    return item.step if isinstance(item, Texts) else item["step"]


class _TensorBoardWriter:
    def __init__(self, folder: Path, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=resumed_step + 1, flush_secs=10)

    def log(self, row: Row) -> None:
        for name, value in row.items():
            if name != "step":
                self._writer.add_scalar(name, value, int(row["step"]))

    def log_texts(self, texts: Texts) -> None:
        rows = ["\n".join(f"{column}: {cell}" for column, cell in row.items()) for row in texts.rows]
        # TensorBoard reads Markdown, in which indented lines stay as they are.
        blocks = [textwrap.indent(row, "    ") for row in rows]
        self._writer.add_text(texts.name, "\n\n---\n\n".join(blocks), texts.step)

    def close(self, failed: bool) -> None:
        self._writer.close()
