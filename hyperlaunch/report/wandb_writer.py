"""The calls into Weights & Biases. Any of them may fail or block, so only a `Tracker` makes them."""

import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from hyperlaunch.config.job import Job
from hyperlaunch.config.stored import to_plain
from hyperlaunch.report.texts import Texts, describe_error
from hyperlaunch.run_folder.step_log import Row

log = logging.getLogger(__name__)

_INIT_TIMEOUT_S = 25  # Two failed attempts and an offline one fit into the time that a finished run waits.
_RESUMES_OFFLINE = (0, 31)  # Earlier releases start again at row 0, and the server drops those rows.


class WandbWriter:
    """Continues the run's W&B run. Failing that it starts a new one, and failing that an offline one."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._project, self._name = job.recipe.log.wandb_project, job.folder.name
        self._folder = folder
        self._id_file = folder / "wandb_id"
        self._upload = f"`wandb sync` uploads the offline-run folders in {job.folder / 'wandb'}."
        self._run = self._start()
        self._run.config.update(to_plain(job.recipe), allow_val_change=True)
        # W&B drops rows whose own step goes back, as it does after a crash. So ours is a plain metric.
        self._run.define_metric("*", step_metric="step")

    def log(self, row: Row) -> None:
        self._run.log(row)

    def log_texts(self, texts: Texts) -> None:
        import wandb

        table = wandb.Table(columns=[*texts.columns], data=texts.cells)
        self._run.log({"step": texts.step, texts.name: table})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))

    def _start(self) -> Any:
        stored_id = self._id_file.read_text().strip() if self._id_file.exists() else ""
        new_id = secrets.token_hex(6)
        if not stored_id:
            self._id_file.write_text(new_id)
        elif _is_offline_without_resume():
            log.warning(
                f"This wandb cannot resume offline, so these steps go to a new W&B run, {new_id}, of the "
                "same name. wandb 0.31 and later continue the same one."
            )
            return self._init(new_id)
        try:
            started = self._init(stored_id or new_id)
            # Its own advice goes to a rank's log, and names a path that ends with this launch.
            if started.settings.mode == "offline":
                log.info(f"W&B logs offline. {self._upload}")
            return started
        except Exception as error:
            reason = describe_error(error)
        # A deleted run's id never works again, and the error is often a mere timeout.
        if stored_id:
            with suppress(Exception):
                started = self._init(new_id)
                self._id_file.write_text(new_id)
                log.warning(
                    f"W&B did not resume its run {stored_id} ({reason}). The rows now go to {new_id}."
                )
                return started
        # An id of its own, so that an upload cannot collide with rows that later launches send.
        started = self._init(secrets.token_hex(6), mode="offline")
        log.warning(f"W&B could not start ({reason}), so this launch logs offline. {self._upload}")
        return started

    def _init(self, run_id: str, **options: Any) -> Any:
        import wandb

        if "WANDB_INIT_TIMEOUT" not in os.environ:
            options["settings"] = {"init_timeout": _INIT_TIMEOUT_S}
        return wandb.init(
            project=self._project,
            name=self._name,
            id=run_id,
            resume="allow",
            dir=str(self._folder),
            **options,
        )


def _is_offline_without_resume() -> bool:
    import wandb

    version = tuple(int(part) for part in getattr(wandb, "__version__", "").split(".")[:2] if part)
    return (
        bool(version) and version < _RESUMES_OFFLINE and wandb.setup().settings.mode in ("offline", "dryrun")
    )


def end_service() -> None:
    """End the process that wandb has started for this one. Its exit hook would wait for the uploads again."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name().startswith("wandb"):
                child.kill()
