"""Give a model's embedding and output layer rows for added tokens.

A new row starts as the mean of the old ones. Its logit is then the mean of theirs, so it takes next to no
probability from them (Hewitt, "Initializing New Word Embeddings for Pretrained Language Models", 2021).
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperlaunch.boxes import slices
from hyperlaunch.errors import InputError
from hyperlaunch.models.built import BoxWriter, BuiltModel

_ROWS_AT_ONCE = 8192


def token_modules(model: nn.Module, vocab_size: int | None) -> list[nn.Module]:
    """The embedding and the output layer, as far as the model has them."""
    modules = list(model.modules())
    embeddings = [m for m in modules if isinstance(m, nn.Embedding) and m.num_embeddings == vocab_size]
    heads = [m for m in modules if isinstance(m, nn.Linear) and m.out_features == vocab_size]
    return [*embeddings[:1], *heads[-1:]]


def grow_vocabulary(built: BuiltModel, num_tokens: int) -> BuiltModel:
    """The model with at least `num_tokens` rows. Its module is changed in place."""
    model, modules = built.module, token_modules(built.module, built.vocab_size)
    if built.vocab_size is None or len(modules) < 2:
        raise InputError(
            "data.add_tokens needs a model with an nn.Embedding and an nn.Linear output layer of the same "
            "vocabulary. Give yours those, or add the tokens to the tokenizer and the model yourself."
        )
    tensors = {id(p) for module in modules for p in module.parameters(recurse=False)}
    names = tuple(name for name, parameter in model.named_parameters() if id(parameter) in tensors)
    if num_tokens <= built.vocab_size:  # The vocabulary was padded, and has rows to spare.
        return replace(built, token_tensors=names)

    sources = dict(built.sources)
    for name in names:
        if name in sources:
            sources[name] = partial(fill_grown, sources[name], tuple(model.get_parameter(name).shape))
    _resize(model, tensors, num_tokens)
    _set_sizes(model, modules, num_tokens)
    return replace(
        built,
        sources=sources,
        vocab_size=num_tokens,
        shape=built.shape and replace(built.shape, vocab_size=num_tokens),
        hub_config=built.hub_config and _with_vocabulary(built.hub_config, num_tokens),
        token_tensors=names,
    )


def note_on_added_tokens(model: BuiltModel) -> str | None:
    """A warning if the rows of `data.add_tokens` cannot train."""
    frozen = [name for name in model.token_tensors if not model.module.get_parameter(name).requires_grad]
    if not frozen:
        return None
    modules = ",".join(dict.fromkeys(name.rpartition(".")[0] for name in frozen))
    fix = f"Add lora.also_train=[{modules}]" if model.lora.rank else "Take that out of model.freeze"
    return (
        f"Warning: the rows of data.add_tokens cannot train in the frozen {' and '.join(frozen)}, so the "
        f"model cannot learn what the new tokens mean. {fix}."
    )


def fill_grown(
    fill_old: BoxWriter, old_shape: tuple[int, ...], offsets: tuple[int, ...], out: Tensor
) -> None:
    """Write a box of a tensor that has more rows than the one of `old_shape`, which `fill_old` gives."""
    out = out.detach()
    num_old = min(max(old_shape[0] - offsets[0], 0), len(out))
    if num_old:
        fill_old(offsets, out[:num_old])
    if num_old < len(out):
        mean = _mean_row(fill_old, old_shape)
        out[num_old:].copy_(mean[slices(offsets[1:], out.shape[1:])])


def _mean_row(fill: BoxWriter, shape: tuple[int, ...]) -> Tensor:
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


def _set_sizes(model: nn.Module, modules: list[nn.Module], num_tokens: int) -> None:
    holders: list[Any] = [model, getattr(model, "config", None), *modules]
    attributes = ("vocab_size", "vocab_size", "num_embeddings", "out_features")
    for holder, attribute in zip(holders, attributes, strict=True):
        if attribute in getattr(holder, "__dict__", ()):
            vars(holder)[attribute] = num_tokens


def _with_vocabulary(config: dict[str, Any], num_tokens: int) -> dict[str, Any]:
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | {"vocab_size": num_tokens}}
    return config | {"vocab_size": num_tokens}
