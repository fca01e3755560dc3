"""The parts of a multimodal `transformers` checkpoint that a run has no use for. An export copies them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

CARRIED = "lora_of_other_parts"  # The module that holds their factors from `lora.init_from`, for the export.


def is_multimodal(hub_config: dict[str, Any] | None) -> bool:
    return hub_config is not None and "text_config" in hub_config


def keep_text_model(model: Any) -> None:
    """Remove the encoders of images and sound, and freeze what joins them to the text model."""
    from transformers import PreTrainedModel

    parts, text_class = dict(model.base_model.named_children()), type(model.config.get_text_config())
    models = {name: part for name, part in parts.items() if isinstance(part, PreTrainedModel)}
    if not is_multimodal(vars(model.config)) or not any(
        type(m.config) is text_class for m in models.values()
    ):
        return  # The class holds the text model alone.
    for name, part in parts.items():
        if name not in models:
            part.requires_grad_(False)
        elif type(part.config) is not text_class:
            setattr(model.base_model, name, None)


def remove_sound(model: Any) -> None:
    for name, _ in list(model.base_model.named_children()):
        if "audio" in name:
            setattr(model.base_model, name, None)


def carried_name(peft_name: str) -> str:
    return f"{CARRIED}.{peft_name.replace('.', '/')}"


def carried_factors(model: nn.Module) -> dict[str, str]:
    """For each such factor, PEFT's name for it."""
    names = (name for name, _ in model.named_buffers() if name.startswith(f"{CARRIED}."))
    return {name: name.removeprefix(f"{CARRIED}.").replace("/", ".") for name in names}


def carry_factors(model: nn.Module, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Give the meta model a buffer for each, so that its checkpoints hold them."""
    if shapes:
        model.add_module(CARRIED, holder := nn.Module())
        for name, shape in shapes.items():
            holder.register_buffer(name.removeprefix(f"{CARRIED}."), torch.empty(shape, device="meta"))


def is_of_another_part(model: Any, name: str) -> bool:
    """Whether a tensor belongs to a whole part that the model lacks, and not merely to a further layer."""
    prefix = f"{model.base_model_prefix}."
    parent = model.base_model if name.startswith(prefix) else model
    return getattr(parent, name.removeprefix(prefix).partition(".")[0], None) is None
