"""Modules that hold all of a layer's experts in two stacked parameters, as those of `transformers` do."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from hyperlaunch.compat import real_tensors, tree_leaves
from hyperlaunch.errors import InputError
from hyperlaunch.nn.experts.routed import ACTIVATIONS, Activation, Experts, mix

BIAS = "e_score_correction_bias"  # DeepSeek-V3's name for the buffer that balances the experts


def stacked_experts(model: nn.Module) -> dict[str, Any]:
    """By path: the built-in model's experts, and those that `transformers` gives its experts interface."""
    return {
        path: module
        for path, module in model.named_modules()
        if hasattr(module, "is_transposed") and isinstance(getattr(module, "down_proj", None), Tensor)
    }


def projections(module: Any) -> tuple[str, str]:
    """The names of its two stacks."""
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def expert_stacks(model: nn.Module) -> dict[str, Any]:
    """The module of each stack of experts' matrices, by the name of that parameter."""
    modules = stacked_experts(model).items()
    return {f"{path}.{name}": module for path, module in modules for name in projections(module)}


def run_stacked(
    module: Any,
    activation: Activation,
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    logits: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    gate_up, down = (projection(module, name) for name in projections(module))
    gate_up_bias, down_bias = (getattr(module, f"{name}_bias", None) for name in projections(module))
    experts = Experts(gate_up, down, gate_up_bias, activation, getattr(module, "lora_scale", 1.0))
    mixed = mix(x, indices, weights, experts, logits, bias)
    if down_bias is None:
        return mixed
    is_chosen = indices[..., None] == torch.arange(len(down_bias), device=indices.device)
    return mixed + (is_chosen * weights[..., None]).sum(-2).to(x.dtype) @ down_bias


def projection(module: Any, name: str) -> list[Tensor]:
    """The stack as [experts, outputs, inputs], and LoRA's factors if it has them."""
    weight = getattr(module, name)
    factors = [getattr(module, f"{name}_lora_{x}") for x in "ab" if hasattr(module, f"{name}_lora_{x}")]
    return [weight.transpose(1, 2) if module.is_transposed else weight, *factors]


@contextmanager
def as_routed_experts(model: nn.Module) -> Iterator[None]:
    """Meanwhile the experts of `transformers` call `mix`, with what the router beside them has given."""
    with ExitStack() as stack:
        for path, module in stacked_experts(model).items():
            if not hasattr(module, "has_gate"):  # the built-in model's call it themselves
                continue
            parent, outputs = model.get_submodule(path.rpartition(".")[0]), list[Any]()
            router = getattr(parent, "gate", getattr(parent, "router", None))
            if isinstance(router, nn.Module):
                stack.enter_context(router.register_forward_hook(partial(_note_output, outputs)))
            forward = partial(_forward, module, _activation_of(module), (router, parent), outputs)
            stack.enter_context(patch.object(module, "forward", forward))
        yield


def _note_output(outputs: list[Any], _module: Any, _args: Any, output: Any) -> None:
    outputs[:] = tree_leaves(output)


def _forward(
    module: Any, activation: Activation, owners: Any, outputs: list[Any], *args: Tensor, **kwargs: Tensor
) -> Tensor:
    x, indices, weights = (*args, *kwargs.values())
    shape = (math.prod(x.shape[:-1]), len(module.down_proj))
    scores = (y for y in outputs if isinstance(y, Tensor) and y.is_floating_point())
    logits = next((y for y in scores if (y.numel() // shape[1], y.shape[-1]) == shape), None)
    biases = (getattr(owner, BIAS, None) for owner in owners)
    bias = next((y for y in biases if y is not None and y.shape == shape[1:]), None)
    return run_stacked(module, activation, x, indices, weights, logits, bias)


def _activation_of(module: Any) -> Activation:
    """The one that gives what the module's own gives, on features that reach past any usual limit."""
    limit = float(getattr(module, "limit", None) or getattr(module, "swiglu_limit", None) or math.inf)
    alpha = float(getattr(module, "alpha", None) or getattr(module, "swiglu_alpha", None) or 1.0)
    forms = [*ACTIVATIONS.values(), *(Activation(False, alpha, limit, shift) for shift in (0.0, 1.0))]
    forms = [form for form in forms if form.has_gate == module.has_gate]
    if not getattr(module, "has_post_expert_norm", False):
        with real_tensors(), torch.autocast("cpu", enabled=False):
            features = torch.arange(256.0).sin().view(8, 32) * torch.logspace(0, 3, 8)[:, None]
            expected = module._apply_gate(features) if module.has_gate else module.act_fn(features)
            for form in (x._replace(is_interleaved=y) for x in forms for y in (False, True)):
                if torch.allclose(form(features), expected, rtol=1e-5, atol=1e-6):
                    return form
    raise InputError(
        f"{type(module).__name__} is no gated MLP with SiLU, tanh GELU or a clamped SwiGLU, and no plain one "
        "with a squared ReLU. Only those train as routed experts. Use a model that has one of them."
    )
