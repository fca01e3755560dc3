from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version

from hyperlaunch.config.schema.hardware import Hardware, known_hardware
from hyperlaunch.launch import doctor, machine
from hyperlaunch.machine import card

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def pretend(monkeypatch, built_for, major, minor, hip=None):
    found = SimpleNamespace(name="card", major=major, minor=minor, gcnArchName="gfx90a:sramecc+:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: found)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
    monkeypatch.setattr(torch.version, "hip", hip)


@pytest.mark.parametrize(
    ("built_for", "capability", "has_kernels"),
    [
        (CUDA_13, (8, 9), True),
        (CUDA_13, (7, 0), False),
        (CUDA_13, (11, 0), False),
        (["sm_86"], (8, 0), False),
        (["sm_80", "sm_90"], (12, 0), False),
        (["sm_80", "sm_90", "compute_90"], (12, 0), True),
        (["sm_100a"], (10, 3), False),
    ],
)
def test_a_build_of_torch_serves_the_cards_that_cuda_allows(built_for, capability, has_kernels, monkeypatch):
    pretend(monkeypatch, built_for, *capability)
    assert (card.why_no_kernels(0) is None) == has_kernels


def test_an_mi250_is_not_taken_for_an_h100(monkeypatch):
    pretend(monkeypatch, ["gfx90a", "gfx942"], 9, 0, hip="7.0")
    assert card.why_no_kernels(0) is None
    pretend(monkeypatch, ["gfx942"], 9, 0, hip="7.0")
    assert "which is gfx90a" in card.why_no_kernels(0)


def test_doctor_names_the_card_that_torch_has_no_kernels_for(monkeypatch):
    pretend(monkeypatch, CUDA_13, 7, 0)
    monkeypatch.setattr(machine, "count_gpus", lambda: 1)
    level, sentence = doctor.check_devices()
    assert level == "problem" and "Install a build of torch that has sm_70" in sentence


@pytest.mark.parametrize(
    ("major", "installed", "level", "words"),
    [
        (9, {"fla-core": "0.6.2", "triton": "3.8.0"}, "ok", "on the kernels of flash-linear-attention"),
        (8, {"fla-core": "0.6.3", "triton": "3.6.0"}, "ok", "on the kernels of flash-linear-attention"),
        (9, {"fla-core": "0.6.2", "triton": "3.6.0"}, "note", "needs Triton 3.7.1"),
        (9, {"fla-core": "0.4.1", "triton": "3.8.0"}, "note", "fla-core 0.4.1 is installed"),
        (9, {"triton": "3.8.0"}, "note", "pip install 'hyperlaunch[fla]'"),
        (7, {"fla-core": "0.6.2", "triton": "3.8.0"}, "note", "tensor cores"),
    ],
)
def test_doctor_says_what_the_fast_recurrent_kernels_need(major, installed, level, words, monkeypatch):
    monkeypatch.setattr(machine, "count_gpus", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: major >= 8)
    monkeypatch.setattr(card, "_release_of", {name: Version(x) for name, x in installed.items()}.get)
    found, sentence = doctor.check_recurrent_kernels()
    assert found == level and words in sentence


def test_the_extra_installs_the_releases_of_fla_that_a_run_takes():
    assert f'["fla-core{card.FLA_RELEASES}"]' in (Path(__file__).parents[1] / "pyproject.toml").read_text()


def test_listed_features_count_and_not_the_number():
    mi250 = Hardware(device="cuda", compute_capability=9.0, features=["bf16", "flash_attention"])
    assert mi250.has("bf16") and not mi250.has("fp8") and not mi250.has("grouped_matmul")
    assert known_hardware("L4").has("fp8") and not known_hardware("T4").has("bf16")
    assert not Hardware().has("bf16")
