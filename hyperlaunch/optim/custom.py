"""The user's own torch optimizer, which `optimizer._target_` names."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.config.schema.training import OptimizerConfig
from hyperlaunch.errors import InputError
from hyperlaunch.optim.groups import Hyperparameters
from hyperlaunch.optim.kept_values import checked, extras_of, fields_of, from_plain, set_extras
from hyperlaunch.user_code.generators import generators_of, seeded
from hyperlaunch.user_code.targets import import_target, last_own_line

_BYTES_OF_ADAM = 8.0
_STEPS_BEFORE, _STEPS_AFTER = 7, 13  # of a trial's resume. Some optimizers act only every few steps.


def build_custom(
    config: OptimizerConfig,
    parameters: Mapping[str, Tensor],
    groups: Mapping[str, Hyperparameters],
    search_path: Sequence[str],
) -> torch.optim.Optimizer:
    """Each of its groups has an `lr_scale`, which `set_rate` reads."""
    assert config.target is not None
    given, members = f"optimizer._target_={config.target}", defaultdict(list)
    for name, parameter in parameters.items():
        members[groups.get(name, Hyperparameters(1.0, config.weight_decay))].append(parameter)
    param_groups = [{"params": own, **settings._asdict()} for settings, own in members.items()]
    kind = import_target("optimizer._target_", config.target, search_path)
    try:
        optimizer = kind(param_groups or [{"params": [], "lr_scale": 1.0}], lr=config.lr, **config.args)
    except Exception as error:
        raise InputError(f"{given}: {last_own_line(error, 'optimizer.args')}") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"{given} gave a {type(optimizer).__name__}. It must give a torch.optim.Optimizer.")
    if "weight_decay" not in optimizer.defaults and any(settings.weight_decay for settings in members):
        raise InputError(f"{given} has no weight_decay. Use optimizer.weight_decay=0, also in its groups.")
    return optimizer


def set_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]


def seeded_step(optimizer: torch.optim.Optimizer, seed: int, generators: list[Any]) -> None:
    """An optimizer that adds noise draws the same after a resume, and on each replica."""
    with seeded(seed, generators), torch.no_grad():
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
        optimizer.step()


def check_resumes(config: OptimizerConfig, search_path: Sequence[str], device: torch.device) -> None:
    """Refuse an optimizer that goes on otherwise from what a checkpoint would hold of it."""
    given, shape = f"optimizer._target_={config.target}", (64, 64)

    def take_steps(optimizer: torch.optim.Optimizer, weight: Tensor, numbers: range) -> None:
        generators = generators_of(optimizer)
        for number in numbers:
            weight.grad = torch.randn(shape, generator=torch.Generator().manual_seed(number)).to(device)
            set_rate(optimizer, 0.01)
            seeded_step(optimizer, number, generators)

    weight = torch.ones(shape, device=device, requires_grad=True)
    optimizer = build_custom(config, {"": weight}, {}, search_path)
    try:
        take_steps(optimizer, weight, range(_STEPS_BEFORE))
        twin = weight.detach().clone().requires_grad_()
        resumed = build_custom(config, {"": twin}, {}, search_path)
        _carry_over(optimizer, weight, resumed)
        for each in ((optimizer, weight), (resumed, twin)):
            take_steps(*each, range(_STEPS_BEFORE, _STEPS_BEFORE + _STEPS_AFTER))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{given}: {last_own_line(error, 'optimizer.args')}") from error
    if not torch.allclose(weight, twin, rtol=1e-6, atol=1e-7, equal_nan=True):
        raise InputError(
            f"{given} keeps state that no checkpoint holds, so a resume would train otherwise. Keep each "
            "tensor in self.state[parameter], and numbers there, in its groups or in its attributes."
        )


def _carry_over(optimizer: torch.optim.Optimizer, weight: Tensor, resumed: torch.optim.Optimizer) -> None:
    """As a checkpoint would."""
    device, state = weight.device, {}
    for name, x in optimizer.state[weight].items():
        state[name] = (
            x.clone() if isinstance(x, Tensor) else from_plain(checked(optimizer, name, x), None, device)
        )
    groups = [
        {name: from_plain(x, new.get(name), device) for name, x in fields_of(optimizer, old).items()}
        | {"params": [0] * len(new["params"])}
        for old, new in zip(optimizer.param_groups, resumed.param_groups, strict=True)
    ]
    resumed.load_state_dict({"state": {0: state}, "param_groups": groups})
    set_extras(resumed, extras_of(optimizer), device)


def state_bytes_for_a_weight(config: OptimizerConfig, search_path: Sequence[str]) -> float:
    """Found by taking a step on a small matrix. That also shows whether its groups can be saved."""
    given, weight = f"optimizer._target_={config.target}", torch.ones(64, 64, requires_grad=True)
    optimizer, weight.grad = build_custom(config, {"": weight}, {}, search_path), torch.ones(64, 64)
    try:
        optimizer.step()
    except Exception as error:
        if torch.cuda.is_available():  # Its kernels may need the GPU, which only a rank may touch.
            return _BYTES_OF_ADAM
        raise InputError(f"{given}: {last_own_line(error, 'optimizer.args')}") from error
    state: dict[str, Any] = optimizer.state[weight]
    fields_of(optimizer, optimizer.param_groups[0])
    return sum(x.nbytes for x in state.values() if isinstance(x, Tensor) and x.dim()) / weight.numel()
