"""The calls into MLflow. Any of them may fail or block, so only a `Tracker` makes them.

MLflow can neither remove a metric nor change a parameter. So each connection first asks how far each metric
has come, and sends from the run's files what is missing. That serves a resume and an outage alike.
"""

import heapq
import json
import logging
import math
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hyperlaunch.config.job import Job
from hyperlaunch.config.stored import to_plain
from hyperlaunch.data.cache import digest_of
from hyperlaunch.report.texts import Texts, describe_error
from hyperlaunch.run_folder.changes import deciding_keys
from hyperlaunch.run_folder.disk import EVAL_FILE, METRICS_FILE
from hyperlaunch.run_folder.step_log import Row

log = logging.getLogger(__name__)

_SEND_EVERY_S = 2.0
_RETRY_EVERY_S = 30.0
_MAX_METRICS = 1000  # in a request
_MAX_NAME, _MAX_VALUE = 200, 5000
_ID_TAG, _SETTINGS_TAG = "hyperlaunch.id", "hyperlaunch.settings"


class MlflowWriter:
    """Continues the MLflow run that has this run's id as a tag, or starts it.

    A run that `goes_back` over steps, or takes them again with other settings, gets a new id, since the old
    MLflow run keeps the values of those steps.
    """

    def __init__(self, job: Job, folder: Path, resumed_step: int, goes_back: bool) -> None:
        # The client's own retries are silent, and take minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # It may hold a password.
        import mlflow

        self._mlflow: Any = mlflow
        self._experiment, self._name = job.recipe.log.mlflow_experiment, job.folder.name
        self._parameters = dict(_flattened(to_plain(job.recipe)))
        self._settings = digest_of(deciding_keys(job.recipe), job.recipe.data.path)
        self._folder, self._id_file, self._resumed_step = folder, folder / "mlflow_id", resumed_step
        self._id = self._id_file.read_text().strip() if self._id_file.exists() else ""
        if goes_back or not self._id.isalnum():
            self._draw_id()

        self._client: Any = None  # None until connected, and after a failure
        self._run_id = ""
        self._last_steps: dict[str, int] = {}  # by metric, of those that are sent or waiting
        self._waiting: list[Any] = []
        self._step, self._next_send = resumed_step, 0.0
        self._is_down = self._takes_no_texts = False

    def log(self, row: Row) -> None:
        self._step = int(row["step"])
        if self._client is not None:
            self._add(row)
        if time.monotonic() < self._next_send:
            return
        try:
            self._send(row)
        except Exception as error:
            self._client, self._next_send = None, time.monotonic() + _RETRY_EVERY_S
            if not self._is_down:
                log.warning(
                    f"MLflow takes no rows: {describe_error(error)}. Training goes on, and MLflow gets the "
                    "missing rows once it takes them."
                )
            self._is_down = True
        else:
            if self._is_down:
                log.info("MLflow takes rows again, and has the missing ones.")
            self._is_down, self._next_send = False, time.monotonic() + _SEND_EVERY_S

    def log_texts(self, texts: Texts) -> None:
        if self._client is None and not self._is_down:
            self.log({"step": self._step})
        if self._client is None:
            return
        table = {"columns": texts.columns, "data": texts.cells}
        try:
            self._client.log_dict(self._run_id, table, f"{_as_name(texts.name)}/step-{texts.step:08}.json")
        except Exception as error:  # Artifacts have a store of their own, so the metrics go on.
            if not self._takes_no_texts:
                log.warning(f"MLflow did not take the texts of step {texts.step}: {describe_error(error)}.")
            self._takes_no_texts = True

    def close(self, failed: bool) -> None:
        self._send({"step": self._step})
        self._client.set_terminated(self._run_id, "FAILED" if failed else "FINISHED")

    def _send(self, latest: Row) -> None:
        if self._client is None:
            self._connect()
            files = [_rows(self._folder / name, self._step) for name in (METRICS_FILE, EVAL_FILE)]
            for row in heapq.merge(*files, [latest], key=lambda row: row["step"]):
                self._add(row)
                if len(self._waiting) >= _MAX_METRICS:
                    self._flush()
        self._flush()

    def _add(self, row: Row) -> None:
        step, now_ms = int(row["step"]), int(time.time() * 1000)
        for given, value in row.items():
            name = _as_name(given)
            if given not in ("step", "eval_data_id") and step > self._last_steps.get(name, -1):
                self._last_steps[name] = step
                number = math.nan if value is None else float(value)
                self._waiting.append(self._mlflow.entities.Metric(name, number, now_ms, step))

    def _flush(self) -> None:
        if self._waiting:
            self._client.log_batch(self._run_id, metrics=self._waiting, synchronous=True)
            self._waiting = []

    def _connect(self) -> None:
        client = self._mlflow.MlflowClient()
        experiment = client.get_experiment_by_name(self._experiment)
        experiment_id = experiment.experiment_id if experiment else self._create_experiment(client)
        found = client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{self._id}'", max_results=1)
        if found and self._has_other_values(found[0]):
            log.info("MLflow keeps the next steps as other settings computed them, so it gets a new run.")
            self._draw_id()
            found = []
        if found:
            run = found[0]
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            run = client.create_run(experiment_id, tags={_ID_TAG: self._id}, run_name=self._name)
        self._send_parameters(client, run)
        client.set_tag(run.info.run_id, _SETTINGS_TAG, self._settings)
        self._last_steps = _last_steps(run)
        self._client, self._run_id, self._waiting = client, run.info.run_id, []

    def _draw_id(self) -> None:
        self._id = secrets.token_hex(8)
        self._id_file.write_text(self._id)

    def _has_other_values(self, run: Any) -> bool:
        """For steps that this launch will take, as after a divergence and a lower learning rate."""
        is_ahead = any(step > self._resumed_step for step in _last_steps(run).values())
        return is_ahead and run.data.tags.get(_SETTINGS_TAG) != self._settings

    def _create_experiment(self, client: Any) -> str:
        try:
            return client.create_experiment(self._experiment)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another run of a sweep was faster.
                raise
            return client.get_experiment_by_name(self._experiment).experiment_id

    def _send_parameters(self, client: Any, run: Any) -> None:
        """A parameter keeps its first value, and the tag `now.NAME` has the one of a resume."""
        entities, stored = self._mlflow.entities, run.data.params
        new, changed = [], []
        for name, value in self._parameters.items():
            if name not in stored:
                new.append(entities.Param(name, value))
            elif value != run.data.tags.get(f"now.{name}", stored[name]):
                changed.append(entities.RunTag(f"now.{name}", value))
        if new or changed:
            client.log_batch(run.info.run_id, params=new, tags=changed, synchronous=True)


def _last_steps(run: Any) -> dict[str, int]:
    return {metric.key: metric.step for metric in run.data.to_proto().metrics}


def _flattened(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield _as_name(f"{prefix}{name}"), text[:_MAX_VALUE]


def _as_name(text: str) -> str:
    """MLflow refuses a whole request for one name with another character, or that is no plain path."""
    parts = re.sub(r"[^\w./ :-]", "_", text[:_MAX_NAME]).split("/")
    return "/".join(f"_{part}" if not part or part.startswith(".") else part for part in parts)


def _rows(file: Path, last_step: int) -> Iterator[Row]:
    if not file.is_file():
        return
    with file.open("rb") as lines:
        for line in lines:
            try:
                row = json.loads(line)
                if row["step"] > last_step:
                    return
            except (ValueError, KeyError, TypeError):
                continue
            yield row
