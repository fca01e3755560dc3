"""What to change when a layout does not fit."""

import math
from collections.abc import Mapping

from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.config.schema.run import Run
from hyperlaunch.plan.machine import Machine


def size_text(num_bytes: float) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if num_bytes >= 2**power:
            return f"{num_bytes / 2**power:.1f} {unit}"
    return f"{num_bytes:.0f} B"


def what_to_try(run: Run, machine: Machine, mesh: Mesh, needs: Mapping[str, float]) -> list[str]:
    """Changes, first those against the largest of `needs`, which are a rank's bytes by kind."""
    fsdp, micro_batch_size = run.pass_config.fsdp, run.train.micro_batch_size
    state = needs["weights"] + needs["optimizer"] + needs["gradients"]
    options: list[tuple[float, str]] = []
    if mesh.replica * (1 if fsdp.enabled else mesh.cp) > 1:
        options.append((state, "fsdp.replicas=1" if fsdp.enabled else "fsdp.enabled=true"))
    if gathered := needs.get("gathered"):
        if fsdp.enabled and not fsdp.reshard_after_forward and mesh.fsdp * mesh.cp > 1:
            options.append((gathered + needs["gradients"], "fsdp.reshard_after_forward=true"))
        elif fsdp.reduce_once and mesh.fsdp * mesh.cp > 1:
            options.append((needs["gradients"], "fsdp.reduce_once=false"))
    if activations := needs.get("activations"):
        if micro_batch_size > 1:
            options.append((activations, "train.micro_batch_size=1"))
        if stronger := {"none": "selective", "selective": "full"}.get(run.pass_config.recompute.policy):
            options.append((activations, f"recompute.policy={stronger}"))
        if mesh.pp > 1 and run.pass_config.pp.schedule == "gpipe":
            options.append((activations, "pp.schedule=1f1b"))
        options.append((activations / 4, "a shorter train.seq_len"))
        if mesh.num_data_ranks % 2 == 0:
            options.append((activations / 2, f"cp.size={2 * mesh.cp} or tp.size={2 * mesh.tp}"))
    floor = (needs["weights"] + needs["optimizer"]) / mesh.replica
    if floor > machine.usable_bytes or not activations:  # recomputing cannot help
        options = [
            option for option in options if option[1].startswith("fsdp.") and floor < machine.usable_bytes
        ]
        count = math.ceil(machine.world_size * state / mesh.replica / machine.usable_bytes)
        if count > machine.world_size:
            options.append((state, f"{count} or more ranks of this size (launch.nnodes)"))
    else:
        options.append((state / 2, "more ranks (launch.nnodes)"))
    if copy := needs.get("checkpoint"):
        options.append((copy, "checkpoint.async=false"))
    if not run.lora.rank and needs["optimizer"]:
        options.append((needs["optimizer"] / 2, "lora.rank=16 to fine-tune"))
    options.append((0, "a smaller model"))
    return [text for _, text in sorted(options, key=lambda option: -option[0])]
