"""Send rows to TensorBoard and Weights & Biases. Both are optional extras."""

import secrets
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from hyperlaunch.config.run import Run
from hyperlaunch.config.stored import to_plain
from hyperlaunch.errors import InputError
from hyperlaunch.train.disk import writing
from hyperlaunch.train.journal import Row


class Tracker(Protocol):
    def log(self, row: Row) -> None: ...

    def close(self, failed: bool) -> None: ...


def check_installed(run: Run) -> None:
    for key, wanted, package in (
        ("log.tensorboard", run.log.tensorboard, "tensorboard"),
        ("log.wandb_project", run.log.wandb_project, "wandb"),
    ):
        if wanted and find_spec(package) is None:
            raise InputError(
                f"{key} needs {package}. Run pip install 'hyperlaunch[{package}]', or remove the key."
            )


def open_trackers(run: Run, resumed_step: int) -> list[Tracker]:
    trackers: list[Tracker] = []
    if run.log.wandb_project:
        trackers.append(_Wandb(run))
    if run.log.tensorboard:
        trackers.append(_TensorBoard(run, resumed_step))
    return trackers


class _TensorBoard:
    def __init__(self, run: Run, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._folder = Path(run.run.dir) / "tensorboard"
        with writing(self._folder):
            self._writer = SummaryWriter(str(self._folder), purge_step=resumed_step + 1, flush_secs=10)

    def log(self, row: Row) -> None:
        with writing(self._folder):
            for name, value in row.items():
                if name != "step":
                    self._writer.add_scalar(name, value, int(row["step"]))

    def close(self, failed: bool) -> None:
        # A run that has failed has its message already.
        with suppress(OSError) if failed else writing(self._folder):
            self._writer.close()


class _Wandb:
    def __init__(self, run: Run) -> None:
        import wandb

        folder = Path(run.run.dir)
        id_file = folder / "wandb_id"
        run_id = (id_file.read_text().strip() if id_file.exists() else "") or secrets.token_hex(6)
        with writing(id_file):
            id_file.write_text(run_id)
        try:
            self._run = wandb.init(
                project=run.log.wandb_project, name=folder.name, id=run_id, resume="allow", dir=str(folder)
            )
        except wandb.Error as error:
            raise InputError(
                f"log.wandb_project={run.log.wandb_project} could not start: {error}\n"
                "Run wandb login, set WANDB_MODE=offline, or remove the key."
            ) from None
        self._run.config.update(to_plain(run), allow_val_change=True)
        # W&B drops rows whose own step goes back, as it does after a crash. So ours is a plain metric.
        self._run.define_metric("*", step_metric="step")

    def log(self, row: Row) -> None:
        self._run.log(dict(row))

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
