"""A second instance of the run's model, for sampling. Its tensors have the same names, and no memory yet."""

import copy
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from hyperlaunch.config.job import ModelSpec
from hyperlaunch.models.build import build_model
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.lora import add_lora
from hyperlaunch.models.token_rows import TokenRows, with_token_rows


def has_cache(model: BuiltModel) -> bool:
    """Whether a class of `transformers` computes it, and keeps all of its past in the library's cache."""
    if model.shape is not None:
        return model.hub_config is not None and find_spec("transformers") is not None
    own: Any = next(kind for kind in type(model.module).__mro__ if not _is_wrapper(kind))
    if not own.__module__.startswith("transformers.") or not own.can_generate():
        return False
    return bool(own._supports_default_dynamic_cache())


def _is_wrapper(kind: type) -> bool:
    """FSDP2 gives a module a class of its own."""
    return kind.__module__.startswith("torch.distributed")


def library_config(model: BuiltModel) -> Any:
    """For a model that `has_cache`."""
    from transformers import AutoConfig

    if model.shape is None:
        return model.module.config
    return AutoConfig.for_model(**copy.deepcopy(model.hub_config or {}))


def build_twin(spec: ModelSpec, model: BuiltModel) -> nn.Module:
    """It has the adapters, but not the trained rows of tokens, which must be added to its tables."""
    if model.shape is None or not has_cache(model):
        return with_token_rows(build_model(spec, weights=False), TokenRows()).module.eval()
    from transformers import AutoModelForCausalLM

    config = library_config(model)
    with torch.device("meta"):
        twin: Any = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    twin.model.rotary_emb = type(twin.model.rotary_emb)(config)  # The only tensors that the run lacks.
    if model.lora.rank:
        add_lora(twin, model.lora)
    return twin.eval()
