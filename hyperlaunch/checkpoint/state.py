"""What of a step and its optimizer goes into a checkpoint, and how it comes back."""

from collections.abc import Callable, Iterator

import torch
from torch import nn

from hyperlaunch.checkpoint.box import Box
from hyperlaunch.checkpoint.manifest import OPTIMIZER
from hyperlaunch.checkpoint.read import Reader
from hyperlaunch.errors import InputError
from hyperlaunch.optim.optimizer import Optimizer
from hyperlaunch.runtime.state import Fill
from hyperlaunch.runtime.step import Step


def collect(step: Step, optimizer: Optimizer) -> tuple[dict[str, Box], dict[str, int]]:
    """Views of what this rank owns, and the number of updates of its parameters."""
    boxes, counters = {}, {}
    for name, shard in step.shards.items():
        if not shard.persistent or not shard.owner or (0 in shard.sizes and 0 not in shard.shape):
            continue
        for key, tensor in ((name, shard.tensor), *_moments(name, shard.tensor, optimizer)):
            values = shard.box(tensor.detach())
            boxes[key] = Box(tuple(shard.shape), tuple(shard.offsets), values, must_be_finite=shard.trainable)
        if (counter := optimizer.counter(shard.tensor)) is not None:
            counters[name] = counter
    counts = torch.stack(list(counters.values())).long().tolist() if counters else []
    return boxes, dict(zip(counters, counts, strict=True))


def restore_optimizer(step: Step, optimizer: Optimizer, saved: Reader) -> None:
    """State that the checkpoint lacks stays zero. Only a change that the user allowed can cause that."""
    for name, shard in step.shards.items():
        for key, tensor in _moments(name, shard.tensor, optimizer):
            if key in saved:
                saved.fill(key, tuple(shard.offsets), shard.box(tensor))
        if (counter := optimizer.counter(shard.tensor)) is not None:
            counter.fill_(saved.progress.num_updates.get(name, 0))


def _moments(name: str, tensor: torch.Tensor, optimizer: Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
    for kind, moment in optimizer.moments(tensor).items():
        yield f"{OPTIMIZER}{kind}/{name}", moment


def fill_from(
    saved: Reader, model: nn.Module, initial: Fill, allow_changes: bool, say: Callable[[str], None]
) -> Fill:
    """Weights from `saved`, and from `initial` those that no checkpoint holds. Refuses another model."""
    persistent = model.state_dict().keys()
    tensors = (*model.named_parameters(), *model.named_buffers())
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors if name in persistent}
    for name, shape in shapes.items():
        if saved.shapes.get(name, shape) != shape:
            raise InputError(
                f"{name} has shape {list(shape)} in this model and {list(saved.shapes[name])} in "
                f"{saved.folder}. Use the model that the checkpoint was saved from."
            )
    missing = [name for name in shapes if name not in saved.shapes]
    unused = [name for name in saved.shapes if name not in shapes]
    if len(missing) == len(shapes):
        raise InputError(
            f"{saved.folder} holds no weight of this model. Use the model that it was saved from."
        )
    differences = []
    if missing:
        differences.append(f"lacks {_some(missing)}, which would start untrained")
    if unused:
        differences.append(f"holds {_some(unused)}, which this model has no place for")
    if differences:
        message = f"{saved.folder} {', and '.join(differences)}."
        # New adapters start as the identity, so they change nothing that was learned.
        adds_adapters = not unused and all(name.endswith((".lora_a", ".lora_b")) for name in missing)
        if not allow_changes and not adds_adapters:
            raise InputError(f"{message} If that is what you want, add checkpoint.allow_changes=true.")
        say(message)

    def fill(name: str, offsets: tuple[int, ...], out: torch.Tensor) -> None:
        (saved.fill if name in shapes and name in saved.shapes else initial)(name, offsets, out)

    return fill


def _some(names: list[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")
