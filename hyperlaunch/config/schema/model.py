"""The keys that choose a model, and the part of it that trains."""

import math
from dataclasses import dataclass
from typing import Any

from hyperlaunch.config.schema.keys import OnResume, Section, key
from hyperlaunch.errors import InputError

# For each kind of RoPE scaling, the keys that it reads.
ROPE_KEYS = {
    "llama3": ("rope_factor", "rope_low_freq_factor", "rope_high_freq_factor", "rope_original_len"),
    "yarn": ("rope_factor", "rope_original_len"),
    "linear": ("rope_factor",),
}
LINEAR_LAYERS = "linear_layers"
_SCALING_KEYS = ("rope_scaling", *ROPE_KEYS["llama3"])
_SIGMOID_KEYS = ("num_expert_groups", "groups_per_token", "routed_scale", "num_shared_experts")
_EXPERT_KEYS = ("experts_per_token", "expert_dim", "num_dense_layers", "router", *_SIGMOID_KEYS)
_LLAMA_KEYS = (
    *("num_experts", *_EXPERT_KEYS, "kv_rank", "query_rank", "rope_dim"),
    *("num_heads", "num_kv_heads", "head_dim", "qkv_bias", "qk_norm", "padding_idx"),
    *("rope_theta", *_SCALING_KEYS),
)
SHAPE_KEYS = (
    "kind",
    "vocab_size",
    "dim",
    "num_layers",
    "ffn_dim",
    "norm_eps",
    "tie_embeddings",
    *_LLAMA_KEYS,
)


