"""Weights near a model's own, at which no gradient is hidden behind a zero."""

import math

import torch
from torch import Tensor, nn

from hyperlaunch.engine.shards import WeightSource
from hyperlaunch.models.random_weights import fill_normal
from hyperlaunch.nn.slices import copy_slice

_SHARE = 0.1  # of a tensor's size, by which its elements move


def perturbed(module: nn.Module, fill: WeightSource, seed: int) -> WeightSource:
    """Each weight moves away from zero, so that one which has to be positive stays so."""
    weights = _weights(module)

    def fill_perturbed(name: str, offsets: tuple[int, ...], out: Tensor) -> None:
        if name not in weights:
            return fill(name, offsets, out)
        whole = torch.empty(weights[name].shape)
        fill(name, (0,) * whole.dim(), whole)
        # A tensor that starts at or near zero counts as large as a usual one: 1 / sqrt(fan-in).
        size = max(whole.square().mean().sqrt().item(), math.prod(whole.shape[1:]) ** -0.5)
        noise = _normal(seed, f"perturb {name}", whole) * (_SHARE * size)
        copy_slice(whole + noise.where(whole == 0, noise.copysign(whole)), offsets, out)

    return fill_perturbed


def jittered(module: nn.Module, fill: WeightSource, seed: int) -> WeightSource:
    """Each weight moves by about its last bit, which changes nothing but how results are rounded."""
    weights = _weights(module)

    def fill_jittered(name: str, offsets: tuple[int, ...], out: Tensor) -> None:
        fill(name, offsets, out)
        if name in weights and not hasattr(weights[name], "quantize"):  # which could round to another code
            out.add_(out * _normal(seed, f"jitter {name}", out), alpha=torch.finfo(out.dtype).eps)

    return fill_jittered


def _weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in module.named_parameters() if x.is_floating_point() and x.numel()}


def _normal(seed: int, name: str, like: Tensor) -> Tensor:
    noise = torch.empty(like.numel() // like.shape[-1], like.shape[-1]) if like.dim() else torch.empty(1)
    fill_normal(seed, name, noise.shape, 0.0, 1.0, (0,) * noise.dim(), noise)
    return noise.view(like.shape)
