"""A tiny random checkpoint for any family of `transformers`, made by shrinking its default config."""

from pathlib import Path
from typing import Any

import torch
import transformers

VOCAB_SIZE = 256
_MOST_PARAMETERS = 20e6
# Each size, and the names that configs have for it.
_SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim lru_width",
    96: "intermediate_size ffn_dim decoder_ffn_dim n_inner dff ffn_hidden_size",
    4: "num_attention_heads num_heads n_head n_heads decoder_attention_heads attention_heads",
    2: "num_key_value_heads",
    16: "head_dim global_head_dim hidden_size_per_layer_input mamba_d_state",
    8: "rotary_dim sliding_window window_size attention_chunk_size mamba_chunk_size",
}
_MIXTURE_SIZES = {
    8: "num_experts num_local_experts n_routed_experts qk_rope_head_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank",
    16: "qk_nope_head_dim v_head_dim",
    2: "num_experts_per_tok n_group",
    1: "topk_group first_k_dense_replace",
}
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "depth")


def tiny_config(family: str) -> Any:
    default = transformers.AutoConfig.for_model(family)
    fields = _shrunk(default.to_dict())
    return type(default)(**fields)


def _shrunk(defaults: dict[str, Any]) -> dict[str, Any]:
    """Only the fields that change, so that the config derives the others again."""
    fields: dict[str, Any] = {}
    is_mixture = bool(defaults.get("num_experts_per_tok"))
    for size, names in (*_SIZES.items(), *(_MIXTURE_SIZES.items() if is_mixture else ())):
        fields |= {name: size for name in names.split() if isinstance(defaults.get(name), int)}
    if defaults.get("num_key_value_heads", 0) == defaults.get("num_attention_heads"):
        fields["num_key_value_heads"] = 4
    if defaults.get("head_dim", 0) is None:
        fields["head_dim"] = 16
    if "qk_rope_head_dim" in fields:  # its config derives the width of the rotary part
        fields.pop("head_dim", None)
    # One layer of each kind, and at least two.
    kinds = list(dict.fromkeys(defaults.get("layer_types") or ()))
    kinds = kinds * 2 if len(kinds) == 1 else kinds
    fields |= {name: len(kinds) or 2 for name in _DEPTHS if isinstance(defaults.get(name), int)}
    if kinds:
        fields["layer_types"] = kinds
    for name, value in defaults.items():
        if isinstance(value, dict) and name.endswith("_config") and "model_type" in value:
            fields[name] = _shrunk(value) | {"model_type": value["model_type"]}
        elif "drop" in name and isinstance(value, float):
            fields[name] = 0.0
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            fields[name] = 0
    return fields


def save_tiny(family: str, folder: Path) -> None:
    """A multimodal family is saved whole. Raises ValueError for one that this cannot stand for."""
    config = tiny_config(family)
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        parameters = dict(auto.from_config(config).named_parameters())
    if sum(parameter.numel() for parameter in parameters.values()) > _MOST_PARAMETERS:
        raise ValueError("its config did not shrink")
    torch.manual_seed(0)
    with_random_weights(auto.from_config(config)).save_pretrained(folder)


@torch.no_grad()
def with_random_weights(model: Any) -> Any:
    for parameter in model.parameters():  # At exactly one or zero, a tensor could be left out unnoticed.
        parameter.add_(0.05 * torch.randn_like(parameter))
    for name, buffer in model.named_buffers():
        if name.endswith(("correction_bias", "expert_bias")):
            buffer.normal_(std=0.05)
    for module in model.modules():  # Gemma 4 leaves the scores' scale to its norms. At one, it is chaotic.
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.mul_(module.head_dim**-0.5)
    return model
