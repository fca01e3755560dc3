"""The two ways in which a model gets its pictures.

    plainly      one document, and what the processor makes of its pictures, as `transformers` is used
    as features  a captured step: the tower's results stand in the places of the pictures' tokens

The eager engine runs the first, and `verify` holds the second to it.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperlaunch.data.pictures.gallery import NO_PICTURE, PICTURES, pictures_in
from hyperlaunch.data.pictures.processor import Outputs, is_for_each_token
from hyperlaunch.data.pictures.reader import Request
from hyperlaunch.errors import InputError
from hyperlaunch.models.vision.tower import Tower
from hyperlaunch.objectives.pictures import BLOCKS, MROPE, features_name
from hyperlaunch.objectives.terms import Batch


def take_pictures(tower: Tower) -> None:
    """From now on, the model's forward takes its tokens, and a batch's tensors for their pictures."""
    own_forward = partial(type(tower.model).forward, tower.model, use_cache=False)

    def forward(tokens: Tensor, pictures: Batch | None = None) -> Any:
        if pictures is None:
            return own_forward(tokens)
        if PICTURES in pictures:
            return _plainly(tower, own_forward, tokens, pictures[PICTURES])
        return _with_features(tower, own_forward, tokens, pictures)

    tower.model.forward = forward


def request_for(tower: Tower, numbers: np.ndarray) -> Request | None:
    """For the pictures of one document."""
    own = tuple(number for number, _ in pictures_in(numbers))
    return Request(own, text_around(tower, len(own))) if own else None


def text_around(tower: Tower, num_pictures: int) -> str:
    """For the processor. The letters show what it says of the text around the pictures."""
    return "a" + f"{tower.reader.processor.placeholder}a" * num_pictures


def picture_arguments(
    tower: Tower, outputs: Outputs, is_feature: np.ndarray, record: str
) -> dict[str, Tensor]:
    """The model's arguments for [rows, tokens], from what the processor has made of their `text_around`."""
    if "labels" in outputs:
        raise InputError(
            f"The model_type {tower.config.model_type} lets a prompt attend in both directions, which cannot "
            "be trained. Name a model whose text is causal."
        )
    # For each token here, one of the processor's text: the same feature, or the token before the next one.
    ids, flat = outputs.pop("input_ids")[0], is_feature.flatten()
    features = np.append(np.flatnonzero(ids == tower.reader.processor.feature_id), len(ids))
    if len(features) - 1 != flat.sum():
        raise InputError(
            f"{record}: the processor gives these pictures other tokens than it did with the whole chat. "
            "Raise train.seq_len to hold it, or remove the record."
        )
    like = (features[flat.cumsum() - flat] - ~flat).reshape(is_feature.shape)
    accepted = inspect.signature(type(tower.model).forward).parameters.keys() - {"attention_mask"}
    return {
        name: torch.from_numpy(outputs[name][0, like] if is_for_each_token(name) else outputs[name])
        for name in accepted & outputs.keys()
    }


def _plainly(tower: Tower, forward: Callable[..., Any], tokens: Tensor, numbers: Tensor) -> Any:
    (own,) = numbers.cpu().numpy()
    if (request := request_for(tower, own)) is None:
        return forward(tokens)
    record = tower.reader.gallery[request.numbers[0]].record
    dtype = tower.model.get_input_embeddings().weight.dtype
    inputs = picture_arguments(tower, tower.reader.get(request), own[None] != NO_PICTURE, record)
    inputs = {
        name: x.to(tokens.device, dtype if x.is_floating_point() else None) for name, x in inputs.items()
    }
    try:
        return forward(tokens, **inputs)
    finally:
        if hasattr(tower.model.base_model, "rope_deltas"):  # Qwen keeps them for generation.
            tower.model.base_model.rope_deltas = None


def _with_features(tower: Tower, forward: Callable[..., Any], tokens: Tensor, feeds: Batch) -> Any:
    """The model runs as on text, and its text model's arguments are changed on their way in."""
    family = tower.family
    assert family is not None

    def change_arguments(_module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_feature = (tokens == tower.config.image_token_id)[..., None]  # [rows, tokens, 1]
        changed = {"inputs_embeds": feeds[features_name(0)].where(is_feature, kwargs["inputs_embeds"])}
        if family.has_mrope:
            changed["position_ids"] = feeds[MROPE].permute(2, 0, 1)  # [3, rows, tokens]
        if family.two_way_layers:
            windows = {"full_attention": None, "sliding_attention": tower.text_model.config.sliding_window}
            masks = {kind: _two_way_mask(feeds[BLOCKS], windows[kind]) for kind in family.two_way_layers}
            changed["attention_mask"] = kwargs["attention_mask"] | masks
        return args, kwargs | changed

    def add_level(level: int, _module: Any, _args: Any, hidden: Tensor) -> Tensor:
        return hidden + feeds[features_name(level)]  # They are zero outside of pictures.

    with ExitStack() as hooks:
        hooks.enter_context(tower.text_model.register_forward_pre_hook(change_arguments, with_kwargs=True))
        for level, layer in zip(range(1, tower.num_levels), tower.text_model.layers, strict=False):
            hooks.enter_context(layer.register_forward_hook(partial(add_level, level)))
        return forward(tokens)


def _two_way_mask(blocks: Tensor, window: int | None) -> Tensor:
    """[rows, 1, queries, keys]. Capture reads it as a formula, so it is never held."""
    index = torch.arange(blocks.shape[1], device=blocks.device)
    query, key = index[None, None, :, None], index[None, None, None, :]
    of_query, of_key = blocks[:, None, :, None], blocks[:, None, None, :]
    visible = (key <= query) | ((of_query == of_key) & (of_query >= 0))
    return visible if window is None else visible & (key > query - window)
