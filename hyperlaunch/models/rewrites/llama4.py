"""Llama 4 with routed experts, and with its RoPE in real numbers.

The library runs every expert on every token, most of them on zeros. And it rotates by complex numbers, which
Inductor does not compile.
"""

import sys
from types import MethodType
from typing import Any
from unittest.mock import patch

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
    layer.forward = MethodType(_mixture, layer)


def _mixture(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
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


def give_real_angles(rotary: Any) -> None:
    """For a `Llama4TextRotaryEmbedding`. It then gives the cosines, and after them the sines."""

    def forward(x: Tensor, position_ids: Tensor) -> Tensor:
        angles = position_ids[..., None].float() * rotary.inv_freq.float()  # [rows, tokens, pairs]
        return torch.cat([angles.cos(), angles.sin()], -1) * rotary.attention_scaling

    rotary.forward = forward


def take_real_angles(attention: Any) -> None:
    """For a `Llama4TextAttention`."""
    own = attention.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        with patch.object(sys.modules[type(attention).__module__], "apply_rotary_emb", _rotate):
            return own(*args, **kwargs)

    attention.forward = forward


def _rotate(query: Tensor, key: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = table[:, :, None].chunk(2, -1)

    def rotated(x: Tensor) -> Tensor:
        real, imaginary = x.float().unflatten(-1, (-1, 2)).unbind(-1)  # [rows, tokens, heads, pairs]
        pairs = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)
        return pairs.flatten(-2).to(x.dtype)

    return rotated(query), rotated(key)