@dataclass(frozen=True)
class ModelConfig(Section):
    prefix = "model"
    on_resume = OnResume.REFUSE
    pretrained: str | None = key(
        None, "A Hugging Face folder or hub id. Its config replaces the shape.", or_name=True
    )
    revision: str | None = key(
        None, "The branch, tag or commit of a hub id. null: main. A run stays at the commit it started from."
    )
    target: str | None = key(
        None, "Your own model: a class or function, as module.Name, that gives an nn.Module.", name="_target_"
    )
    args: dict[str, Any] = key(
        {}, "Keyword arguments for model._target_, or fields of a transformers model's config."
    )
    freeze: tuple[str, ...] = key((), "Patterns of parameters or modules that do not train.")
    train_vision: bool = key(
        False, "Train the tower that reads pictures as the rest of the model trains: whole, or with LoRA."
    )
    quantize: str | None = key(
        None,
        "Hold the blocks' frozen matrices in 4 or 8 bits, as QLoRA does. null: not.",
        choices=("nf4", "int8"),
    )
    kind: str = key("llama", "The built-in architecture. shift has no attention.", choices=("llama", "shift"))
    vocab_size: int = key(256, "Rows of the embedding.", minimum=1)
    dim: int = key(128, "The width of the residual stream.", minimum=1)
    num_layers: int = key(4, "Repeated blocks.", minimum=1)
    num_heads: int = key(4, "Query heads.", minimum=1)
    num_kv_heads: int = key(2, "Key and value heads.", minimum=1)
    head_dim: int | None = key(None, "The width of a head. null: dim / num_heads.", minimum=2)
    ffn_dim: int | None = key(None, "The width of the MLP. null: 8/3 of dim, rounded up to 64.", minimum=1)
    norm_eps: float = key(1e-5, "Added under the root of RMSNorm.", above=0)
    tie_embeddings: bool = key(False, "Use the embedding as the output layer.")
    qkv_bias: bool = key(False, "Give the query, key and value projections a bias, as Qwen 2 does.")
    qk_norm: bool = key(False, "Normalize each query and key head, as Qwen 3 does.")
    padding_idx: int | None = key(None, "A token whose embedding gets no gradient from lookups.", minimum=0)
    rope_theta: float = key(10000.0, "The base of the rotary frequencies.", above=0)
    rope_factor: float = key(1.0, "How much RoPE's waves stretch for a longer context. 1: not.", minimum=1)
    rope_scaling: str = key(
        "llama3", "Which waves stretch: the long ones, or with linear all.", choices=tuple(ROPE_KEYS)
    )
    rope_low_freq_factor: float = key(1.0, "Waves with fewer turns in rope_original_len stretch.", above=0)
    rope_high_freq_factor: float = key(4.0, "Waves with more turns in rope_original_len stay.", above=0)
    rope_original_len: int = key(8192, "The context length before scaling.", minimum=1)
    kv_rank: int | None = key(
        None, "Latent attention, as in DeepSeek-V3: the width that keys and values come from.", minimum=1
    )
    query_rank: int | None = key(
        None, "With kv_rank, the width that queries come from. null: dim.", minimum=1
    )
    rope_dim: int = key(
        64, "With kv_rank, the rotary features that a head has beside its head_dim.", minimum=2
    )
    num_experts: int = key(0, "Routed experts in place of a block's MLP. 0: the model is dense.", minimum=0)
    experts_per_token: int = key(2, "The routed experts that each token goes to.", minimum=1)
    expert_dim: int | None = key(None, "The width of an expert. null: that of the MLP.", minimum=1)
    num_dense_layers: int = key(0, "The first blocks, which keep their one MLP.", minimum=0)
    router: str = key(
        "softmax",
        "How experts are scored. sigmoid has a bias for moe.bias_rate, and takes the four keys below.",
        choices=("softmax", "sigmoid"),
    )
    num_shared_experts: int = key(0, "Experts that every token goes to.", minimum=0)
    num_expert_groups: int = key(
        1, "Equal groups of experts, of which a token uses only the best.", minimum=1
    )
    groups_per_token: int = key(1, "How many groups a token may use.", minimum=1)
    routed_scale: float = key(1.0, "The sum of a token's weights for its routed experts.", above=0)

    @property
    def is_builtin(self) -> bool:
        """Whether the shape keys describe the model."""
        return self.pretrained is None and self.target is None

    @property
    def has_attention(self) -> bool:
        return self.kind == "llama"

    @property
    def head_width(self) -> int:
        return self.head_dim or self.dim // self.num_heads

    @property
    def ffn_width(self) -> int:
        return self.ffn_dim or math.ceil(self.dim / 24) * 64

    @property
    def expert_width(self) -> int:
        return self.expert_dim or self.ffn_width

    @property
    def rotary_width(self) -> int:
        return self.rope_dim if self.kv_rank else self.head_width

    def check(self) -> None:
        for name, value in (("pretrained", self.pretrained), ("_target_", self.target)):
            if value is not None and not value.strip():
                raise InputError(f"model.{name} is empty. Name a model, or use null.")
        if self.revision is not None and not self.revision.strip():
            raise InputError("model.revision is empty. Name a branch, a tag or a commit, or use null.")
        if self.pretrained is None:
            self.refuse_unused(("revision",), "model.pretrained=null", "Use model.revision=null")
        if self.args and self.is_builtin:
            raise InputError(
                "model.args needs model._target_ or model.pretrained. Set one, or remove model.args."
            )
        if self.has_attention:
            self._check_llama()
            self._check_latent_attention()
            self._check_experts()
        else:
            self.refuse_unused(_LLAMA_KEYS, f"model.kind={self.kind}")

    def _check_latent_attention(self) -> None:
        if self.kv_rank is None:
            self.refuse_unused(("query_rank", "rope_dim"), "model.kv_rank=null")
            return
        self.refuse_unused(("qkv_bias", "qk_norm"), f"model.kv_rank={self.kv_rank}")
        if self.num_kv_heads != self.num_heads or self.rope_dim % 2:
            raise InputError(
                f"model.kv_rank={self.kv_rank} gives each head its own key, and RoPE turns pairs. Use "
                f"model.num_kv_heads={self.num_heads} and an even model.rope_dim."
            )

    def _check_experts(self) -> None:
        if not self.num_experts:
            self.refuse_unused(_EXPERT_KEYS, "model.num_experts=0", "Set that, or remove the key")
            return
        if self.router != "sigmoid":
            self.refuse_unused(_SIGMOID_KEYS, f"model.router={self.router}", "Use model.router=sigmoid")
        if self.num_dense_layers >= self.num_layers:
            raise InputError(
                f"model.num_dense_layers={self.num_dense_layers} leaves no block for the experts. Use less "
                f"than model.num_layers={self.num_layers}."
            )
        groups, (group_size, rest) = self.num_expert_groups, divmod(self.num_experts, self.num_expert_groups)
        if rest or (groups > 1 and group_size < 2) or self.groups_per_token > groups:
            raise InputError(
                f"model.num_expert_groups={groups} must cut model.num_experts={self.num_experts} into equal "
                f"groups of two or more, and be at least model.groups_per_token={self.groups_per_token}. "
                "Change one of them."
            )
        if self.experts_per_token > (most := group_size * self.groups_per_token):
            raise InputError(
                f"model.experts_per_token={self.experts_per_token} is more than the {most} experts that a "
                f"token can choose from. Use {most} or less."
            )

    def _check_llama(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise InputError(
                f"model.num_heads={self.num_heads} does not divide by model.num_kv_heads="
                f"{self.num_kv_heads}. Use a divisor, such as model.num_kv_heads={self.num_heads} or 1."
            )
        if self.head_dim is None and self.dim % (2 * self.num_heads):
            raise InputError(
                f"model.dim={self.dim} does not give model.num_heads={self.num_heads} heads of even width. "
                f"Use a multiple of {2 * self.num_heads}, or set model.head_dim."
            )
        if self.head_width % 2:
            raise InputError(f"model.head_dim={self.head_dim} is odd, and RoPE turns pairs. Use an even one.")
        if self.padding_idx is not None and self.padding_idx >= self.vocab_size:
            raise InputError(
                f"model.padding_idx={self.padding_idx} is no token. Use less than {self.vocab_size}, or null."
            )
        if self.rope_factor == 1:
            self.refuse_unused(_SCALING_KEYS, "model.rope_factor=1")
        unread = [name for name in ROPE_KEYS["llama3"] if name not in ROPE_KEYS[self.rope_scaling]]
        self.refuse_unused(unread, f"model.rope_scaling={self.rope_scaling}")
        if not self.rope_high_freq_factor > self.rope_low_freq_factor:
            raise InputError(
                f"model.rope_high_freq_factor={self.rope_high_freq_factor} is too small. "
                f"Use more than model.rope_low_freq_factor={self.rope_low_freq_factor}."
            )


@dataclass(frozen=True)
class LoraConfig(Section):
    prefix = "lora"
    on_resume = OnResume.REFUSE
    rank: int = key(0, "The rank of the adapters, which freeze the rest of the model. 0: no LoRA.", minimum=0)
    gate_up_rank: int | None = key(
        None, "Another rank for each gate_up_proj, at the same scale. PEFT doubles it for experts.", minimum=1
    )
    alpha: float | None = key(None, "An adapter is scaled by alpha / rank. null: twice the rank.", above=0)
    rank_stabilized: bool = key(False, "Scale by alpha / sqrt(rank) instead, as rsLoRA does.")
    dropout: float | None = key(
        None, "The share of an adapter's input that is dropped in training. null: none.", minimum=0
    )
    targets: tuple[str, ...] = key(
        (),
        "Patterns of the Linear modules to adapt. Empty: all in the repeated blocks, and their experts. "
        f"The entry {LINEAR_LAYERS} stands for those modules without the experts.",
    )
    also_train: tuple[str, ...] = key(
        (), "Patterns of modules that train whole beside the adapters, such as [embed_tokens, lm_head]."
    )
    init_from: str | None = key(
        None,
        "The folder or hub id of a PEFT adapter to go on from. The keys above default to its settings.",
        or_name=True,
    )

    @property
    def alpha_or_default(self) -> float:
        return 2.0 * self.rank if self.alpha is None else self.alpha

    @property
    def scale(self) -> float:
        return self.alpha_or_default / (math.sqrt(self.rank) if self.rank_stabilized else self.rank)

    def check(self) -> None:
        if self.init_from is not None and not self.init_from.strip():
            raise InputError("lora.init_from is empty. Name an adapter's folder, or use null.")
        if self.rank == 0 and self.init_from is None:
            unused = ("gate_up_rank", "alpha", "rank_stabilized", "dropout", "targets", "also_train")
            self.refuse_unused(unused, "lora.rank=0", "Set a rank, such as 16")
        if self.dropout is not None and self.dropout >= 1:
            raise InputError(f"lora.dropout={self.dropout} would drop everything. Use less than 1.")
