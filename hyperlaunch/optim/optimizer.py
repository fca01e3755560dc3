"""Clip and update a rank's shards in one fused pass, without waiting for the device."""

from typing import Any

import torch

from hyperlaunch.config.schema.training import OptimizerConfig
from hyperlaunch.runtime.step import Step, StepResult


class Optimizer:
    def __init__(self, step: Step, config: OptimizerConfig, max_grad_norm: float | None) -> None:
        self.max_grad_norm = max_grad_norm
        self._parameters = list(step.parameters())
        filled = [parameter for parameter in self._parameters if parameter.numel()]
        group: dict[str, Any] = {"params": filled, "weight_decay": config.weight_decay}
        self._torch: Any
        if config.kind == "adamw":
            betas = (config.betas[0], config.betas[1])
            self._torch = torch.optim.AdamW([group], config.lr, betas, config.eps, fused=True)
            names = ["exp_avg", "exp_avg_sq"]
        else:
            self._torch = torch.optim.SGD([group], config.lr, config.momentum, fused=True)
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
        self._torch.param_groups[0]["lr"] = lr
        self._torch.step()
        for parameter in self._parameters:
            parameter.grad = None
