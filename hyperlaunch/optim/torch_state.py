"""The state of any torch optimizer over a step's shards, in a form that does not depend on the layout.

A tensor that is shaped like its shard is saved as a box of a whole tensor. Numbers, such as the count of
updates and the settings of the parameter's group, are the same on every rank, and go into JSON.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hyperlaunch.engine.shards import LocalShard
from hyperlaunch.errors import InputError
from hyperlaunch.optim.kept_values import checked, extras_of, fields_of, from_plain, set_extras
from hyperlaunch.run_folder.checkpoint.manifest import OPTIMIZER
from hyperlaunch.run_folder.checkpoint.read import Reader
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot, TensorSlice

Records = dict[str, dict[str, Any]]
"""By parameter: the optimizer's class and extras, the fields of the group, and each state's description."""


def save_optimizer(optimizer: Optimizer, shards: Mapping[str, LocalShard], snapshot: Snapshot) -> None:
    common = {"class": type(optimizer).__name__, "extras": extras_of(optimizer)}
    fields = {id(group): fields_of(optimizer, group) for group in optimizer.param_groups}
    for group, shard in _held(optimizer, shards):
        state = {}
        for kind, value in optimizer.state.get(shard.tensor, {}).items():
            key = f"{OPTIMIZER}{kind}/{shard.name}"
            if not isinstance(value, Tensor):
                state[kind] = {"value": checked(optimizer, kind, value)}
                continue
            state[kind] = {"dtype": str(value.dtype).removeprefix("torch.")}
            if value.shape == shard.tensor.shape:
                own = shard.slices(value)
            elif value.numel() == 1 or shard.tensor.shape == shard.shape:
                state[kind]["shape"] = list(value.shape)
                own = [TensorSlice(tuple(value.shape), (0,) * value.dim(), value.detach())]
            else:
                raise _unsavable(optimizer, kind)
            # The first element's owner writes what is not split.
            is_writer = shard.is_saved and ("shape" not in state[kind] or not any(shard.pieces[0].offsets))
            if is_writer:
                snapshot.tensors[key] = own
        snapshot.optimizer_records[shard.name] = common | {"group": fields[id(group)], "state": state}


def state_to_load(
    optimizer: Optimizer, shards: Mapping[str, LocalShard], saved: Reader, records: Records
) -> dict[str, Any]:
    """What `load_state` takes on this rank."""
    groups: dict[int, dict[str, Any]] = {
        id(group): dict(group, params=[]) for group in optimizer.param_groups
    }
    settings_of: dict[int, dict[str, Any]] = {}
    state, extras, device = {}, {}, torch.device("cpu")
    for index, (group, shard) in enumerate(_held(optimizer, shards)):
        record = records.get(shard.name)
        if record is None or record["class"] != type(optimizer).__name__:
            raise InputError(
                f"{saved.folder} holds no state of {type(optimizer).__name__} for {shard.name}. Pass the "
                "kind of optimizer that was saved, or none to load only the weights."
            )
        if settings_of.setdefault(id(group), record["group"]) != record["group"]:
            raise InputError(
                f"{shard.name} was in another parameter group when {saved.folder} was saved. Build the "
                "optimizer with the same groups."
            )
        groups[id(group)]["params"].append(index)
        extras, device = record.get("extras", {}), shard.tensor.device
        groups[id(group)] |= {
            name: from_plain(x, group.get(name), device) for name, x in record["group"].items()
        }
        if record["state"]:
            state[index] = {kind: _read(saved, shard, kind, each) for kind, each in record["state"].items()}
    return {"state": state, "param_groups": list(groups.values()), "extras": (extras, device)}


def load_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    optimizer.load_state_dict({name: state[name] for name in ("state", "param_groups")})
    set_extras(optimizer, *state["extras"])


def _held(
    optimizer: Optimizer, shards: Mapping[str, LocalShard]
) -> Iterator[tuple[dict[str, Any], LocalShard]]:
    by_id = {id(shard.tensor): shard for shard in shards.values()}
    for group in optimizer.param_groups:
        for tensor in group["params"]:
            if id(tensor) not in by_id:
                raise InputError(
                    f"{type(optimizer).__name__} holds a tensor that is not one of step.parameters(). "
                    "Give that tensor an optimizer of its own, and save it yourself."
                )
            yield group, by_id[id(tensor)]


def _read(saved: Reader, shard: LocalShard, kind: str, described: dict[str, Any]) -> Any:
    if "value" in described:
        return from_plain(described["value"], None, shard.tensor.device)
    key, dtype = f"{OPTIMIZER}{kind}/{shard.name}", getattr(torch, described["dtype"])
    if "shape" not in described:
        tensor = torch.zeros(shard.tensor.shape, dtype=dtype)
        shard.fill(saved.fill, key, tensor)
        return tensor
    if math.prod(described["shape"]) != 1 and shard.tensor.shape != shard.shape:
        raise InputError(
            f"The state {kind} in {saved.folder} belongs to the whole of {shard.name}, which this layout "
            "splits. Load it on a layout that keeps each parameter whole."
        )
    tensor = torch.empty(described["shape"], dtype=dtype)
    saved.fill(key, (0,) * tensor.dim(), tensor)
    return tensor


def _unsavable(optimizer: Optimizer, name: str) -> InputError:
    return InputError(
        f"{type(optimizer).__name__} keeps {name}, which is neither a number nor a tensor shaped like its "
        "parameter, so it cannot move to another layout. Use another, or call step.save without it."
    )
