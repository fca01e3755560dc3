"""Build a `transformers` causal model, and make its forward one that can be captured and sharded."""

import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version

from hyperlaunch.errors import InputError, did_you_mean
from hyperlaunch.hub.model_files import CONFIG, weight_files
from hyperlaunch.models.multimodal import is_multimodal, keep_text_model
from hyperlaunch.models.pretrained.config import read_config
from hyperlaunch.models.pretrained.tensors import TensorFiles
from hyperlaunch.models.rewrites.gemma3n import without_clipping
from hyperlaunch.models.rewrites.llama4 import give_real_angles, route_experts, take_real_angles
from hyperlaunch.models.rewrites.rope import rotate_by_document
from hyperlaunch.models.rewrites.timm_towers import without_timm_towers

# These attend in both directions too, and nothing in the library marks them as encoders.
_BIDIRECTIONAL = ("bert-generation", "cpmant", "diffusion_gemma", "paligemma", "pi0", "pi05", "xlnet")
_REWRITES = {  # by a module's class
    "Gemma3nTextAltUp": without_clipping,
    "Llama4TextMoe": route_experts,
    "Llama4TextRotaryEmbedding": give_real_angles,
    "Llama4TextAttention": take_real_angles,
}

_TIES = "tie_word_embeddings"
OLDEST_TRANSFORMERS = "5.27.0"


def is_transformers_class(target: Any) -> bool:
    library = sys.modules.get("transformers")
    if library is None or not isinstance(target, type):
        return False
    return target is library.AutoModelForCausalLM or issubclass(target, library.PreTrainedModel)


def configure(target: Any, args: dict[str, Any], folder: Path | None) -> Any:
    """The model's config. `args` are fields of it, on top of the folder's config.json if there is one."""
    from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, __version__

    if Version(__version__) < Version(OLDEST_TRANSFORMERS):  # It may have been installed without our extra.
        raise InputError(
            f"transformers {__version__} is too old: it fails on some models, or has known holes in its "
            f"security. Run: pip install 'transformers>={OLDEST_TRANSFORMERS}'"
        )
    args, automatic = dict(args), target is AutoModelForCausalLM
    if folder is not None:
        if (family := read_config(folder).get("model_type")) not in CONFIG_MAPPING:
            raise InputError(
                f"{folder / CONFIG}: transformers {__version__} has no model_type {family}. Upgrade "
                "transformers, or name your own class in model._target_. Code that comes with a model is "
                "never run."
            )
        config, make_config = load_config(folder), partial(load_config, folder)
    elif not automatic:
        config, make_config = target.config_class(), target.config_class
    elif "model_type" in args:
        make_config = partial(AutoConfig.for_model, args.pop("model_type"))
        config = make_config()
    else:
        raise InputError("AutoModelForCausalLM needs model.pretrained, or model.args.model_type. Set one.")
    # A config keeps any field that it is given, so a mistyped one would be ignored.
    fields = {*config.to_dict(), *config.attribute_map}
    for name in args:
        if name not in fields:
            hint = did_you_mean(name, fields) or " Remove it."
            raise InputError(f"model.args.{name} is not a field of {type(config).__name__}.{hint}")
    config = make_config(**args)
    vars(config).pop("quantization_config", None)  # Such weights are expanded as they are read.
    return config


