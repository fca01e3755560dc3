"""Llama 4's experts as routed ones. The library runs every expert on every token, most of them on zeros."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.nn.experts.routed import ACTIVATIONS, Experts, mix
from hyperlaunch.nn.experts.stacked import projection, projections


def route_experts(layer: Any) -> None:
    """For a `Llama4TextMoe`."""
    if layer.shared_expert.config.hidden_act != "silu":
        return
    # Its matrices are [inputs, outputs]. PEFT does not know that, so LoRA's factors lie as if they were not.
    layer.experts.is_transposed = False
    layer.forward = partial(_forward, layer)


def _forward(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.reshape(-1, layer.hidden_dim)
    _, logits = layer.router(x)
    chosen, indices = logits.topk(layer.top_k)  # [tokens, choices]
    scores = chosen.float().sigmoid().to(x.dtype)
    gate_up, down = (_turned(projection(layer.experts, name)) for name in projections(layer.experts))
    experts = Experts(gate_up, down, None, ACTIVATIONS["silu"], getattr(layer.experts, "lora_scale", 1.0))
    total = layer.shared_expert(x)
    for choice in range(layer.top_k):  # The score scales an expert's input, and not its output.
        score, index = scores[:, choice : choice + 1], indices[:, choice : choice + 1]
        total = total + mix(x * score, index, torch.ones_like(score), experts, logits, None)
    return total, logits


def _turned(weight_and_factors: list[Tensor]) -> list[Tensor]:
    weight, *factors = weight_and_factors
    return [weight.mT, *(factor.mT for factor in reversed(factors))]
