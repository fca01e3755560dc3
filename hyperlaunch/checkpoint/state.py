"""What of a step and its optimizer goes into a checkpoint, and how it comes back."""

from collections.abc import Iterator

import torch

from hyperlaunch.checkpoint.box import Box
from hyperlaunch.checkpoint.manifest import OPTIMIZER
from hyperlaunch.checkpoint.read import Reader
from hyperlaunch.optim.optimizer import Optimizer
from hyperlaunch.runtime.state import LocalShard
from hyperlaunch.runtime.step import Step


def is_saved(shard: LocalShard) -> bool:
    """Whether this rank writes the shard. One that is all padding is left out."""
    return shard.persistent and shard.owner and bool(shard.pieces)


def boxes_of(shard: LocalShard, tensor: torch.Tensor, must_be_finite: bool = False) -> list[Box]:
    """`tensor` is shaped like the shard's own."""
    return [Box(shard.shape, offsets, values, must_be_finite) for offsets, values in shard.boxes(tensor)]


def weight_boxes(step: Step) -> dict[str, list[Box]]:
    """Views of the weights and buffers that this rank saves."""
    return {
        name: boxes_of(shard, shard.tensor, shard.trainable)
        for name, shard in step.shards.items()
        if is_saved(shard)
    }


def collect(step: Step, optimizer: Optimizer) -> tuple[dict[str, list[Box]], dict[str, int]]:
    """Views of all that this rank saves, and the number of updates of its parameters."""
    boxes, counters = weight_boxes(step), {}
    for name in list(boxes):
        shard = step.shards[name]
        boxes |= {
            key: boxes_of(shard, moment, shard.trainable)
            for key, moment in _moments(name, shard.tensor, optimizer)
        }
        if (counter := optimizer.counter(shard.tensor)) is not None:
            counters[name] = counter
    counts = torch.stack(list(counters.values())).long().tolist() if counters else []
    return boxes, dict(zip(counters, counts, strict=True))


def restore_optimizer(step: Step, optimizer: Optimizer, saved: Reader) -> None:
    """State that the checkpoint lacks stays zero. Only a change that the user allowed can cause that."""
    for name, shard in step.shards.items():
        for key, tensor in _moments(name, shard.tensor, optimizer):
            for offsets, box in shard.boxes(tensor) if key in saved else []:
                if saved.shapes[name] != tuple(shard.shape):  # It has grown by rows for added tokens.
                    box = box[: max(saved.shapes[name][0] - offsets[0], 0)]
                saved.fill(key, offsets, box)
        if (counter := optimizer.counter(shard.tensor)) is not None:
            counter.fill_(saved.progress.num_updates.get(name, 0))


def _moments(name: str, tensor: torch.Tensor, optimizer: Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
    for kind, moment in optimizer.moments(tensor).items():
        yield f"{OPTIMIZER}{kind}/{name}", moment
