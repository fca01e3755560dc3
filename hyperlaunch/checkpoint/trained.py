"""What a run of the trainer saves of its optimizer, be that built in or the user's own."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from hyperlaunch.checkpoint.box import Box
from hyperlaunch.checkpoint.manifest import OPTIMIZERS
from hyperlaunch.checkpoint.read import Reader
from hyperlaunch.checkpoint.state import collect_moments, restore_moments, weight_boxes
from hyperlaunch.checkpoint.torch_optimizer import Records, collect_state, load_state, state_to_load
from hyperlaunch.optim.choose import AnyOptimizer, OwnOptimizer
from hyperlaunch.runtime.step import Step


class Collected(NamedTuple):
    boxes: dict[str, list[Box]]
    num_updates: dict[str, int]
    records: Records


def collect(step: Step, optimizer: AnyOptimizer, left_out: Collection[str] = ()) -> Collected:
    """All that this rank saves."""
    weights = weight_boxes(step, left_out)
    if isinstance(optimizer, OwnOptimizer):
        boxes, records = collect_state(optimizer.torch, step.shards)
        for name, record in records.items():
            record["learned"] = optimizer.learned(name, record["group"], record["extras"])
        return Collected(weights | boxes, {}, records)
    boxes, num_updates = collect_moments(step, optimizer)
    return Collected(weights | boxes, num_updates, {})


def restore_optimizer(step: Step, optimizer: AnyOptimizer, saved: Reader) -> None:
    """The user's own starts anew if the checkpoint has another's state. The recipe keeps its settings."""
    if step.loss_scale is not None:
        step.loss_scale.restore(saved.progress.loss_scale)
    if not isinstance(optimizer, OwnOptimizer):
        return restore_moments(step, optimizer, saved)
    file, own = saved.folder / OPTIMIZERS, optimizer.torch
    records = json.loads(file.read_bytes()) if file.exists() else {}
    if {record["class"] for record in records.values()} == {type(own).__name__}:
        records = {name: _without_settings(record, optimizer) for name, record in records.items()}
        load_state(own, state_to_load(own, step.shards, saved, records))


def _without_settings(record: dict[str, Any], optimizer: OwnOptimizer) -> dict[str, Any]:
    """Only what the optimizer has itself added or changed. Release 0.2.0 did not note what that is."""
    learned = record.get("learned") or {"group": record["group"].keys() - optimizer.settings, "extras": ()}
    return record | {part: {name: record[part][name] for name in names} for part, names in learned.items()}
