"""The hardware that all ranks build their step for."""

from dataclasses import replace

from hyperlaunch.config.schema.hardware import FEATURES, Hardware, assumed_hardware
from hyperlaunch.distributed.device import device_name
from hyperlaunch.distributed.world import World
from hyperlaunch.machine.card import abilities


def stated_hardware(hardware: Hardware | None, world: World) -> Hardware | None:
    """The recipe's `hardware`, unless it was named only to plan for another kind of device."""
    return hardware if hardware is not None and hardware.device == world.device.type else None


def hardware_of(world: World, named: Hardware | None = None) -> Hardware:
    """What all ranks build for, since they must build the same graph even where their GPUs differ."""
    kind = world.device.type
    name, local_size = world.gather([device_name(world.device), world.local_size])[0]
    hardware = replace(named or assumed_hardware(kind, name), device=kind, devices_per_node=local_size)
    if kind != "cuda":
        return hardware
    cards = world.gather(abilities(world.device))
    features = tuple(name for name in FEATURES if all(name in card["features"] for card in cards))
    least_kib = min(card["shared_memory_kib"] for card in cards)
    return replace(hardware, features=features, shared_memory_kib=least_kib)
