"""Small mixtures: the built-in one, and one of a user's own whose routing a test can force."""

import torch
import torch.nn.functional as F
from torch import nn

import hyperlaunch
from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.models import llama
from tests.layouts import SMALL, Case, small_llama

SOFTMAX = {"num_experts": 4, "expert_dim": 8}
SIGMOID = {**SOFTMAX, "num_experts": 8, "router": "sigmoid", "num_shared_experts": 1}
DEEPSEEK = SIGMOID | {"num_expert_groups": 4, "groups_per_token": 2, "experts_per_token": 3}
DEEPSEEK |= {"kv_rank": 8, "query_rank": 8, "rope_dim": 4, "num_kv_heads": 4, "num_dense_layers": 1}


def built_in(keys=None, shape=SIGMOID, **options):
    plan = llama.parallel_plan(ModelConfig(**SMALL | shape))
    return Case(keys or {}, small_llama, shape, plan, **options)


def ep(mode="all_gather", size=2, **keys):
    return {"ep": {"size": size, "mode": mode}, **keys}


class Layer(nn.Module):
    def __init__(self, num_experts, choices, favoured, activation):
        super().__init__()
        self.choices, self.activation = choices, activation
        self.router = nn.Linear(16, num_experts, bias=False)
        self.gate_up = nn.Parameter(0.2 * torch.randn(num_experts, 8 if activation == "relu2" else 16, 16))
        self.down = nn.Parameter(0.2 * torch.randn(num_experts, 16, 8))
        self.register_buffer("favour", 1e4 * torch.isin(torch.arange(num_experts), torch.tensor(favoured)))

    def forward(self, x):
        logits = self.router(x)
        indices = (logits + self.favour).topk(self.choices).indices
        weights = logits.softmax(-1).gather(-1, indices)
        return x + hyperlaunch.routed_experts(
            x, indices, weights, self.gate_up, self.down, activation=self.activation, logits=logits
        )


class Own(nn.Module):
    """The `favoured` experts get every token."""

    def __init__(self, num_experts=4, choices=2, favoured=(), activation="silu"):
        super().__init__()
        self.embed = nn.Embedding(257, 16)
        self.layers = nn.ModuleList(Layer(num_experts, choices, list(favoured), activation) for _ in range(2))
        self.head = nn.Linear(16, 257, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Wayward(Layer):
    """Each token names one expert twice, and some choices name none."""

    def forward(self, x):
        weights, indices = self.router(x).softmax(-1).topk(3)
        indices = torch.cat([indices[..., :1], indices[..., :2]], -1).where(weights > 0.15, -1)
        return x + hyperlaunch.routed_experts(x, indices, weights, self.gate_up, self.down)


def with_layers(kind, **shape):
    model = Own(**shape)
    for layer in model.layers:
        layer.__class__ = kind
    return model


def own(keys=None, **shape):
    return Case(keys or {}, Own, shape, {})


def dense_formula(x, indices, weights, experts):
    """Every expert on every token, with adapters merged. It shares no code with the product."""
    gate_up, down = (
        weight + experts.lora_scale * factors[1] @ factors[0] if factors else weight
        for weight, *factors in (experts.gate_up, experts.down)
    )
    features = torch.einsum("tw,ehw->teh", x, gate_up)
    features = features if experts.gate_up_bias is None else features + experts.gate_up_bias
    is_gelu, alpha, limit, shift, is_interleaved, has_gate = experts.activation
    gate, up = (features[..., ::2], features[..., 1::2]) if is_interleaved else features.chunk(2, -1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + shift
    opened = F.gelu(gate, approximate="tanh") if is_gelu else gate * (alpha * gate).sigmoid()
    hidden = opened * up if has_gate else features.clamp(min=0) ** 2
    shares = ((indices[..., None] == torch.arange(len(down))) * weights[..., None]).sum(1)
    return torch.einsum("teh,ewh,te->tw", hidden, down, shares)
