"""From the keys of `optimizer` to something that updates a step's shards."""

import inspect
from collections.abc import Mapping

from hyperlaunch.config.job import OptimizerSpec
from hyperlaunch.config.migrations import learned_by_optimizer
from hyperlaunch.engine.engine import Engine, StepResult
from hyperlaunch.optim.custom import build_custom, check_resumes, seeded_step, set_rate
from hyperlaunch.optim.groups import Hyperparameters
from hyperlaunch.optim.kept_values import changed, extras_of, fields_of
from hyperlaunch.optim.optimizer import Optimizer, clip_divisor
from hyperlaunch.optim.torch_state import load_state, save_optimizer, state_to_load
from hyperlaunch.run_folder.checkpoint.read import Reader
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot
from hyperlaunch.user_code.generators import generators_of, seed_of


class CustomOptimizer:
    """Nothing tells such an optimizer to skip a step, so the host waits to see whether the step is finite."""

    def __init__(self, engine: Engine, spec: OptimizerSpec, groups: Mapping[str, Hyperparameters]) -> None:
        self._engine, self._max_grad_norm = engine, spec.max_grad_norm
        check_resumes(spec.config, spec.search_path, engine.world.device)
        parameters = dict(engine.named_parameters())
        self.torch = build_custom(spec.config, parameters, groups, spec.search_path)
        self._seed, self._generators = spec.seed, generators_of(self.torch)
        # The fields of a group that are the recipe's to set.
        arguments = inspect.signature(type(self.torch)).parameters
        self._settings = {*arguments, *spec.config.args, *Hyperparameters._fields}
        fields = {
            id(x): fields_of(self.torch, group) for group in self.torch.param_groups for x in group["params"]
        }
        self._first_fields = {name: fields.get(id(x), {}) for name, x in parameters.items()}
        self._first_extras = extras_of(self.torch)

    def save_state(self, snapshot: Snapshot) -> None:
        """Each record also names what is no longer as the recipe made it."""
        save_optimizer(self.torch, self._engine.shards, snapshot)
        for name, record in snapshot.optimizer_records.items():
            in_group = [
                field for field in changed(record["group"], self._first_fields[name]) if field != "lr"
            ]
            record["learned"] = {"group": in_group, "extras": changed(record["extras"], self._first_extras)}

    def restore_state(self, saved: Reader) -> None:
        """It starts anew if the checkpoint has another optimizer's state. The recipe keeps its settings."""
        records = saved.optimizer_records()
        if {record["class"] for record in records.values()} != {type(self.torch).__name__}:
            return
        for record in records.values():
            for part, names in learned_by_optimizer(record, self._settings).items():
                record[part] = {name: record[part][name] for name in names}
        load_state(self.torch, state_to_load(self.torch, self._engine.shards, saved, records))

    def update(self, result: StepResult, lr: float) -> None:
        if (result.loss + result.grad_norm).isfinite():
            divisor = clip_divisor(result, self._max_grad_norm)
            for shard in self._engine.shards.values():
                if divisor is not None and shard.tensor.grad is not None:
                    shard.tensor.grad.div_(divisor)
            set_rate(self.torch, lr)
            seeded_step(self.torch, seed_of(self._seed, self._engine.index, "optimizer"), self._generators)
        self._engine.take_gradients()


AnyOptimizer = Optimizer | CustomOptimizer


def build_optimizer(
    spec: OptimizerSpec, engine: Engine, groups: Mapping[str, Hyperparameters]
) -> AnyOptimizer:
    return (Optimizer if spec.config.target is None else CustomOptimizer)(engine, spec, groups)
