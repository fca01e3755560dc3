"""The user's own callbacks, which `train.callbacks` names."""

import logging
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperlaunch.compat import tree_map_only
from hyperlaunch.config.from_environment import written_tree
from hyperlaunch.data.cache import digest_of
from hyperlaunch.engine.engine import StepResult
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.objectives.terms import FIELDS_OF_A_ROW
from hyperlaunch.run_folder.checkpoint.read import Reader
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot, serialized
from hyperlaunch.run_folder.step_log import Row
from hyperlaunch.tasks.task import Launch
from hyperlaunch.train import loop
from hyperlaunch.user_code.generators import generators_of, seed_of, seeded
from hyperlaunch.user_code.targets import import_target, last_own_line

log = logging.getLogger(__name__)


class Training:
    """What a callback may know of its run, and do to it."""

    def __init__(self, launch: Launch, last_step: int) -> None:
        self._engine = launch.engine
        self.rank, self.world_size = launch.engine.world.rank, launch.engine.world.size
        self.folder, self.last_step = launch.folder, last_step
        self.logged: dict[str, Any] = {}
        self.reason_to_stop: str | None = None

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """This rank's shards of the trainable weights."""
        return [(name, x.tensor.detach()) for name, x in self._engine.shards.items() if x.trainable]

    def weight(self, name: str) -> Tensor:
        """A whole parameter or buffer, on the CPU. All ranks must ask."""
        return self._engine.whole(name)

    def log(self, **values: Any) -> None:
        """Add numbers to the row of this step, or of this evaluation. Those of the first rank are written."""
        self.logged |= values

    def say(self, text: str) -> None:
        """Print a line. The terminal shows those of the first rank."""
        log.info(text)

    def stop(self, reason: str) -> None:
        """End the run after this step, with a checkpoint, until train.callbacks changes. Any rank may ask."""
        self.reason_to_stop = str(reason)


class Callback(loop.Callback):
    """Derive from this, and override what you need. Every rank has one, and calls it alike."""

    training: Training
    """Set once the callback is built."""

    def after_evaluation(self, number: int, row: Mapping[str, float]) -> None:
        """`row` has `eval_loss` and the other fields of eval.jsonl."""

    def state_dict(self) -> Any:
        """What checkpoints keep: numbers, text, tensors, and lists and dicts of those."""

    def load_state_dict(self, state: Any) -> None:
        """Called on a resume, if the checkpoint has this callback's state."""


class CustomCallbacks(loop.Callback):
    def __init__(self, launch: Launch, last_step: int) -> None:
        run, self._world = launch.job.recipe, launch.engine.world
        self._training, self._seed = Training(launch, last_step), run.run.seed
        self._logged: dict[int, dict[str, Any]] = defaultdict(dict)
        self._last_evaluated, self._configs = -1, digest_of(written_tree(run)["train"]["callbacks"])
        self.callbacks: dict[str, Callback] = {}
        counts: Counter[str] = Counter()
        for config in run.train.callbacks:
            counts[config.target] += 1
            name = (
                config.target if counts[config.target] == 1 else f"{config.target} ({counts[config.target]})"
            )
            kind = import_target("train.callbacks._target_", config.target, run.search_path)
            if not (isinstance(kind, type) and issubclass(kind, Callback)):
                raise InputError(f"train.callbacks names {name}. Derive that from hyperlaunch.Callback.")
            with self._as_users_code(name, "build", []):
                self.callbacks[name] = kind(**config.args)
            self.callbacks[name].training = self._training
        self._generators = {name: generators_of(callback) for name, callback in self.callbacks.items()}
        self._states()  # State that no checkpoint can hold is refused before any work is done.

    def before_step(self, number: int) -> None:
        if not self.callbacks:
            return
        if reason := self._reason_to_stop():
            raise loop.StopTraining(reason.rstrip("."))
        self._call("before_step", number)

    def after_step(self, number: int, result: StepResult, lr: float) -> None:
        self._call("after_step", number, result, lr)
        if self._training.logged:
            self._logged[number], self._training.logged = self._training.logged, {}

    def after_evaluation(self, number: int, row: Row) -> Row:
        """Returns the row with what the callbacks log. They hear of each evaluation once."""
        if number > self._last_evaluated:
            self._last_evaluated = number
            self._call("after_evaluation", number, dict(row))

        logged, self._training.logged = self._training.logged, {}
        return _with_values(row, logged)

    def with_logged_values(self, row: Row) -> Row:
        """They are read only now, so that a tensor makes no device wait."""
        return _with_values(row, self._logged.pop(int(row["step"]), {}))

    def save_state(self, snapshot: Snapshot) -> None:
        if self.callbacks:
            snapshot.local["callbacks"] = {
                "states": self._states(),
                "last_evaluated": self._last_evaluated,
                "reason_to_stop": self._reason_to_stop(),
                "configs": self._configs,
            }

    def restore_state(self, saved: Reader) -> None:
        if (stored := saved.local("callbacks", self._world.rank)) is None:
            return
        self._last_evaluated = stored["last_evaluated"]
        if stored["reason_to_stop"] and stored["configs"] == self._configs:
            self._training.stop(stored["reason_to_stop"])
        for name, callback in self.callbacks.items():
            if stored["states"].get(name) is not None:
                with self._as_users_code(name, "restore", []):
                    callback.load_state_dict(stored["states"][name])

    def _reason_to_stop(self) -> str | None:
        return next(filter(None, self._world.gather(self._training.reason_to_stop)), None)

    def _states(self) -> dict[str, Any]:
        states = {}
        for name, callback in self.callbacks.items():
            with self._as_users_code(name, "save", []):
                states[name] = tree_map_only(np.generic, np.generic.item, callback.state_dict())
            try:
                serialized(states[name])
            except (pickle.PickleError, TypeError, AttributeError):
                raise InputError(
                    f"The state_dict of {name} holds what a resume could not load safely. Give only numbers, "
                    "text, tensors, and lists and dicts of those."
                ) from None
        return states

    def _call(self, method: str, number: int, *args: Any) -> None:
        for name, callback in self.callbacks.items():
            with self._as_users_code(name, (method, number), self._generators[name]):
                getattr(callback, method)(number, *args)

    @contextmanager
    def _as_users_code(self, name: str, occasion: object, generators: list[Any]) -> Iterator[None]:
        """Its random numbers are the same on all ranks, and after a resume."""
        seed = seed_of(self._seed, name, occasion)
        with seeded(seed, generators):
            if self._world.device.type == "cuda":
                torch.cuda.manual_seed(seed)
            try:
                yield
            except HyperlaunchError:
                raise
            except Exception as error:
                raise InputError(f"The callback {name} fails: {last_own_line(error, 'its args')}") from error


def _with_values(row: Row, values: Mapping[str, Any]) -> Row:
    for name, value in values.items():
        if name in row or name in FIELDS_OF_A_ROW or not hasattr(value, "__float__"):
            raise InputError(f"A callback logs {name}. Give it a number, under a name that no metric has.")
    return row | {name: float(value) for name, value in values.items()}
