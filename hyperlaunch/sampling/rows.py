"""A batch of texts that a model continues, one token at a time: with a cache, or without."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch.data.pictures.reader import process_pictures
from hyperlaunch.distributed.device import upload
from hyperlaunch.models.vision.forward import picture_arguments, text_around
from hyperlaunch.models.vision.tower import Tower
from hyperlaunch.nn.logits import call_for_logits, logits_in
from hyperlaunch.sampling.sampler import Request


class Rows(Protocol):
    """It begins with a row for each prompt."""

    logits: Tensor  # [rows, vocabulary], for each row's next token

    def select(self, rows: Tensor) -> None:
        """Go on with these rows. One that is named several times is repeated."""

    def append(self, tokens: Tensor) -> None:
        """Give each row its next token."""


def takes_padding(model: nn.Module) -> bool:
    """Whether `CachedRows` may have prompts of several lengths. Others count positions from the padding."""
    return "position_ids" in inspect.signature(type(model).forward).parameters


class CachedRows:
    """For a model of `transformers`. The prompts are padded on the left, as `generate` has them."""

    logits: Tensor

    def __init__(self, model: Any, requests: Sequence[Request], tower: Tower | None) -> None:
        from hyperlaunch.sampling.cache import new_cache

        self._model = model
        self._cache: Any = new_cache(model.config)
        self._accepted = inspect.signature(type(model).forward).parameters
        device = model.get_input_embeddings().weight.device
        lengths = np.array([len(request.prompt_ids) for request in requests])
        is_real = np.arange(lengths.max()) >= (lengths.max() - lengths)[:, None]  # [rows, tokens]
        ids = np.zeros(is_real.shape, np.int64)
        ids[is_real] = np.concatenate([request.prompt_ids for request in requests])

        tokens, mask = (upload(torch.from_numpy(x), device) for x in (ids, is_real.astype(np.int64)))
        self._mask = None if is_real.all() else mask
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        self._position = positions[:, -1:]  # of each row's last token
        if not any(request.pictures for request in requests):
            self._run(tokens, positions)
            return
        assert tower is not None
        pictures = _pictures(tower, requests, ids, model.get_input_embeddings().weight)
        if hasattr(model.base_model, "rope_deltas"):  # M-RoPE: a picture has fewer positions than tokens.
            self._run(tokens, None, **pictures)
            self._position, model.base_model.rope_deltas = self._position + model.base_model.rope_deltas, None
        else:
            self._run(tokens, positions, **pictures)

    def select(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self.logits, self._position = self.logits[rows], self._position[rows]
        self._mask = None if self._mask is None else self._mask[rows]

    def append(self, tokens: Tensor) -> None:
        self._position = self._position + 1
        self._mask = None if self._mask is None else F.pad(self._mask, (0, 1), value=1)
        self._run(tokens[:, None], self._position)

    def _run(self, tokens: Tensor, positions: Tensor | None, **pictures: Tensor) -> None:
        optional = {"position_ids": positions, "logits_to_keep": 1, "attention_mask": self._mask}
        arguments = {name: value for name, value in optional.items() if name in self._accepted}
        output = type(self._model).forward(
            self._model, input_ids=tokens, cache=self._cache, use_cache=True, **arguments, **pictures
        )
        self.logits = output.logits[:, -1]


class UncachedRows:
    """For any model from tokens to logits. Each token runs the whole rows again, which have one length."""

    def __init__(self, model: nn.Module, requests: Sequence[Request], device: torch.device) -> None:
        self._model = model
        self._tokens = upload(torch.tensor([list(request.prompt_ids) for request in requests]), device)
        self.logits = call_for_logits(model, self._last_logits)

    def select(self, rows: Tensor) -> None:
        self.logits, self._tokens = self.logits[rows], self._tokens[rows]

    def append(self, tokens: Tensor) -> None:
        self._tokens = torch.cat([self._tokens, tokens[:, None]], 1)
        self.logits = call_for_logits(self._model, self._last_logits)

    def _last_logits(self, with_targets: bool) -> Tensor:
        output = self._model(self._tokens, **{"targets": self._tokens} if with_targets else {})
        return logits_in(self._model, output, self._tokens.shape)[:, -1].clone()


def _pictures(tower: Tower, requests: Sequence[Request], ids: np.ndarray, like: Tensor) -> dict[str, Tensor]:
    """The model takes the features of all rows in their order, so the processor is given them as one text."""
    pictures, reader = [picture for request in requests for picture in request.pictures], tower.reader
    outputs = process_pictures(reader.gallery.spec, pictures, text_around(tower, len(pictures)))
    arguments = picture_arguments(tower, outputs, ids == reader.processor.feature_id, pictures[0].record)
    return {
        name: x.to(like.device, like.dtype if x.is_floating_point() else None)
        for name, x in arguments.items()
    }
