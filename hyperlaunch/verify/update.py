"""Compare the optimizer's update of the shards with a plain optimizer's of the whole parameters.

Both get the layout's own gradients. AdamW would turn the rounding of a gradient near zero into a whole step.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hyperlaunch.config.job import OptimizerSpec
from hyperlaunch.engine.engine import Engine, StepResult
from hyperlaunch.graph.ir.step import ModelLayout
from hyperlaunch.optim.build import build_optimizer
from hyperlaunch.optim.custom import build_custom, set_rate
from hyperlaunch.optim.groups import Hyperparameters
from hyperlaunch.optim.muon import orthogonalize
from hyperlaunch.optim.muon_rounds import takes_muon
from hyperlaunch.verify.tolerance import GRADIENT_TOLERANCE

_RATE = 1.0  # A small update would vanish in the rounding of its weight.
_NOISE_FACTOR = 10  # of the change in an update when the gradients change in their last bit
_ROUNDING = 3e-7  # of a weight in fp32, over two updates
Tensors = Mapping[str, Tensor]


class UpdateDistance(NamedTuple):
    error: float
    parameter: str
    limit: float

    def __str__(self) -> str:
        return f"worst update, of {self.parameter}, is off by {self.error:.1e} (limit {self.limit:.1e})"


def update_shards(
    spec: OptimizerSpec, engine: Engine, result: StepResult, groups: Mapping[str, Hyperparameters]
) -> None:
    """With the last step's gradients, and then their magnitudes, which have the same norm. Collective."""
    optimizer, gradients = build_optimizer(spec, engine, groups), engine.take_gradients()
    for each in _in_turn(spec, gradients):
        engine.set_gradients(each)
        optimizer.update(result, _RATE)


def update_distance(
    spec: OptimizerSpec,
    layout: ModelLayout,
    groups: Mapping[str, Hyperparameters],
    gradients: Tensors,
    weights: tuple[Tensors, Tensors],
) -> UpdateDistance:
    """`weights` are the whole ones before and after `update_shards`."""
    (before, after), random = weights, torch.Generator().manual_seed(0)
    jittered = {
        name: x.nextafter(1e30 * torch.randn(x.shape, generator=random)) for name, x in gradients.items()
    }
    jittered = {name: x.where(gradients[name] != 0, 0) for name, x in jittered.items()}
    expected, other = (_updated_plainly(spec, layout, groups, each, before) for each in (gradients, jittered))
    distances = []
    for name, weight in expected.items():
        size = max((weight - before[name]).norm().item(), 1e-30)
        noise = _NOISE_FACTOR * (other[name] - weight).norm().item() + _ROUNDING * weight.norm().item()
        error = ((after[name] - weight).norm() / size).nan_to_num(torch.inf).item()
        distances.append(UpdateDistance(error, name, max(GRADIENT_TOLERANCE, noise / size)))
    return max(distances, key=lambda each: each.error / each.limit)


def _in_turn(spec: OptimizerSpec, gradients: Tensors) -> list[dict[str, Tensor]]:
    """State in few bits is rounded after the first update, so only that one can be exact."""
    changes = (torch.clone, torch.abs)[: 2 if spec.config.state_dtype == "fp32" else 1]
    return [{name: change(x) for name, x in gradients.items()} for change in changes]


@torch.no_grad()
def _updated_plainly(
    spec: OptimizerSpec,
    layout: ModelLayout,
    groups: Mapping[str, Hyperparameters],
    gradients: Tensors,
    before: Tensors,
) -> dict[str, Tensor]:
    config, weights = spec.config, {name: before[name].clone().requires_grad_() for name in gradients}
    momenta = {
        name: torch.zeros_like(x)
        for name, x in weights.items()
        if config.kind == "muon" and takes_muon(layout, name)
    }
    others = [{"params": [x], **groups[name]._asdict()} for name, x in weights.items() if name not in momenta]
    others = others or [{"params": [], "lr_scale": 1.0}]
    if config.target is not None:
        optimizer = build_custom(config, weights, groups, spec.search_path)
    elif config.kind == "sgd":
        optimizer = torch.optim.SGD(others, momentum=config.momentum, foreach=False)
    else:
        optimizer = torch.optim.AdamW(
            others, betas=(config.betas[0], config.betas[1]), eps=config.eps, foreach=False
        )
    set_rate(optimizer, _RATE)
    for each in _in_turn(spec, gradients):
        for name, weight in weights.items():
            weight.grad = each[name]
        torch.nn.utils.clip_grad_norm_(weights.values(), spec.max_grad_norm or torch.inf)
        optimizer.step()
        for name, momentum in momenta.items():
            update = each[name].lerp(
                momentum.lerp_(each[name], 1 - config.muon_momentum), config.muon_momentum
            )
            orthogonalize(update, layout.state[name])
            rate = _RATE * groups[name].lr_scale
            weights[name].mul_(1 - rate * groups[name].weight_decay).sub_(update, alpha=rate)
    return weights
