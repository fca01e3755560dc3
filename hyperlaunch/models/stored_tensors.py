"""A model's tensors as Hugging Face's files hold them, which is also how servers load them."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperlaunch.errors import InputError
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.lora import added_names
from hyperlaunch.models.merged import MergedWeights
from hyperlaunch.models.multimodal import carried_factors
from hyperlaunch.models.pretrained.adapter_config import FACTORS
from hyperlaunch.models.pretrained.checkpoint_class import ModulePaths
from hyperlaunch.models.pretrained.expert_stacks import part_names
from hyperlaunch.models.pretrained.pieces import Piece, pieces_in
from hyperlaunch.models.pretrained.transformers_names import names_in_files, parts_in_files, tensors_to_read
from hyperlaunch.models.pretrained.weights import saved_names
from hyperlaunch.models.transformers_model import is_transformers_class
from hyperlaunch.models.vocabulary import fill_grown
from hyperlaunch.nn.experts.stacked import expert_stacks


class StoredTensor(NamedTuple):
    like: Tensor  # on the meta device
    read: Callable[[], Tensor]
    names: tuple[str, ...] = ()  # the model's tensors that it is made of. A copy from the files has none.


def stored_tensors(
    weights: MergedWeights, dtype: torch.dtype, with_other_parts: bool = True
) -> dict[str, StoredTensor]:
    """By their names in the files. The other parts are those that the run did not load, such as a tower."""
    built, model = weights.built, weights.built.module
    state, added = model.state_dict(keep_vars=True), added_names(model)
    likes = {
        name: torch.empty(state[name].shape, dtype=exported_type(state[name], dtype), device="meta")
        for name, *_ in saved_names(model)
        if name not in added
    }
    merged = lru_cache(maxsize=1)(weights.merged)  # a stack of experts is written as many tensors

    def part(name: str, index: Any) -> Tensor:
        whole = merged(name, likes[name].dtype)
        return whole if index is None else whole[index].clone()

    found: dict[str, StoredTensor] = {}
    pieces = _stored_pieces(built, list(likes))
    for stored, own in pieces.items():
        assert built.pretrained is not None
        like = likes[own[0][0]].new_empty(built.pretrained.files.shapes[stored])
        found[stored] = StoredTensor(like, partial(_from_pieces, like, own, merged), tuple(x for x, _ in own))
    in_pieces = {name for own in pieces.values() for name, _ in own}
    for stored, (name, index) in _stored_parts(built, [x for x in likes if x not in in_pieces]).items():
        like = likes[name] if index is None else likes[name][index]
        found[stored] = StoredTensor(like, partial(part, name, index), (name,))
    if built.pretrained is None or not with_other_parts:
        return found
    for stored in (*built.pretrained.other_parts, *built.pretrained.ignored):
        read = partial(_copied, built, stored, dtype)
        found[stored] = StoredTensor(read().to("meta"), read)
    for stored, factors in _carried_adapters(built).items():
        found[stored] = found[stored]._replace(
            read=partial(_with_adapter, found[stored].read, weights, *factors)
        )
    return found


def _copied(built: BuiltModel, stored: str, dtype: torch.dtype) -> Tensor:
    """A tensor that the run did not load. A layer for speculative decoding has tables of tokens too."""
    assert built.pretrained is not None
    files, old_shapes = built.pretrained.files, map(built.pretrained.shape, built.token_tensors)
    tensor = files.whole(stored).to(dtype) if stored in files.quantized else files.whole(stored)
    if tensor.dim() != 2 or tensor.shape not in old_shapes or len(tensor) == built.vocab_size:
        return tensor
    grown = tensor.new_empty(built.vocab_size or 0, tensor.shape[1])
    fill_grown(partial(files.fill, stored), tuple(tensor.shape), (0, 0), grown)
    return grown


def _carried_adapters(built: BuiltModel) -> dict[str, tuple[str, str]]:
    """For each stored weight of another part that `lora.init_from` has adapted, the names of its factors."""
    ours = {theirs: name for name, theirs in carried_factors(built.module).items()}
    if not ours or built.pretrained is None:
        return {}
    shapes = {name: built.pretrained.files.shapes[name] for name in built.pretrained.other_parts}
    loaded_as = tensors_to_read(ModulePaths(built).whole_model, shapes)
    paths = {stored: name.removesuffix(".weight") for stored, name in loaded_as.items()}
    if joined := [path for stored, path in paths.items() if path + FACTORS[0] in ours and pieces_in(stored)]:
        raise InputError(
            f"lora.init_from has adapted {joined[0]}, which the files do not hold as one matrix of its own. "
            "Export with --adapter, and merge that with PEFT."
        )
    return {
        stored: (ours[path + FACTORS[0]], ours[path + FACTORS[1]])
        for stored, path in paths.items()
        if path + FACTORS[0] in ours
    }


def _with_adapter(read: Callable[[], Tensor], weights: MergedWeights, a: str, b: str) -> Tensor:
    weight, update = read(), weights.unmerged(b) @ weights.unmerged(a)
    return (weight.to(update) + weights.built.lora.scale * update).to(weight.dtype)


def _stored_pieces(built: BuiltModel, names: list[str]) -> dict[str, list[tuple[str, Piece]]]:
    """For each stored tensor that was converted as it was loaded, its pieces, each with its tensor."""
    found, state = defaultdict(list), built.module.state_dict()
    if (pretrained := built.pretrained) is not None:
        for name in (name for name in names if pretrained.shape(name) == state[name].shape):
            for piece in pieces_in(pretrained.stored_as[name]):
                found[piece.stored].append((name, piece))
    return found


def _from_pieces(
    like: Tensor, pieces: list[tuple[str, Piece]], read: Callable[[str, torch.dtype], Tensor]
) -> Tensor:
    tensor = torch.empty_like(like, device=read(pieces[0][0], like.dtype).device)
    for name, piece in pieces:
        tensor[piece.source].permute(piece.dims).copy_(read(name, like.dtype)[piece.box])
    return tensor


def _stored_parts(built: BuiltModel, names: list[str]) -> dict[str, tuple[str, Any]]:
    """For each tensor of the files, its name in the model, and its index there if it is one expert's."""
    model, state = built.module, built.module.state_dict()
    stacks = set(expert_stacks(model))
    if built.pretrained is not None:  # It goes back to where it came from.
        stored_as = {name: built.pretrained.stored_as.get(name, name) for name in names}  # A head may be new.
        on_disk = built.pretrained.files.stacks
        # A table of tokens that has grown no longer fits its pieces. The library loads its own name too.
        stored = {name: name if pieces_in(stored_as[name]) else stored_as[name] for name in names}
        parts = {name: on_disk[stored[name]] for name in names if stored[name] in on_disk}
    elif is_transformers_class(type(model)):
        parts = {name: own for name in stacks & set(names) if (own := parts_in_files(model, name))}
        stored = names_in_files(model, [name for name in names if name not in parts])
    else:
        is_mixtral = built.hub_config is not None and built.hub_config["model_type"] == "mixtral"
        stored = {name: name.replace(".mlp.", ".block_sparse_moe.") if is_mixtral else name for name in names}
        parts = {name: part_names(stored[name], len(state[name]), is_mixtral) for name in stacks & set(names)}
    found: dict[str, tuple[str, Any]] = {}
    for name in names:
        if name not in parts:
            found[stored[name]] = name, None
        for expert, matrices in enumerate(parts.get(name, ())):
            size = state[name].shape[1] // len(matrices)
            found |= {
                each: (name, (expert, slice(i * size, (i + 1) * size))) for i, each in enumerate(matrices)
            }
    return found


def exported_type(tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Buffers and integers keep their type."""
    return dtype if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() else tensor.dtype
