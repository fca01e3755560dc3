"""Give each of a model's tables of tokens rows for added tokens.

A new row starts as the mean of the old ones. Its logit is then the mean of theirs, so it takes next to no
probability from them (Hewitt, "Initializing New Word Embeddings for Pretrained Language Models", 2021).
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperlaunch.errors import InputError
from hyperlaunch.models.built import BuiltModel, TensorSource
from hyperlaunch.models.head import head_modules
from hyperlaunch.nn.slices import slices

_ROWS_AT_ONCE = 8192


def token_modules(model: nn.Module, vocab_size: int | None) -> list[Any]:
    """The embeddings that tokens index, of which Gemma 4 has two, and last any output layer."""
    modules = dict(model.named_modules())
    embeddings = [
        module
        for path, module in modules.items()
        if isinstance(module, nn.Embedding)
        and module.num_embeddings == vocab_size
        and not re.search("wpe|pos", path.rpartition(".")[2])  # There may be as many positions as tokens.
    ]
    if head_modules(model):
        return embeddings
    heads = [m for m in modules.values() if isinstance(m, nn.Linear) and m.out_features == vocab_size]
    return [*embeddings, *heads[-1:]]


def grow_vocabulary(built: BuiltModel, num_tokens: int) -> BuiltModel:
    """The model with at least `num_tokens` rows. Its module is changed in place."""
    model, modules = built.module, token_modules(built.module, built.vocab_size)
    has_output = len(modules) > 1 and isinstance(modules[-1], nn.Linear)
    if built.vocab_size is None or not (has_output or built.labels):
        raise InputError(
            "data.add_tokens needs a model with an nn.Embedding and an nn.Linear output layer of the same "
            "vocabulary. Give yours those, or add the tokens to the tokenizer and the model yourself."
        )
    tensors = {id(p) for module in modules for p in module.parameters(recurse=False)}
    names = tuple(name for name, parameter in model.named_parameters() if id(parameter) in tensors)
    if num_tokens <= built.vocab_size:  # The vocabulary was padded, and has rows to spare.
        return replace(built, token_tensors=names)
    if any(hasattr(module, "vocab_offset") for module in model.modules()):  # as in Gemma 3n
        raise InputError(
            f"data.add_tokens needs new ids, and {type(model).__name__} reads all beyond its text's as "
            "pictures or sound. Use tokens that its tokenizer already has, such as the unused ones."
        )

    sources = dict(built.sources)
    for name in names:
        if name in sources:
            sources[name] = partial(fill_grown, sources[name], tuple(model.get_parameter(name).shape))
    _resize(model, tensors, num_tokens)
    fields = _set_sizes(model, modules, built.vocab_size, num_tokens)
    return replace(
        built,
        sources=sources,
        vocab_size=num_tokens,
        shape=built.shape and replace(built.shape, vocab_size=num_tokens),
        hub_config=built.hub_config and _with_fields(built.hub_config, dict.fromkeys(fields, num_tokens)),
        token_tensors=names,
    )


def shrink_vocabulary(built: BuiltModel, num_tokens: int) -> BuiltModel:
    """The model without its rows from `num_tokens` on. Its module is changed in place."""
    if built.vocab_size is None or built.vocab_size <= num_tokens:
        return built
    modules = token_modules(built.module, built.vocab_size)
    _resize(built.module, {id(p) for module in modules for p in module.parameters(recurse=False)}, num_tokens)
    _set_sizes(built.module, modules, built.vocab_size, num_tokens)
    return replace(built, vocab_size=num_tokens)  # Its sources fill any box, so also one of the first rows.


def fill_grown(
    fill_old: TensorSource,
    old_shape: tuple[int, ...],
    offsets: tuple[int, ...],
    out: Tensor,
    new_rows_are_zero: bool = False,
) -> None:
    """Write a box of a tensor that has more rows than the one of `old_shape`, which `fill_old` gives."""
    out = out.detach()
    num_old = min(max(old_shape[0] - offsets[0], 0), len(out))
    if num_old:
        fill_old(offsets, out[:num_old])
    if num_old < len(out):
        row = torch.zeros(old_shape[1:]) if new_rows_are_zero else _mean_row(fill_old, old_shape)
        out[num_old:].copy_(row[slices(offsets[1:], out.shape[1:])])


def _mean_row(fill: TensorSource, shape: tuple[int, ...]) -> Tensor:
    """Summed in fp64, and in the same parts on every layout."""
    num_rows, *rest = shape
    total = torch.zeros(rest, dtype=torch.float64)
    for start in range(0, num_rows, _ROWS_AT_ONCE):
        rows = torch.empty(min(_ROWS_AT_ONCE, num_rows - start), *rest)
        fill((start, *[0] * len(rest)), rows)
        total += rows.sum(0, dtype=torch.float64)
    return (total / num_rows).float()


def _resize(model: nn.Module, tensors: set[int], num_rows: int) -> None:
    """Replace each parameter whose id is in `tensors`, under all of its names."""
    grown: dict[int, nn.Parameter] = {}
    for name, old in list(model.named_parameters(remove_duplicate=False)):
        if id(old) in tensors:
            new = nn.Parameter(old.new_empty(num_rows, *old.shape[1:]), old.requires_grad)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, grown.setdefault(id(old), new))


def _set_sizes(model: nn.Module, modules: list[nn.Module], old_size: int, num_tokens: int) -> set[str]:
    """Returns the fields of the model's config that count tokens."""
    for module in modules:
        vars(module)["num_embeddings" if isinstance(module, nn.Embedding) else "out_features"] = num_tokens
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    fields = {"vocab_size"}
    for holder in (*model.modules(), config):
        for name, size in list(getattr(holder, "__dict__", {}).items()):
            if name.startswith("vocab_size") and size == old_size:
                vars(holder)[name] = num_tokens
                fields |= {name} if holder is config else set()
    return fields


def _with_fields(config: dict[str, Any], fields: dict[str, int]) -> dict[str, Any]:
    if "text_config" not in config:
        return config | fields
    repeated = {name: size for name, size in fields.items() if name in config}
    return config | repeated | {"text_config": config["text_config"] | fields}
