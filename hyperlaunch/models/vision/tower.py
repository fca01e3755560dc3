"""The part of a model that turns a picture into features: its encoder, and what joins that to the text.

Towers read values on the host and have a shape for each picture, so none is captured. The graph engine runs
it beside the step, which gets what `feeds` lists.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from hyperlaunch.data.pictures.processor import is_for_each_token
from hyperlaunch.data.pictures.reader import PictureReader
from hyperlaunch.errors import CannotCapture, InputError
from hyperlaunch.models.multimodal import remove_sound
from hyperlaunch.models.vision.families import family_of
from hyperlaunch.objectives.pictures import BLOCKS, MROPE, features_name, gradient_name
from hyperlaunch.objectives.terms import Row


def construct_with_tower(given: str, config: Any) -> Any:
    """`given` is the key that names the checkpoint."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText

    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.is_encoder_decoder:
        raise InputError(
            f"{given} has the model_type {config.model_type}, which transformers does not run as a causal "
            "model of pictures and text. Name one that it does, or leave the pictures out with "
            "data.allow_dropped=[media]."
        )
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32, trust_remote_code=False)
    remove_sound(model)
    return model


class Tower:
    def __init__(self, model: Any) -> None:
        self.model, self.config, self.family = model, model.config, family_of(model.config)
        paths = {module: path for path, module in model.named_modules()}
        self.text_model = model.get_decoder()
        self._text_paths = tuple(f"{paths[x]}." for x in (self.text_model, model.get_output_embeddings()))
        self.width: int = model.config.get_text_config().hidden_size
        # Qwen3-VL also adds features from within its encoder to the output of the first text layers.
        has_deepstack = self.config.model_type.startswith("qwen3_vl")
        self.num_levels = 1 + (
            len(self.config.vision_config.deepstack_visual_indexes) if has_deepstack else 0
        )
        self._reader: PictureReader | None = None
        self.cache_bytes = 0

    def read_from(self, reader: PictureReader, cache_bytes: int = 0) -> None:
        """Give it the pictures that the numbers in batches stand for."""
        self._reader, self.cache_bytes = reader, cache_bytes

    @property
    def reader(self) -> PictureReader:
        assert self._reader is not None
        return self._reader

    def holds(self, name: str) -> bool:
        """Whether a parameter or a buffer of the model is the tower's."""
        return not name.startswith(self._text_paths)

    def parts(self) -> dict[str, nn.Module]:
        """Its outermost modules, by their paths."""
        found: dict[str, nn.Module] = {}
        for path, module in self.model.named_modules():
            is_apart = not any(each.startswith(f"{path}.") for each in self._text_paths)
            is_inner = path.startswith(tuple(f"{outer}." for outer in found))
            if path and is_apart and self.holds(path) and not is_inner:
                found[path] = module
        return found

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: x for name, x in self.model.named_parameters() if self.holds(name)}

    @cached_property
    def trains(self) -> bool:
        """Ask only once all that is frozen has been frozen."""
        return any(parameter.requires_grad for parameter in self.parameters().values())

    def freeze(self) -> None:
        for parameter in self.parameters().values():
            parameter.requires_grad_(False)

    def eval(self) -> None:
        for part in self.parts().values():
            part.eval()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Meanwhile the model lacks the tower, so that no pattern matches in it."""
        parts = self.parts()
        for path in parts:
            owner, _, attribute = path.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, None)
        try:
            yield
        finally:
            for path, part in parts.items():
                owner, _, attribute = path.rpartition(".")
                setattr(self.model.get_submodule(owner), attribute, part)

    def feeds(self, seq_len: int, dtype: torch.dtype, training: bool) -> dict[str, Row]:
        if self.family is None:
            raise CannotCapture(
                f"The tower of the model_type {self.config.model_type} runs only within the model's own "
                "forward, which can't be captured."
            )
        names = [features_name(level) for level in range(self.num_levels)]
        if training and self.trains:
            names += [gradient_name(name) for name in names]
        feeds = dict.fromkeys(names, Row(dtype, (seq_len, self.width)))
        if self.family.has_mrope:
            feeds[MROPE] = Row(torch.int64, (seq_len, 3))
        if self.family.two_way_layers:
            feeds[BLOCKS] = Row(torch.int64, (seq_len,))
        return feeds

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Any:
        """A model that has the tower alone, with these parameters and buffers, for `encode`."""
        named = (*self.model.named_parameters(), *self.model.named_buffers())
        replaced: dict[int, Any] = {id(x): tensors[name] for name, x in named if self.holds(name)}
        return copy.deepcopy(self.model.base_model, replaced | {id(self.text_model): None})


def encode(body: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """[levels, features, width] for one picture. `inputs` are what the processor has made of it."""
    inputs = {name: x for name, x in inputs.items() if not is_for_each_token(name)}
    output = body.get_image_features(**inputs, return_dict=True)
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    # Each is a tensor or a list of them, with a part for each tile.
    return torch.stack([torch.cat([x.reshape(-1, x.shape[-1]) for x in _listed(each)]) for each in levels])


def _listed(features: Any) -> list[Tensor]:
    return [features] if isinstance(features, Tensor) else list(features)


def without_padding(outputs: dict[str, Any]) -> dict[str, Any]:
    """Gemma 4's processor pads each picture to the most patches."""
    if "image_position_ids" not in outputs:
        return outputs
    count = int((outputs["image_position_ids"] != -1).all(-1).sum())
    return outputs | {name: outputs[name][:, :count] for name in ("pixel_values", "image_position_ids")}