def load_config(folder: Path, **changes: Any) -> Any:
    """The folder's config, as `from_pretrained` would follow it."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False, **changes)
    # Mistral Small's file leaves this to a default that ties. The library unties on finding an output layer.
    is_left_out = _TIES not in {*read_config(folder), *changes}
    only_wrapper_ties = getattr(config, _TIES, False) and not getattr(config.get_text_config(), _TIES, True)
    if is_left_out and only_wrapper_ties and not _lacks_output_layer(folder):
        setattr(config, _TIES, False)
    return config


def _lacks_output_layer(folder: Path) -> bool:
    try:
        names = TensorFiles("model.pretrained", weight_files(folder)).shapes
    except InputError:  # A plan downloads no weights.
        return False
    return not any(name.endswith("lm_head.weight") for name in names)


def config_to_export(folder: Path, config: Any) -> dict[str, Any]:
    """The folder's config.json, with only what `model.args` have changed in `config`.

    The library would write other spellings, which its earlier releases and many servers do not read.
    """
    from transformers import AutoConfig

    content = read_config(folder)
    if is_multimodal(whole := config.to_diff_dict()) and not is_multimodal(content):
        content["text_config"] = whole["text_config"]
    return _with_changes(content, AutoConfig.from_pretrained(folder, trust_remote_code=False), config)


def _with_changes(content: dict[str, Any], before: Any, after: Any) -> dict[str, Any]:
    content, old = dict(content), before.to_dict()
    for name, value in after.to_dict().items():
        if value == old.get(name):
            continue
        if isinstance(content.get(name), dict) and hasattr(getattr(after, name, None), "to_dict"):
            content[name] = _with_changes(content[name], getattr(before, name), getattr(after, name))
            continue
        aliases = [
            alias for alias, field in after.attribute_map.items() if field == name and alias in content
        ]
        content |= dict.fromkeys([name, *aliases], value)
        if name == "rope_parameters":
            content = with_older_rope(content)
    return content


def with_older_rope(content: dict[str, Any]) -> dict[str, Any]:
    """A config that also has `rope_parameters` as `transformers` 4 spells them."""
    rope = content.get("rope_parameters") or {}
    if "rope_scaling" in content:  # The file is in that spelling, which would win over the newer one.
        rope = rope.get("full_attention", rope)
    if "rope_theta" not in rope:
        return content
    content = content | {"rope_theta": rope["rope_theta"]}
    if rope.get("rope_type", "default") == "default":
        return {name: value for name, value in content.items() if name != "rope_scaling"}
    return content | {"rope_scaling": rope}


def construct(target: Any, config: Any) -> Any:
    with without_timm_towers():
        if hasattr(target, "from_config"):  # one of the Auto classes
            return target.from_config(config, dtype=torch.float32, trust_remote_code=False)
        return target(config)


def construct_text_model(given: str, config: Any) -> Any:
    """The model of a checkpoint whose class the user did not name. `given` is the key that names it."""
    import transformers

    auto: Any = None
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto = transformers.AutoModelForCausalLM
    elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and is_multimodal(vars(config)):
        auto = transformers.AutoModelForImageTextToText
    # BERT and its kin have a causal class too, but without is_decoder it sees the token to be predicted.
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_like_bert = is_masked or config.model_type in _BIDIRECTIONAL
    is_encoder = is_like_bert and not getattr(config, "is_decoder", False)
    if auto is None or is_encoder or config.is_encoder_decoder:
        raise InputError(
            f"{given} has the model_type {config.model_type}, which transformers does not run as a causal "
            "language model. Name a decoder-only model. An encoder trains with objective=classify or reward."
        )
    model = construct(auto, config)
    keep_text_model(model)
    return model


def prepare(model: Any, seq_len: int) -> None:
    """Turn off the cache, rewrite the parts that need it, and hide the optional arguments.

    Packing restarts the positions that the model counts for itself. That also reaches those which its
    `position_ids` would not.
    """
    config = model.config.get_text_config()
    _check_positions(model, getattr(config, "max_position_embeddings", None), seq_len)
    config.use_cache = False
    for module in model.modules():
        if rewrite := _REWRITES.get(type(module).__name__):
            rewrite(module)
        rotate_by_document(module)
    forward = model.forward
    model.forward = lambda tokens: forward(tokens)


def _check_positions(model: Any, limit: int | None, seq_len: int) -> None:
    """A model that computes its positions takes any length. One with a table would index past its end."""
    if limit is None or seq_len <= limit:
        return
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        # OPT and BART keep two spare rows.
        if re.search("wpe|pos", name) and tensor.dim() == 2 and limit <= len(tensor) <= limit + 2:
            raise InputError(
                f"train.seq_len={seq_len}, and the model has only {limit} positions, in {name}. "
                f"Use train.seq_len={limit} or less."
            )
