"""Write a checkpoint's weights as safetensors, with adapters merged, one file at a time."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from hyperlaunch.errors import InputError
from hyperlaunch.export.folder import write_json
from hyperlaunch.export.trained import TrainedWeights
from hyperlaunch.hub.model_files import INDEX, WEIGHTS
from hyperlaunch.models.stored_tensors import StoredTensor, stored_tensors

SHARD_BYTES = 2**31


def write_merged_weights(
    weights: TrainedWeights, dtype: torch.dtype, folder: Path, more: dict[str, Tensor]
) -> None:
    """`more` are tensors that only the export's config asks for."""
    tensors = stored_tensors(weights, dtype) | {name: StoredTensor(x, x.detach) for name, x in more.items()}
    sizes = {name: tensor.like.nbytes for name, tensor in tensors.items()}
    shards = _split(sizes)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_tensors({name: tensors[name].read() for name in shard}, folder / file)
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places})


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
