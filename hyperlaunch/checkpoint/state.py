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
    is_padding = 0 in shard.sizes and 0 not in shard.shape
    return shard.persistent and shard.owner and not is_padding


def weight_boxes(step: Step) -> dict[str, Box]:
    """Views of the weights and buffers that this rank saves."""
    return {name: _box(shard, shard.tensor) for name, shard in step.shards.items() if is_saved(shard)}


def collect(step: Step, optimizer: Optimizer) -> tuple[dict[str, Box], dict[str, int]]:
    """Views of all that this rank saves, and the number of updates of its parameters."""
    boxes, counters = weight_boxes(step), {}
    for name in list(boxes):
        shard = step.shards[name]
        boxes |= {key: _box(shard, moment) for key, moment in _moments(name, shard.tensor, optimizer)}
        if (counter := optimizer.counter(shard.tensor)) is not None:
            counters[name] = counter
    counts = torch.stack(list(counters.values())).long().tolist() if counters else []
    return boxes, dict(zip(counters, counts, strict=True))


def restore_optimizer(step: Step, optimizer: Optimizer, saved: Reader) -> None:
    """State that the checkpoint lacks stays zero. Only a change that the user allowed can cause that."""
    for name, shard in step.shards.items():
        for key, tensor in _moments(name, shard.tensor, optimizer):
            if key in saved:
                box = shard.box(tensor)
                if saved.shapes[name] != tuple(shard.shape):  # It has grown by rows for added tokens.
                    box = box[: max(saved.shapes[name][0] - shard.offsets[0], 0)]
                saved.fill(key, tuple(shard.offsets), box)
        if (counter := optimizer.counter(shard.tensor)) is not None:
            counter.fill_(saved.progress.num_updates.get(name, 0))


def _box(shard: LocalShard, tensor: torch.Tensor) -> Box:
    return Box(tuple(shard.shape), tuple(shard.offsets), shard.box(tensor.detach()), shard.trainable)


def _moments(name: str, tensor: torch.Tensor, optimizer: Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
    for kind, moment in optimizer.moments(tensor).items():
        yield f"{OPTIMIZER}{kind}/{name}", moment
