"""Translate between a Hugging Face config.json and the built-in Llama's shape. No torch."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_type_hints

from hyperlaunch.config.schema.model import ROPE_KEYS, ModelConfig
from hyperlaunch.config.values import coerce
from hyperlaunch.errors import InputError
from hyperlaunch.hub.model_files import CONFIG, INDEX, WEIGHTS, read_json, weights_entry

_FIELDS = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
    "padding_idx": "pad_token_id",
}
_SCALING_FIELDS = {
    "rope_factor": "factor",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_original_len": "original_max_position_embeddings",
}
# What `transformers` assumes for a field that the file leaves out.
_DEFAULTS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "pad_token_id": None, "head_dim": None}
_QWEN_DEFAULTS = {
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "max_position_embeddings": 32768,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": {**_QWEN_DEFAULTS, "head_dim": 128},
}
# Fields that change the maths, and the values at which they do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False, None),
    "mlp_bias": (False, None),
    "attention_dropout": (0, None),
    "partial_rotary_factor": (1, None),
    "rope_interleaved": (False, None),
    **dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim"), (None,)),  # These six are YaRN's.
    "beta_fast": (32, None),
    "beta_slow": (1, None),
    "truncate": (True,),
    "is_causal": (True, None),
    "per_layer_config": ({}, None),
    "configuration_files": ([], None),  # `transformers` reads one of these in place of config.json.
}
_READ_FORMATS = ("bitsandbytes", "fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors (float-quantized)")


class _NotBuiltIn(Exception):
    """The built-in Llama would compute something else. The message names the field that says so."""


def read_config(folder: Path) -> dict[str, Any]:
    """config.json, unless it asks for something that no way of building the model gives."""
    content = read_json(folder / CONFIG)
    _refuse_unread_format(stored_quantization(folder), folder)
    for part in (content, content.get("text_config")):
        if isinstance(part, dict):
            part.pop("quantization_config", None)
    if (weights := content.pop("transformers_weights", None)) not in (None, weights_entry(folder)):
        raise InputError(
            f"{folder / CONFIG} names {weights} in transformers_weights, and only {WEIGHTS} or {INDEX} is "
            "read. Give the file that name, and remove the field."
        )
    return content


def stored_quantization(folder: Path) -> dict[str, Any]:
    """The `quantization_config`, which is empty for plain weights."""
    content = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    parts = [part for part in (content, content.get("text_config")) if isinstance(part, dict)]
    settings: dict[str, Any] = next(filter(None, (part.get("quantization_config") for part in parts)), {})
    return settings if isinstance(settings, dict) else {"quant_method": settings}


def _refuse_unread_format(settings: dict[str, Any], folder: Path) -> None:
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        # A transform has rotated the weights, and a server must rotate their inputs too.
        method += " (transformed)" if settings.get("transform_config") else f" ({settings.get('format')})"
    if settings and method not in _READ_FORMATS:
        raise InputError(
            f"{folder / CONFIG} has a quantization_config of {method}, and only FP8, MXFP4 and bitsandbytes "
            "are read. Use the model's unquantized weights."
        )


def builtin_shape(config: ModelConfig, folder: Path | None, seq_len: int) -> ModelConfig | None:
    """The built-in shape that computes the model, on sequences of up to `seq_len`.

    None if it takes the code of the user or of `transformers`. `folder` is that of `model.pretrained`.
    """
    if config.target is not None:
        return None
    if folder is None:
        return config
    content, reason = read_config(folder), "model.args is set"
    try:
        if not config.args:
            return _shape(content, seq_len)
    except _NotBuiltIn as error:
        reason = str(error)
    except InputError as error:
        raise InputError(f"{folder / CONFIG}: {error}") from None
    if find_spec("transformers") is None:
        raise InputError(
            f"model.pretrained={config.pretrained} needs the code of transformers, since {reason}. "
            "Install it with pip install 'hyperlaunch[transformers]'."
        )
    return None


def _shape(content: dict[str, Any], seq_len: int) -> ModelConfig:
    family = content.get("model_type")
    if not isinstance(family, str):
        raise InputError("model_type is missing. Add it, or name your own class in model._target_.")
    if family not in FAMILIES:
        raise _NotBuiltIn(f"it has model_type={json.dumps(family)}")
    content = {**_DEFAULTS, **FAMILIES[family], **content}
    if content.get("num_key_value_heads") is None:
        content["num_key_value_heads"] = content.get("num_attention_heads")
    rope = coerce(
        content.get("rope_scaling") or content.get("rope_parameters"), dict[str, Any], "rope_scaling"
    )
    for part in (content, rope):
        for name, values in _NEUTRAL.items():
            if name in part and part[name] not in values:
                raise _NotBuiltIn(f"it has {name}={json.dumps(part[name])}")

    shape = _take(content, _FIELDS) | _rope_shape(content, rope)
    if shape["padding_idx"] is not None and -shape["vocab_size"] <= shape["padding_idx"] < 0:
        shape["padding_idx"] += shape["vocab_size"]
    window = _window(content, shape["num_layers"])
    if window is not None and window < seq_len:
        raise _NotBuiltIn(f"its sliding_window={window} is shorter than train.seq_len={seq_len}")
    return ModelConfig(**shape, qkv_bias=family == "qwen2", qk_norm=family == "qwen3")


def _rope_shape(content: dict[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    """A field may stand at the top of the config and in `rope`. The same one wins as in `transformers`."""
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    is_known = rope_type == "default" or (rope_type in tuple(ROPE_KEYS) and rope.get("factor", 1) is not None)
    if not is_known or any(isinstance(value, dict) for value in rope.values()):
        raise _NotBuiltIn(f"it has the RoPE scaling {json.dumps(rope)}")
    shape = _take({"rope_theta": 10000.0, **content, **rope}, {"rope_theta": "rope_theta"})
    if rope_type == "default" or rope.get("factor") == 1:
        return shape
    field = _SCALING_FIELDS["rope_original_len"]
    original_len = content.get(field, rope.get(field, content["max_position_embeddings"]))
    fields = {name: _SCALING_FIELDS[name] for name in ROPE_KEYS[rope_type]}
    return shape | _take({**rope, field: original_len}, fields) | {"rope_scaling": rope_type}


def _take(content: dict[str, Any], fields: dict[str, str]) -> dict[str, Any]:
    kinds = get_type_hints(ModelConfig)
    if missing := [field for field in fields.values() if field not in content]:
        raise InputError(f"{missing[0]} is missing. Add it, or download the file again.")
    return {name: coerce(content[field], kinds[name], field) for name, field in fields.items()}


def _window(content: dict[str, Any], num_layers: int) -> int | None:
    """How far back the layers that have a sliding window see."""
    family, kinds = content["model_type"], coerce(content.get("layer_types"), tuple[str, ...], "layer_types")
    if other := set(kinds) - {"full_attention", "sliding_attention"}:
        raise _NotBuiltIn(f"it has {min(other)} in layer_types")
    slides = family == "mistral" and (not kinds or "sliding_attention" in kinds)
    if family.startswith("qwen") and content.get("use_sliding_window"):
        first = coerce(content["max_window_layers"], int, "max_window_layers")
        slides = "sliding_attention" in kinds if kinds else first < num_layers
    return coerce(content["sliding_window"], int | None, "sliding_window") if slides else None


def write_shape(shape: ModelConfig, seq_len: int) -> dict[str, Any] | None:
    """The config.json of a built-in shape, or None if no family in `transformers` has that shape."""
    if not shape.has_attention or (shape.qkv_bias and shape.qk_norm and not shape.num_experts):
        return None
    if (sparse := _sparse_fields(shape)) is None:
        return None
    family = "qwen2" if shape.qkv_bias else "qwen3" if shape.qk_norm else "llama"
    if family == "llama" and shape.dim % shape.num_heads:
        family = "mistral"  # The same maths, without LlamaConfig's rule on the width.
    content = {field: getattr(shape, name) for name, field in _FIELDS.items()}
    content |= {
        "model_type": family,
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "head_dim": shape.head_width,
        "intermediate_size": shape.ffn_width,
        "hidden_act": "silu",
        "sliding_window": None,
        "bos_token_id": None,
        "eos_token_id": None,
        "max_position_embeddings": seq_len,
        "rope_theta": shape.rope_theta,
    }
    if shape.rope_factor != 1:
        scaling = {_SCALING_FIELDS[name]: getattr(shape, name) for name in ROPE_KEYS[shape.rope_scaling]}
        content["rope_scaling"] = {"rope_type": shape.rope_scaling, **scaling}
        content["max_position_embeddings"] = max(seq_len, int(shape.rope_original_len * shape.rope_factor))
    return content | sparse


def _sparse_fields(shape: ModelConfig) -> dict[str, Any] | None:
    """Those that experts and latent attention add or change. None if no family has that combination."""
    if not shape.num_experts:
        return None if shape.kv_rank else {}
    fields: dict[str, Any] = {"num_experts_per_tok": shape.experts_per_token}
    widths = {"moe_intermediate_size": shape.expert_width, "norm_topk_prob": True}
    if shape.router == "sigmoid" and shape.num_shared_experts:
        name = "DeepseekV3" if shape.kv_rank else "Glm4Moe"
        fields |= widths | {
            "model_type": "deepseek_v3" if shape.kv_rank else "glm4_moe",
            "n_routed_experts": shape.num_experts,
            "n_shared_experts": shape.num_shared_experts,
            "first_k_dense_replace": shape.num_dense_layers,
            "n_group": shape.num_expert_groups,
            "topk_group": shape.groups_per_token,
            "routed_scaling_factor": shape.routed_scale,
            "num_nextn_predict_layers": 0,
        }
        fields |= (
            _latent_fields(shape)
            if shape.kv_rank
            else {
                "attention_bias": shape.qkv_bias,
                "use_qk_norm": shape.qk_norm,
                "partial_rotary_factor": 1.0,
            }
        )
    elif shape.router == "sigmoid" or shape.kv_rank or shape.qkv_bias:
        return None
    elif shape.qk_norm:
        name, dense = "Qwen3Moe", list(range(shape.num_dense_layers))
        fields |= widths | {
            "model_type": "qwen3_moe",
            "num_experts": shape.num_experts,
            "mlp_only_layers": dense,
        }
    elif shape.num_dense_layers:
        return None
    else:
        name = "Mixtral"
        fields |= {
            "model_type": "mixtral",
            "num_local_experts": shape.num_experts,
            "intermediate_size": shape.expert_width,
        }
    return fields | {"architectures": [f"{name}ForCausalLM"]}


def _latent_fields(shape: ModelConfig) -> dict[str, Any]:
    return {
        "kv_lora_rank": shape.kv_rank,
        "q_lora_rank": shape.query_rank,
        "qk_nope_head_dim": shape.head_width,
        "v_head_dim": shape.head_width,
        "qk_rope_head_dim": shape.rope_dim,
        "head_dim": shape.rope_dim,
        "rope_interleave": False,
    }
