"""The time and memory of a model's tower, which runs beside the captured step.

A plan reads no data. It takes each sequence to be full of pictures of one size, whose features are not yet
kept. The model's processor says how many patches and tokens such a picture has.
"""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from hyperlaunch.config.collectives import AllReduce
from hyperlaunch.config.job import Job
from hyperlaunch.data.pictures.processor import ProcessorSpec, load_processor
from hyperlaunch.engine.graph.tower import PEER_AXES
from hyperlaunch.graph.analysis.cost import exchange_seconds, product_seconds
from hyperlaunch.graph.capture.model_layout import find_blocks
from hyperlaunch.graph.ir.step import StepGraph
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.vision.tower import Tower, without_padding
from hyperlaunch.objectives.pictures import is_resident
from hyperlaunch.plan.kernels import Kernels

SIDE = 1024  # pixels
# For a patch in a layer that is not compiled, as multiples of the layer's width and of its MLP's.
_MOVED, _SAVED = (24, 5), (10, 3)
_CALLS_IN_A_LAYER = 30


@dataclass(frozen=True)
class PictureWork:
    """Of the forward of one picture."""

    num_tokens: int
    matmul_flops: float
    attention_flops: float
    num_layers: int
    moved: int  # elements, through memory in a layer
    saved: int  # elements, that a layer keeps for backward
    stream: int  # elements between two layers


@dataclass(frozen=True)
class TowerPlan:
    num_parameters: int
    trains: bool
    picture_tokens: int
    picture_s: float
    pictures_on_a_rank: int
    step_s: float
    weight_bytes: int  # of the whole weights, beside their shards
    gradient_bytes: int
    activation_bytes: int


def picture_work(tower: Tower, spec: ProcessorSpec, size: tuple[int, int] = (SIDE, SIDE)) -> PictureWork:
    from PIL import Image

    processor, config = load_processor(spec), tower.config.vision_config
    pixels = without_padding(processor([Image.new("RGB", size, "grey")]))["pixel_values"]
    num_tokens = processor.expansion(*size).num_features
    is_in_tiles = pixels.ndim > 3  # Else it is a list of patches.
    num_patches = pixels.size // (3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1))
    span = math.prod(pixels.shape[-2:]) // config.patch_size**2 if is_in_tiles else num_patches

    parts = tower.parts().values()
    blocks = [part.get_submodule(path) for part in parts for path in find_blocks(part)]
    layers = [block for block in blocks if type(block) is type(blocks[0])]
    in_layers = sum(map(_matrix_elements, layers))
    outside = sum(map(_matrix_elements, parts)) - in_layers
    linears = [x for x in layers[0].modules() if isinstance(x, nn.Linear)]
    widths = linears[0].in_features, max(x.in_features for x in linears)
    # Qwen2.5-VL attends within windows, in all but a few layers.
    num_whole = len(getattr(config, "fullatt_block_indexes", layers))
    window = min(span, (getattr(config, "window_size", 0) // config.patch_size) ** 2)
    num_scores = num_patches * (num_whole * span + (len(layers) - num_whole) * window)
    moved, saved = (num_patches * (each[0] * widths[0] + each[1] * widths[1]) for each in (_MOVED, _SAVED))
    matmul_flops = 2.0 * (pixels.size * widths[0] + in_layers * num_patches + outside * num_tokens)
    sizes = len(layers), moved, saved, num_patches * widths[0]
    return PictureWork(num_tokens, matmul_flops, 4.0 * num_scores * widths[0], *sizes)


def plan_tower(job: Job, model: BuiltModel, step: StepGraph, slowdown: float) -> TowerPlan | None:
    if (tower := model.tower) is None or model.pretrained_dir is None:
        return None
    target, mesh, itemsize = step.target, step.target.mesh, step.target.dtype.itemsize
    work = picture_work(tower, ProcessorSpec.of(job.recipe.data, model.pretrained_dir))
    total = sum(x.numel() for x in tower.parameters().values())
    trained = sum(x.numel() for x in tower.parameters().values() if x.requires_grad)

    arithmetic_s = product_seconds(work.matmul_flops, target.dtype, False, target)
    arithmetic_s += product_seconds(work.attention_flops, target.dtype, True, target)
    traffic = work.num_layers * work.moved * itemsize
    working_s = arithmetic_s + traffic / (1e9 * target.hardware.memory_gb_per_s)  # Nothing is fused.
    forward_s = slowdown * Kernels(target).seconds(working_s, 0, work.num_layers * _CALLS_IN_A_LAYER)
    recomputes = target.config.recompute.policy != "none"
    # Forward again, and backward for the inputs and for the weights that train.
    num_passes = 3 + recomputes + trained / total if trained else 1
    activations = work.saved
    if trained:
        activations += work.num_layers * (work.stream if recomputes else work.saved)

    num_rows = len(target.batch.rows(mesh, 0))
    in_a_row = max(target.batch.seq_len // work.num_tokens, 1)
    count = math.ceil(num_rows * in_a_row / mesh.size(PEER_AXES))
    resident = [row for name, row in step.inputs.items() if is_resident(name)]
    shared = num_rows * itemsize * sum(math.prod(row.shape) for row in resident)
    exchanges = [(PEER_AXES, shared), (("replica", "fsdp", "ep", *PEER_AXES), (4 + itemsize / 2) * trained)]
    exchanges_s = sum(
        exchange_seconds(AllReduce(axes), size, target)
        for axes, size in exchanges
        if size and mesh.size(axes) > 1
    )
    is_copied = itemsize < 4 or mesh.size(mesh.shard_axes) > 1
    return TowerPlan(
        num_parameters=total,
        trains=bool(trained),
        picture_tokens=work.num_tokens,
        picture_s=num_passes * forward_s,
        pictures_on_a_rank=count,
        step_s=count * num_passes * forward_s + exchanges_s,
        weight_bytes=itemsize * (total if target.config.offload.weights else trained * is_copied),
        gradient_bytes=(4 + itemsize) * trained,
        activation_bytes=itemsize * activations,
    )


def _matrix_elements(module: Any) -> int:
    tables = {id(x.weight) for x in module.modules() if isinstance(x, nn.Embedding)}
    return sum(x.numel() for x in module.parameters() if x.dim() == 2 and id(x) not in tables)
