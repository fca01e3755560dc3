"""The stand-in is each card that `hardware=` names, as torch, Triton and the trainer see it."""

import pytest
import torch

from hyperlaunch.config.places import group_files
from hyperlaunch.config.schema.hardware import FEATURES, known_hardware
from hyperlaunch.machine.card import features_of, shared_memory_bytes, why_no_kernels
from tests.gpu.running import call
from tests.gpu.stand_in.cards import CARDS

pytestmark = pytest.mark.rehearsal


def look_at_the_card(name):
    from triton.runtime import driver

    card, device, seen = CARDS[name], torch.device("cuda", 0), torch.cuda.get_device_properties(0)
    hardware = known_hardware(seen.name)
    assert hardware.name == name
    assert why_no_kernels(0) is None
    assert features_of(device) == tuple(filter(hardware.has, FEATURES))
    assert shared_memory_bytes(device) == hardware.shared_bytes
    assert 0.97 <= seen.total_memory / 2**30 / hardware.memory_gib <= 1
    assert seen.multi_processor_count == card.multiprocessors
    assert driver.active.get_current_target().arch == card.capability
    assert driver.active.utils.get_device_properties(0)["max_shared_mem"] == card.shared_kib * 1024


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.quick] * (name == "t4")) for name in CARDS]
)
def test_a_card_is_the_hardware_of_its_name(name):
    assert CARDS.keys() == group_files("hardware").keys() - {"cpu"}
    call(look_at_the_card, name, card=name)
