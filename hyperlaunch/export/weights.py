"""Write a checkpoint's weights as safetensors, with adapters merged, one file at a time."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from hyperlaunch.checkpoint.read import Reader
from hyperlaunch.errors import InputError
from hyperlaunch.export.folder import write_json
from hyperlaunch.models.hub.files import INDEX, WEIGHTS
from hyperlaunch.models.hub.weights import saved_names
from hyperlaunch.models.lora import adapted_modules, all_factor_names, factor_names

SHARD_BYTES = 2**31


def write_merged_weights(model: nn.Module, saved: Reader, dtype: torch.dtype, folder: Path) -> None:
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

    sizes = {name: state[name].numel() * dtypes[name].itemsize for name in dtypes if name not in factors}
    shards = _split(sizes)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_tensors({name: merged(name) for name in shard}, folder / file)
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places})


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
