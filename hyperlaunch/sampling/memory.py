"""The memory that the embedded sampler takes on a rank. It follows from the job and the kind of device.

What is free at the moment plays no part, so a resumed run samples in the batches of an unbroken one.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.generation import GenerationConfig
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.token_rows import rows_of_tables
from hyperlaunch.sampling.twin import has_cache, library_config

SPARE_TOKENS = 64  # A cache grows by so many at a time.
_GIB = 2**30
_STATE_WIDTHS = ("linear_key_head_dim", "ssm_state_size", "mamba_d_state", "state_size")


class SamplerBytes(NamedTuple):
    """Beside the shards and the optimizer's state. On a GPU, all of it is free again during the step."""

    weights: int
    cache: int

    @property
    def total(self) -> int:
        return self.weights + self.cache


def sampler_bytes(
    job: Job, model: BuiltModel, dtype: torch.dtype, world_size: int, gpu_bytes: int | None
) -> SamplerBytes:
    """For `plan`. `gpu_bytes` is the whole memory of a card, and None on CPUs."""
    run = job.recipe
    if run.generation.server is not None:
        return SamplerBytes(0, 0)
    cost, num_prompts, num_answers = BatchCost.of(model, dtype), len(run.eval.prompts), 1
    if run.objective.is_online:
        num_prompts, num_answers = run.train.global_batch_size, run.objective.group_size
    num_prompts = math.ceil(num_prompts / world_size)
    max_tokens = min(run.generation.max_tokens, run.train.seq_len - 1)
    prompt = run.train.seq_len - max_tokens
    every, one = (
        cost.num_bytes(prompts, answers, prompt, max_tokens)
        for prompts, answers in ((num_prompts, num_prompts * num_answers), (1, 1))
    )
    cache = max(min(every, cache_budget(run.generation, gpu_bytes)), one)

    is_whole = world_size == 1 and not run.pass_config.offload.weights
    stays_packed, with_rows = keeps_packed(model, dtype, gpu_bytes), rows_of_tables(model.module)
    embeddings = {id(x.weight) for x in model.module.modules() if isinstance(x, torch.nn.Embedding)}

    def is_shared(name: str, x: torch.Tensor) -> bool:
        if hasattr(x, "quantize"):
            return stays_packed
        is_on_host = bool(gpu_bytes and run.model.quantize) and id(x) in embeddings
        return not is_on_host and name not in with_rows and (dtype == torch.float32 or not x.requires_grad)

    copied = [x for name, x in model.module.named_parameters() if not (is_whole and is_shared(name, x))]
    return SamplerBytes(sum(x.numel() for x in copied) * dtype.itemsize, cache)


def cache_budget(config: GenerationConfig, gpu_bytes: int | None) -> int:
    if config.cache_gib is not None:
        return int(config.cache_gib * _GIB)
    return gpu_bytes // 4 if gpu_bytes else 2 * _GIB


def keeps_packed(model: BuiltModel, dtype: torch.dtype, gpu_bytes: int | None) -> bool:
    """Expanding quantized weights for each token is slow, so that is only for those that fill a card."""
    count = sum(x.numel() for x in model.module.parameters() if hasattr(x, "quantize"))
    return gpu_bytes is not None and count * dtype.itemsize > gpu_bytes // 3


@dataclass(frozen=True)
class BatchCost:
    """An estimate of the bytes that a batch of answers takes at its peak."""

    of_row: int  # its logits, and its recurrent states
    of_cached_token: int = 0  # in one layer that attends
    windows: tuple[float, ...] = ()  # how many tokens each such layer keeps
    of_computed_token: int = 0  # the activations of a block
    of_token_pair: int = 0  # attention's scores, where they are written out
    is_cached: bool = True

    @classmethod
    def of(cls, model: BuiltModel, dtype: torch.dtype) -> "BatchCost":
        size, vocabulary = dtype.itemsize, model.vocab_size or 0
        logits = vocabulary * (size + 3 * 4)
        if not has_cache(model):
            width = max(max(x.shape[-2:], default=0) for x in model.module.parameters())
            return cls(logits, of_computed_token=(vocabulary + 4 * width) * size, is_cached=False)
        from transformers.cache_utils import get_layer_types_and_kwargs

        config = library_config(model).get_text_config(decoder=True)
        kinds, arguments = get_layer_types_and_kwargs(config)
        layers = [(kind, each) for kind, each in zip(kinds, arguments, strict=False) if kind != "dummy"]
        attending = [each for kind, each in layers if kind not in ("conv", "linear_attention")]
        width, heads = config.hidden_size, _field(config, "num_attention_heads") or 1
        head_width = _field(config, "qk_head_dim", "head_dim") or width // heads
        num_recurrent = sum("number_of_states" in each for _, each in layers)
        state = 2 * width * (_field(config, *_STATE_WIDTHS) or 4) * 4
        return cls(
            logits + (num_recurrent + 2) * state * bool(num_recurrent),
            2 * (_field(config, "num_key_value_heads") or heads) * head_width * size,
            tuple(each.get("sliding_window") or math.inf for each in attending),
            block_bytes(config, size),
            heads * 8 if config._attn_implementation == "eager" else size,
        )

    def num_bytes(self, num_prompts: int, num_answers: int, prompt_length: int, max_tokens: int) -> int:
        length = prompt_length + max_tokens
        if not self.is_cached:
            return num_answers * (self.of_row + length * self.of_computed_token)
        kept = [min(length + SPARE_TOKENS, window) for window in self.windows]
        cache = int(sum(kept) + max(kept, default=0)) * self.of_cached_token  # One layer is being copied.
        of_prompt = prompt_length * (self.of_computed_token + prompt_length * self.of_token_pair)
        return num_prompts * of_prompt + num_answers * (self.of_row + cache)


def block_bytes(config: Any, itemsize: int) -> int:
    """The activations that a block holds for a token, without gradients."""
    width = config.hidden_size
    return (3 * (_field(config, "intermediate_size") or 4 * width) + 8 * width) * itemsize


def _field(config: Any, *names: str) -> int:
    """The first of them that is a number, or 0."""
    fields = vars(config)
    values = (fields.get(config.attribute_map.get(name, name)) for name in names)
    return next((value for value in values if isinstance(value, int) and value), 0)
