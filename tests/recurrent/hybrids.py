"""Tiny hybrid models: of `transformers`, each with the structure of a published one, and a user's own."""

import torch
import torch.nn.functional as F
from torch import nn

import hyperlaunch

VOCAB_SIZE = 257
_COMMON = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "num_hidden_layers": 2}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2}
_DENSE = _ATTENTION | {"intermediate_size": 48}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}
_QWEN = _DELTA_NET | {"head_dim": 16, "rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED = {"shared_expert_intermediate_size": 16}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 64}
_CONVOLUTIONS = _DENSE | {"layer_types": ["conv", "full_attention"]}
FIELDS = {
    "qwen3_5_text": _DENSE | _QWEN,
    "qwen3_5_moe_text": _ATTENTION | _QWEN | _EXPERTS | _SHARED,
    "qwen3_next": _DENSE | _QWEN | _EXPERTS | _SHARED | {"rope_parameters": _ROPE},
    "nemotron_h": _DENSE
    | {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M-*E",
        "head_dim": 8,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "n_groups": 4,
        "ssm_state_size": 16,
        "chunk_size": 64,
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
    },
    "granitemoehybrid": _DENSE
    | _MAMBA
    | {
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
        "num_local_experts": 4,
        "shared_intermediate_size": 16,
        "residual_multiplier": 0.22,
        "embedding_multiplier": 12.0,
        "logits_scaling": 6.0,
        "attention_multiplier": 0.125,
        "tie_word_embeddings": True,
    },
    "lfm2": _CONVOLUTIONS | {"block_auto_adjust_ff_dim": False},
    "falcon_h1": _DENSE
    | _MAMBA
    | {
        "mamba_d_ssm": 48,
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
        "ssm_multipliers": [0.35, 0.25, 0.7, 0.5, 0.9],
        "ssm_in_multiplier": 1.25,
        "key_multiplier": 0.4,
    },
    "lfm2_moe": _CONVOLUTIONS | _EXPERTS | {"num_dense_layers": 1},
    "mamba2": {"num_heads": 8, "head_dim": 8, "state_size": 16, "n_groups": 2, "chunk_size": 64},
    "bamba": _DENSE | _MAMBA | {"attn_layer_indices": [1]},
    "zamba2": _DENSE | {"layers_block_type": ["mamba", "hybrid"], "mamba_d_state": 16, "chunk_size": 64},
    "olmo_hybrid": _DENSE | _DELTA_NET,
}
MIXTURES = ("qwen3_5_moe_text", "qwen3_next", "nemotron_h", "granitemoehybrid", "lfm2_moe")


def hybrid(family, **fields):
    import transformers  # `make gpu-check` trains OwnHybrid, on a machine that need not have it.

    config = transformers.AutoConfig.for_model(family, **_COMMON | FIELDS[family] | fields)
    return transformers.AutoModelForCausalLM.from_config(config)


def save_hybrid(family, folder, **fields):
    """Its state fades slowly, so that one which is lost at a chunk's end, or kept too long, shows."""
    torch.manual_seed(0)
    model = hybrid(family, **fields)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-5.0, -1.0)
            elif name.endswith("dt_bias"):
                parameter.normal_(0.0, 0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.3 if ".conv" in name else 0.1)
    model.save_pretrained(folder)


class DeltaBlock(nn.Module):
    def __init__(self, width, heads, groups):
        super().__init__()
        self.sizes = [8 * groups, 8 * groups, 4 * heads]
        self.qkv, self.gates = nn.Linear(width, sum(self.sizes)), nn.Linear(width, 2 * heads)
        self.taps = nn.Parameter(torch.randn(sum(self.sizes), 4))
        self.out = nn.Linear(4 * heads, width)

    def forward(self, x):
        q, k, v = hyperlaunch.causal_conv(self.qkv(x), self.taps, silu=True).split(self.sizes, -1)
        decay, beta = self.gates(x).chunk(2, -1)
        q, k, v = q.unflatten(-1, (-1, 8)), k.unflatten(-1, (-1, 8)), v.unflatten(-1, (-1, 4))
        y = hyperlaunch.gated_delta_rule(q, k, v, F.logsigmoid(decay + 2), beta.sigmoid(), normalize=True)
        return x + self.out(y.flatten(2))


class MambaBlock(nn.Module):
    def __init__(self, width, heads, groups):
        super().__init__()
        self.sizes = [4 * heads, 8 * groups, 8 * groups]
        self.mixed, self.steps = nn.Linear(width, sum(self.sizes)), nn.Linear(width, heads)
        self.taps = nn.Parameter(torch.randn(sum(self.sizes), 3))
        self.shifts, self.rates = nn.Parameter(torch.randn(sum(self.sizes))), nn.Parameter(torch.randn(heads))
        self.out = nn.Linear(4 * heads, width)

    def forward(self, x):
        v, b, c = hyperlaunch.causal_conv(self.mixed(x), self.taps, self.shifts).tanh().split(self.sizes, -1)
        v, b, c = v.unflatten(-1, (-1, 4)), b.unflatten(-1, (-1, 8)), c.unflatten(-1, (-1, 8))
        y = hyperlaunch.ssd_scan(v, 0.1 * self.steps(x).sigmoid(), -self.rates.exp(), b, c)
        return x + self.out(y.flatten(2))


class OwnHybrid(nn.Module):
    def __init__(self, width=16, heads=4, groups=2):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB_SIZE, width)
        self.layers = nn.ModuleList([DeltaBlock(width, heads, groups), MambaBlock(width, heads, groups)])
        self.head = nn.Linear(width, VOCAB_SIZE)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)
