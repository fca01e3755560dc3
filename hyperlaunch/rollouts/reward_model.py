"""A trained reward model as a reward function. It lives in the worker, beside the user's functions."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging

from hyperlaunch.data.scored.backbone import Backbone
from hyperlaunch.rollouts.worker import BadResult, still_working
from hyperlaunch.sampling.memory import block_bytes


class RewardModel:
    def __init__(self, folder: str, device: str) -> None:
        logging.disable_progress_bar()
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        dtype = _dtype(AutoConfig.from_pretrained(folder), on_gpu=device.startswith("cuda"))
        model, report = AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
        if missing := report["missing_keys"]:
            raise BadResult(f"has no weights for {min(missing)}. Name a model that was trained as one.")
        self._model = model.to(device).eval()
        model.config.get_text_config().use_cache = False
        self._backbone = Backbone.in_folder(Path(folder))
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._longest = self._backbone.most_tokens or positions

    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        """One answer at a time: nothing is padded, and no score depends on the answers beside it."""
        return [self._score(self._ids(*each)) for each in zip(prompts, completions, strict=True)]

    def _ids(self, prompt: Any, completion: Any) -> list[int]:
        tokenizer = self._tokenizer
        if not isinstance(prompt, str):
            if not tokenizer.chat_template:
                raise BadResult("has no chat template, and the prompt is a chat. Name one that has.")
            text = tokenizer.apply_chat_template([*prompt, *completion], tokenize=False)
            # An encoder's score is read at the token that its tokenizer puts in front.
            return tokenizer(text, add_special_tokens=self._backbone.is_encoder)["input_ids"]
        return tokenizer(prompt + completion)["input_ids"]

    @torch.inference_mode()
    def _score(self, ids: list[int]) -> float:
        if self._longest and len(ids) > self._longest:
            raise BadResult(
                f"takes {self._longest:,} tokens, and the prompt with an answer has {len(ids):,}. Lower "
                "generation.max_tokens, or train.seq_len."
            )
        still_working()
        return self._model(input_ids=torch.tensor([ids], device=self._model.device)).logits[0, 0].item()


@cache  # A plan asks for each layout that it tries.
def reward_model_bytes(folder: Path, num_tokens: int, on_gpu: bool) -> int:
    """Its weights, and a block's activations for one text. This reads only the config."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(config, trust_remote_code=False)
    size = _dtype(config, on_gpu).itemsize
    return model.num_parameters() * size + num_tokens * block_bytes(config.get_text_config(), size)


def _dtype(config: Any, on_gpu: bool) -> torch.dtype:
    return config.dtype if on_gpu and config.dtype else torch.float32
