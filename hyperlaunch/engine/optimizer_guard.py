"""Refuse an optimizer whose update of a shard is not the shard of its update.

Before its first step, an optimizer that holds shards is copied with small tensors in place of its own. The
copies take a few steps, and what one rank would hold must come out the same whatever the others hold.
"""

import copy
import inspect
from collections.abc import Collection, Iterable
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from hyperlaunch.compat import before_clip_grad_norm
from hyperlaunch.errors import InputError

_SIZE, _OWN_SIZE = 4, 2  # of each dim of a small tensor, and of the part of it that stands for a shard
_LARGE_SIZE = 256  # Some optimizers mix elements only in large tensors, or cannot take small ones.
_NUM_STEPS = {_OWN_SIZE: 16, _SIZE: 16, _LARGE_SIZE: 2}
_FIX = (
    "Use an optimizer such as AdamW or SGD, or keep the model whole on each rank: fsdp.enabled=false, or "
    'PassConfig(fsdp={"enabled": False}), without tp, ep and pp.'
)
# The tensors to guard: True for a part of a parameter, False for a whole one of a part of the model.
_is_split = WeakIdKeyDictionary()
_num_checked_groups: "WeakKeyDictionary[Optimizer, int]" = WeakKeyDictionary()


def guard(tensors: Iterable[Tensor], is_split: bool) -> None:
    """Check each optimizer that is given one of `tensors`, when it takes its first step."""
    for tensor in tensors:
        _is_split[tensor] = is_split
        _watch_optimizers()


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    before_clip_grad_norm(_refuse_norm_of_shards)


def _refuse_norm_of_shards(parameters: list[Tensor]) -> None:
    if any(x in _is_split for x in parameters):
        raise InputError(
            "clip_grad_norm_ gets only this rank's part of the model, so its norm would be wrong. Use "
            "torch.nn.utils.clip_grads_with_norm_(step.parameters(), limit, result.grad_norm)."
        )


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if _num_checked_groups.get(optimizer) == len(optimizer.param_groups):
        return
    held = [_is_split[x] for x in parameters_of(optimizer) if x in _is_split]
    # These two are known, and a trial would make the host wait for the device.
    if held and type(optimizer) not in (torch.optim.AdamW, torch.optim.SGD):
        takes_closure = any(map(callable, (*args[1:], *kwargs.values())))
        _check(optimizer, any(held), takes_closure)
    _num_checked_groups[optimizer] = len(optimizer.param_groups)


def _check(optimizer: Optimizer, is_split: bool, takes_closure: bool) -> None:
    name = type(optimizer).__name__
    trial = partial(_trial, optimizer, is_split, takes_closure)

    def is_exact(size: int) -> bool:
        expected = trial(size)
        others = [trial(size, other_values=True)]
        # An optimizer that adds noise draws other numbers for a tensor of another size.
        if size == _SIZE and is_split and _same(trial(size, seed=1), expected):
            others.append(trial(_OWN_SIZE))
        return all(_same(other, expected) for other in others)

    results, failures = [], []
    for size in (_SIZE, _LARGE_SIZE):
        try:
            results.append(is_exact(size))
        except Exception as error:
            failures.append(error)
    if not results:
        raise InputError(
            f"{name} gets only this rank's part of the model, and a trial on small tensors could not show "
            f"that it treats each element alone: {failures[0]!r}. {_FIX}"
        )
    if not all(results):
        raise InputError(
            f"{name} does not treat each element alone, and it gets only this rank's part of the model, so "
            f"its updates would be wrong. {_FIX}"
        )


def _trial(
    optimizer: Optimizer,
    is_split: bool,
    takes_closure: bool,
    size: int,
    other_values: bool = False,
    seed: int = 0,
) -> list[Tensor]:
    """How a small copy of the optimizer moves the elements that stand for this rank's."""
    small = _small_copy(optimizer, size)
    parameters, generator = parameters_of(small), torch.Generator().manual_seed(0)
    # Where parameters are whole, every second one stands for another stage's.
    own = [_corner(x, _OWN_SIZE) for x in parameters] if is_split else parameters[::2]

    def made_up(index: int, x: Tensor) -> Tensor:
        shape = x.shape if size > _SIZE else [_SIZE] * x.dim()
        values, others = torch.randn((2, *shape), generator=generator)
        if other_values and is_split:
            _corner(others.mul_(100), _OWN_SIZE).copy_(_corner(values, _OWN_SIZE))
            values = others
        elif other_values and index % 2:
            values = others * 100
        return values[tuple(map(slice, x.shape))].to(x).contiguous()

    def closure() -> Tensor:
        for x, goal in zip(parameters, goals, strict=True):
            x.grad = x.detach() - goal
        return torch.stack([x.grad.square().sum() / 2 for x in parameters if x.grad is not None]).sum()

    devices = {x.device for x in parameters if x.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        for index, x in enumerate(parameters):
            x.copy_(made_up(index, x))
        before = [x.clone() for x in own]
        for _ in range(_NUM_STEPS[size]):
            goals = [made_up(index, x) for index, x in enumerate(parameters)]
            closure()
            inspect.unwrap(type(small).step)(small, *[closure] * takes_closure)  # without the user's hooks
        return [after - start for after, start in zip(own, before, strict=True)]


def _small_copy(optimizer: Optimizer, size: int) -> Optimizer:
    # An optimizer's own way to be copied leaves out the attributes of its subclass.
    small = object.__new__(type(optimizer))
    # An nn.Parameter copies itself whole, past any mode.
    copies: dict[int, Any] = {id(x): _shrunk(x, size) for x in parameters_of(optimizer)}
    copies[id(optimizer)] = small
    for name, value in vars(optimizer).items():
        try:
            with _Shrinking(size):
                vars(small)[name] = copy.deepcopy(value, copies)
        except TypeError:
            if isinstance(value, Collection | Optimizer):  # It may hold state, which a trial must not touch.
                raise
            vars(small)[name] = value  # such as a lock or a process group
    for group in small.param_groups:
        if group.get("lr") is not None:  # a warm-up starts at 0, where every optimizer does the same
            group["lr"] = group["lr"] * 0 + 0.1
    return small


class _Shrinking(TorchFunctionMode):
    """A deep copy takes only a corner of each tensor."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return _shrunk(args[0], self._size)
        return func(*args, **kwargs or {})


def _shrunk(x: Tensor, size: int) -> Tensor:
    return _corner(x, size).clone(memory_format=torch.contiguous_format).requires_grad_(x.requires_grad)


def _corner(x: Tensor, size: int) -> Tensor:
    return x.detach()[(slice(size),) * x.dim()]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def _same(these: list[Tensor], those: list[Tensor]) -> bool:
    pairs = zip(these, those, strict=True)
    return all(torch.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True) for a, b in pairs)
