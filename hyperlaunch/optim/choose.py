"""From the keys of `optimizer` to something that updates a step's shards."""

import inspect
from collections.abc import Mapping
from typing import Any

from hyperlaunch.config.schema.run import Run
from hyperlaunch.data.generators import generators_of
from hyperlaunch.optim.groups import Hyperparameters
from hyperlaunch.optim.kept_values import changed, extras_of, fields_of
from hyperlaunch.optim.optimizer import Optimizer, clip_divisor
from hyperlaunch.optim.own import build_own, check_resumes, seeded_step, set_rate
from hyperlaunch.runtime.feeds import seed_of
from hyperlaunch.runtime.step import Step, StepResult


class OwnOptimizer:
    """Nothing tells such an optimizer to skip a step, so the host waits to see whether the step is finite."""

    def __init__(self, step: Step, run: Run, groups: Mapping[str, Hyperparameters]) -> None:
        self._step, self._max_grad_norm = step, run.train.max_grad_norm
        check_resumes(run.optimizer, run.search_path, step.world.device)
        parameters = dict(step.named_parameters())
        self.torch = build_own(run.optimizer, parameters, groups, run.search_path)
        self._seed, self._generators = run.run.seed, generators_of(self.torch)
        # The fields of a group that are the recipe's to set.
        self.settings = {
            *inspect.signature(type(self.torch)).parameters,
            *run.optimizer.args,
            *Hyperparameters._fields,
        }
        fields = {
            id(x): fields_of(self.torch, group) for group in self.torch.param_groups for x in group["params"]
        }
        self._first_fields = {name: fields.get(id(x), {}) for name, x in parameters.items()}
        self._first_extras = extras_of(self.torch)

    def learned(
        self, name: str, fields: Mapping[str, Any], extras: Mapping[str, Any]
    ) -> dict[str, list[str]]:
        """Which of these, of the parameter's group and of the optimizer, are not as the recipe made them."""
        in_group = [field for field in changed(fields, self._first_fields[name]) if field != "lr"]
        return {"group": in_group, "extras": changed(extras, self._first_extras)}

    def update(self, result: StepResult, lr: float) -> None:
        if (result.loss + result.grad_norm).isfinite():
            divisor = clip_divisor(result, self._max_grad_norm)
            for shard in self._step.shards.values():
                if divisor is not None and shard.tensor.grad is not None:
                    shard.tensor.grad.div_(divisor)
            set_rate(self.torch, lr)
            seeded_step(self.torch, seed_of(self._seed, self._step.index, "optimizer"), self._generators)
        self._step.take_gradients()


AnyOptimizer = Optimizer | OwnOptimizer


def optimizer_of(step: Step, run: Run, groups: Mapping[str, Hyperparameters]) -> AnyOptimizer:
    if run.optimizer.target is not None:
        return OwnOptimizer(step, run, groups)
    return Optimizer(step, run.optimizer, run.train.max_grad_norm, groups)
