"""Write a checkpoint's weights as safetensors, with adapters merged, one file at a time."""

from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from hyperlaunch.checkpoint.read import Reader
from hyperlaunch.errors import InputError
from hyperlaunch.export.folder import write_json
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.hub.files import INDEX, WEIGHTS
from hyperlaunch.models.hub.transformers_names import names_in_files
from hyperlaunch.models.hub.weights import saved_names
from hyperlaunch.models.lora import adapted_modules, all_factor_names, factor_names
from hyperlaunch.models.multimodal import is_multimodal
from hyperlaunch.models.transformers_model import is_transformers_class

SHARD_BYTES = 2**31


def write_merged_weights(built: BuiltModel, saved: Reader, dtype: torch.dtype, folder: Path) -> None:
    model = built.module
    state, adapted, factors = (
        model.state_dict(keep_vars=True),
        adapted_modules(model),
        all_factor_names(model),
    )
    dtypes = {names[0]: exported_type(state[names[0]], dtype) for names in saved_names(model)}

    def merged(name: str) -> Tensor:
        module_name = name.removesuffix(".weight")
        if module_name not in adapted:
            return saved.whole(name, dtypes[name])
        a, b = (saved.whole(factor, torch.float32) for factor in factor_names(module_name))
        return saved.whole(name, torch.float32).addmm_(b, a, alpha=adapted[module_name].lora_scale).to(dtype)

    sizes, readers = {}, {}
    for name, stored in _stored_names(built, [name for name in dtypes if name not in factors]).items():
        sizes[stored], readers[stored] = state[name].numel() * dtypes[name].itemsize, partial(merged, name)
    if built.pretrained is not None:
        files = built.pretrained.files
        for stored in built.pretrained.other_parts:
            sizes[stored], readers[stored] = files.whole(stored).nbytes, partial(files.whole, stored)
    shards = _split(sizes)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_tensors({name: readers[name]() for name in shard}, folder / file)
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places})


def _stored_names(built: BuiltModel, names: list[str]) -> dict[str, str]:
    """The text model of a multimodal one goes back to where it was read from."""
    if built.pretrained is not None and is_multimodal(built.hub_config):
        return {name: built.pretrained.stored_as[name] for name in names}
    if is_transformers_class(type(built.module)):
        return names_in_files(built.module, names)
    return {name: name for name in names}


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
