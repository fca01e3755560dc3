"""The machine that a plan is for: the named hardware, or else this one."""

from dataclasses import dataclass, replace

import torch

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.hardware import Hardware, assumed_hardware
from hyperlaunch.distributed.device import available_memory_bytes, device_name
from hyperlaunch.errors import InputError
from hyperlaunch.launch.machine import choose_ranks, count_cores, count_gpus
from hyperlaunch.machine.card import abilities

# On CPUs the rest is left to what is no tensor. A GPU's plan counts that, and leaves room for workspaces
# alone.
_USABLE_SHARE = {"cpu": 0.92, "cuda": 0.98}


@dataclass(frozen=True)
class Machine:
    hardware: Hardware  # as the passes of a real run would see it
    world_size: int
    memory_bytes: int  # for each rank
    slowdown: float = 1.0  # ranks on CPUs share a node's cores, however many ranks there are
    is_here: bool = False

    @property
    def host_bytes(self) -> int | None:
        """What a node can pin, if that is known."""
        named = self.hardware.host_memory_gib
        sizes = [int(named * 2**30)] if named else []
        return min([*sizes, *[available_memory_bytes(torch.device("cpu"), 1)] * self.is_here], default=None)

    @property
    def usable_bytes(self) -> int:
        return max(int(_USABLE_SHARE[self.hardware.device] * self.memory_bytes), 1)


def runtime_bytes(hardware: Hardware, num_communicators: int) -> int:
    """What a GPU holds outside torch's allocator."""
    gib = hardware.context_gib + num_communicators * hardware.communicator_gib
    return int(gib * 2**30) if hardware.device == "cuda" else 0


def machine_for(job: Job) -> Machine:
    """Of a range of nodes, a plan takes the fewest, where each rank holds the most."""
    hardware, num_nodes = job.recipe.hardware, job.recipe.launch.node_counts[0]
    if hardware is None:
        if job.recipe.launch.device == "cuda" and not count_gpus():
            raise InputError(
                "launch.device=cuda, and torch sees no GPU here. Name one to plan for: hardware=h100."
            )
        return this_machine(job, num_nodes * choose_ranks(job.recipe.launch, job.recipe.pass_config)[1], None)
    local_size, is_gpu = (
        job.recipe.launch.nproc_per_node or hardware.devices_per_node,
        hardware.device == "cuda",
    )
    if is_gpu and local_size > hardware.devices_per_node:
        raise InputError(
            f"launch.nproc_per_node={local_size} needs a GPU for each rank, and a node of {hardware.name} "
            f"has {hardware.devices_per_node}. Use more launch.nnodes, or "
            f"hardware.devices_per_node={local_size}."
        )
    crowding = 1.0 if is_gpu else local_size / hardware.devices_per_node
    memory_bytes = int(hardware.memory_gib * 2**30 / crowding)
    hardware = replace(hardware, devices_per_node=local_size)
    return Machine(hardware, num_nodes * local_size, memory_bytes, crowding)


def this_machine(job: Job, world_size: int, named: Hardware | None) -> Machine:
    """Where a launch would train. `named` gives the rates, and caps the memory, if it is of this kind."""
    kind, local_size = choose_ranks(job.recipe.launch, job.recipe.pass_config)
    device = torch.device(kind, 0) if kind == "cuda" else torch.device(kind)
    return machine_of_ranks(device, local_size, world_size, named)


def machine_of_ranks(
    device: torch.device, local_size: int, world_size: int, named: Hardware | None
) -> Machine:
    kind = device.type
    memory_bytes, name = available_memory_bytes(device, local_size), device_name(device)
    if named is not None and named.device == kind:
        hardware = named
        share = 1.0 if kind == "cuda" else named.devices_per_node / local_size
        memory_bytes = min(memory_bytes, int(named.memory_gib * 2**30 * share))
    else:
        hardware = assumed_hardware(kind, name)
    slowdown = 1.0 if kind == "cuda" else local_size / count_cores()
    hardware = replace(hardware, devices_per_node=local_size, **abilities(device))
    return Machine(hardware, world_size, memory_bytes, slowdown, is_here=True)
