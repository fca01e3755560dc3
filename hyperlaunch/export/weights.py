"""Write a checkpoint's weights as safetensors, with adapters merged, one file at a time."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from hyperlaunch.errors import InputError
from hyperlaunch.export.folder import write_json
from hyperlaunch.export.trained import TrainedWeights
from hyperlaunch.hub.model_files import INDEX, WEIGHTS
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.lora import added_names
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

SHARD_BYTES = 2**31


def write_merged_weights(
    weights: TrainedWeights, dtype: torch.dtype, folder: Path, more: dict[str, Tensor]
) -> None:
    """`more` are tensors that only the export's config asks for."""
    built, model = weights.built, weights.built.module
    state, added = model.state_dict(keep_vars=True), added_names(model)
    dtypes = {x[0]: exported_type(state[x[0]], dtype) for x in saved_names(model) if x[0] not in added}
    merged = lru_cache(maxsize=1)(weights.merged)  # a stack of experts is written as many tensors

    def part(name: str, index: Any) -> Tensor:
        whole = merged(name, dtypes[name])
        return whole if index is None else whole[index].clone()

    sizes: dict[str, int] = {}
    readers: dict[str, Callable[[], Tensor]] = {}
    pieces = _stored_pieces(built, list(dtypes))
    for stored, own in pieces.items():
        assert built.pretrained is not None
        like = torch.empty(built.pretrained.files.shapes[stored], dtype=dtypes[own[0][0]], device="meta")
        sizes[stored], readers[stored] = like.nbytes, partial(_from_pieces, like, own, merged)
    in_pieces = {name for own in pieces.values() for name, _ in own}
    for stored, (name, index) in _stored_parts(built, [x for x in dtypes if x not in in_pieces]).items():
        sizes[stored] = (state[name] if index is None else state[name][index]).numel() * dtypes[name].itemsize
        readers[stored] = partial(part, name, index)
    for stored in (*built.pretrained.other_parts, *built.pretrained.ignored) if built.pretrained else ():
        readers[stored] = partial(_copied, built, stored, dtype)
        sizes[stored] = readers[stored]().nbytes
    for stored, factors in _carried_adapters(built).items():
        readers[stored] = partial(_with_adapter, readers[stored], weights, *factors)
    for stored, tensor in more.items():
        sizes[stored], readers[stored] = tensor.nbytes, tensor.detach
    shards = _split(sizes)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_tensors({name: readers[name]() for name in shard}, folder / file)
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places})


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


def _with_adapter(read: Callable[[], Tensor], weights: TrainedWeights, a: str, b: str) -> Tensor:
    weight, update = read(), weights.unmerged(b) @ weights.unmerged(a)
    return (weight.float() + weights.built.lora.scale * update).to(weight.dtype)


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
    tensor = torch.empty_like(like, device="cpu")
    for name, piece in pieces:
        tensor[piece.source].permute(piece.dims).copy_(read(name, like.dtype)[piece.box])
    return tensor


def _stored_parts(built: BuiltModel, names: list[str]) -> dict[str, tuple[str, Any]]:
    """For each tensor of the files, its name in the model, and its index there if it is one expert's."""
    model, state = built.module, built.module.state_dict()
    stacks = set(expert_stacks(model))
    if built.pretrained is not None:  # It goes back to where it came from.
        stored_as, on_disk = built.pretrained.stored_as, built.pretrained.files.stacks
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


def write_tensors(tensors: dict[str, Tensor], file: Path, metadata: dict[str, str] | None = None) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype == torch.float16 and tensor.isinf().any():
            raise InputError(f"{name} has values beyond the range of fp16. Use --dtype bf16.")
    save_file(tensors, file, {"format": "pt", **(metadata or {})})
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask.


def _split(sizes: dict[str, int]) -> list[list[str]]:
    shards: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size
    return shards
