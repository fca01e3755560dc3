"""The `launch` keys that torchrun has decided, or that a scheduler has left in torchrun's `PET_*` variables.

Either takes the place of what a recipe says. The command line wins over the variables, as torchrun's flags
do. It cannot change what a running torchrun has started, and is refused if it tries.
"""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from typing import Any

from hyperlaunch.config.overrides import split_override
from hyperlaunch.config.schema.launch import LaunchConfig
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.values import shown
from hyperlaunch.errors import InputError
from hyperlaunch.launch.notices import say
from hyperlaunch.launch.torchrun.place import Place, under_torchrun

_TORCHRUNS_PORT = "29500"


def with_torchruns_keys(run: Run, overrides: Sequence[str]) -> Run:
    if not under_torchrun():
        return run
    place, launch, typed = Place.from_environment(), run.launch, _typed_keys(overrides)
    decided = {  # Each key with torchrun's value, and whether the run's own allows that.
        "nnodes": (place.num_nodes, place.num_nodes in launch.node_counts),
        "nproc_per_node": (place.local_size, launch.nproc_per_node in (None, place.local_size)),
        "max_restarts": (place.max_restarts, launch.max_restarts == place.max_restarts),
        "rdzv_endpoint": (None, launch.rdzv_endpoint is None),
    }
    for name, (value, agrees) in decided.items():
        own, flag = getattr(launch, name), "--" + name.replace("_", "-")
        theirs = f"torchrun's {flag}" + ("" if value is None else f"={value}")
        if not agrees and name in typed:
            raise InputError(
                f"launch.{name}={own} cannot apply: {theirs} decides that. Remove the key, and use the flag."
            )
        if not agrees and own != getattr(LaunchConfig(), name) and place.node == 0:
            say(f"{theirs} takes the place of the recipe's launch.{name}={own}.")
    settled = {"nnodes": str(place.num_nodes), "nproc_per_node": place.local_size, "rdzv_endpoint": None}
    return _with_keys(run, settled)


def with_scheduled_keys(run: Run, overrides: Sequence[str]) -> Run:
    """For training. An evaluation in a shell on one of the nodes must not wait for the others."""
    if under_torchrun():
        return with_torchruns_keys(run, overrides)
    typed = _typed_keys(overrides)
    if "nproc_per_node" not in typed and (text := _variable("NPROC_PER_NODE")):
        run = _set_by("NPROC_PER_NODE", run, _ranks_on_node(text, run.launch))
    if "max_restarts" not in typed and _variable("MAX_RESTARTS"):
        run = _set_by("MAX_RESTARTS", run, {"max_restarts": _count("MAX_RESTARTS", "Use a number.")})
    if "nnodes" not in typed and (text := _variable("NNODES")):
        run = _set_by("NNODES", run, {"nnodes": text})
    if _variable("NNODES") and run.launch.node_counts[-1] > 1 and "rdzv_endpoint" not in typed:
        run = _with_endpoint(run)
    return run


def _ranks_on_node(text: str, launch: LaunchConfig) -> dict[str, Any]:
    """On CPUs torchrun starts a rank for each core. Ours share the cores, and are as few as may be."""
    if text not in ("auto", "gpu", "cpu"):
        return {"nproc_per_node": _count("NPROC_PER_NODE", "Use a number, auto, gpu or cpu.")}
    device = {"gpu": "cuda", "cpu": "cpu", "auto": "auto"}[text] if launch.device == "auto" else launch.device
    return {"nproc_per_node": None, "device": device}


def _with_endpoint(run: Run) -> Run:
    if _variable("STANDALONE") not in ("", "0"):
        raise InputError(f"PET_STANDALONE is for one node, and PET_NNODES={run.launch.nnodes}. Unset one.")
    if (backend := _variable("RDZV_BACKEND")) not in ("", "static", "c10d"):
        raise InputError(
            f"PET_RDZV_BACKEND={shown(backend)} meets at a server of its own, and the launcher meets at one "
            "of the nodes. Use c10d, or start the command with torchrun."
        )
    if endpoint := _variable("RDZV_ENDPOINT"):
        return _set_by("RDZV_ENDPOINT", run, {"rdzv_endpoint": endpoint})
    if host := _variable("MASTER_ADDR"):
        host = f"[{host}]" if ":" in host and not host.startswith("[") else host
        port = _count("MASTER_PORT", "Use a port.") if _variable("MASTER_PORT") else _TORCHRUNS_PORT
        return _set_by("MASTER_ADDR", run, {"rdzv_endpoint": f"{host}:{port}"})
    if run.launch.rdzv_endpoint is None:
        raise InputError(
            f"With PET_NNODES={_variable('NNODES')}, the nodes need a place to meet. Name one of them in "
            "PET_MASTER_ADDR, PET_RDZV_ENDPOINT or launch.rdzv_endpoint."
        )
    return run


def _variable(name: str) -> str:
    return os.environ.get(f"PET_{name}", "").strip()


def _count(name: str, fix: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", _variable(name)):
        raise InputError(f"PET_{name}={shown(_variable(name))} cannot be used. {fix}")
    return int(_variable(name))


def _set_by(name: str, run: Run, keys: dict[str, Any]) -> Run:
    try:
        return _with_keys(run, keys)
    except InputError as error:
        raise InputError(f"From PET_{name}: {error}") from None


def _with_keys(run: Run, keys: dict[str, Any]) -> Run:
    return replace(run, launch=replace(run.launch, **keys))


def _typed_keys(overrides: Sequence[str]) -> Collection[str]:
    """Those of `launch` that the command line gives a value, one by one or as a mapping."""
    given = [f"{name} {text}" for name, text in map(split_override, overrides) if text not in ("", "null")]
    words = re.findall(r"\w+", " ".join(each for each in given if re.match(r"launch\b", each)))
    return [field.name for field in fields(LaunchConfig) if field.name in words]
