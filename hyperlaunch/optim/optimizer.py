"""Clip and update a rank's shards in one fused pass, without waiting for the device.

AdamW is from Loshchilov and Hutter (2019, arXiv:1711.05101).
"""

from collections.abc import Mapping
from typing import Any

import torch

from hyperlaunch.config.schema.training import OptimizerConfig
from hyperlaunch.optim.groups import Hyperparameters
from hyperlaunch.runtime.step import Step, StepResult


class Optimizer:
    """`groups` comes from `assign_groups`. Without it, all parameters are treated alike."""

    def __init__(
        self,
        step: Step,
        config: OptimizerConfig,
        max_grad_norm: float | None,
        groups: Mapping[str, Hyperparameters] | None = None,
    ) -> None:
        self.max_grad_norm = max_grad_norm
        self._parameters = list(step.parameters())
        filled = [parameter for parameter in self._parameters if parameter.numel()]
        param_groups = _param_groups(step, filled, config, groups)
        self._torch: Any
        if config.kind == "adamw":
            betas = (config.betas[0], config.betas[1])
            self._torch = torch.optim.AdamW(param_groups, config.lr, betas, config.eps, fused=True)
            names = ["exp_avg", "exp_avg_sq"]
        else:
            self._torch = torch.optim.SGD(param_groups, config.lr, config.momentum, fused=True)
            names = ["momentum_buffer"] if config.momentum else []
        # torch would make the state in the first step, which is too late to load a checkpoint into.
        for parameter in filled:
            state = self._torch.state[parameter]
            state.update({name: torch.zeros_like(parameter) for name in names})
            if config.kind == "adamw":
                state["step"] = parameter.new_zeros((), dtype=torch.float32)

    def moments(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """The state that is shaped like `parameter`. A frozen or empty one has none."""
        return {name: value for name, value in self._torch.state.get(parameter, {}).items() if name != "step"}

    def counter(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """AdamW's count of the updates of `parameter`."""
        return self._torch.state.get(parameter, {}).get("step")

    @torch.no_grad()
    def update(self, result: StepResult, lr: float) -> None:
        """Apply the gradients and free them. A loss or norm that is not finite changes nothing."""
        norm = result.grad_norm.float()
        self._torch.found_inf = (result.loss + norm).isfinite().logical_not().float()
        if self.max_grad_norm is not None:
            # The kernel divides each gradient by this as it reads it. 1e-6 is clip_grad_norm_'s.
            self._torch.grad_scale = ((norm + 1e-6) / self.max_grad_norm).clamp_(min=1.0)
        for parameter in self._parameters:
            if parameter.grad is not None and not parameter.grad.is_contiguous():
                parameter.grad = parameter.grad.contiguous()  # The CPU kernels ignore strides.
        for group in self._torch.param_groups:
            group["lr"] = lr * group["lr_scale"]
        self._torch.step()
        self._torch.found_inf = self._torch.grad_scale = None
        for parameter in self._parameters:
            parameter.grad = None


def _param_groups(
    step: Step,
    parameters: list[torch.Tensor],
    config: OptimizerConfig,
    groups: Mapping[str, Hyperparameters] | None,
) -> list[dict[str, Any]]:
    """Parameters with equal settings share one call of the fused kernel."""
    default = Hyperparameters(1.0, config.weight_decay)
    own = {shard.tensor: groups.get(name, default) for name, shard in step.shards.items()} if groups else {}
    members: dict[Hyperparameters, list[torch.Tensor]] = {default: []}  # torch needs one group at least.
    for parameter in parameters:
        members.setdefault(own.get(parameter, default), []).append(parameter)
    return [{"params": params, **settings._asdict()} for settings, params in members.items()]
