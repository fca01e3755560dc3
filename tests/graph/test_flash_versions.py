import pytest
import torch
from torch.nn import attention

from hyperlaunch.graph.lowering.attention import flash_versions


class Handle:
    def remove(self):
        pass


@pytest.fixture
def installed(monkeypatch):
    """Two versions: the first takes heads of 64 alone, and the second up to 128."""

    def attend_once(width, dtype, device):
        assert width <= {"first": 64, "second": 128}[attention.current_flash_attention_impl()]

    candidates = ["first", "second"]
    for name in candidates:
        attention.register_flash_attention_impl(name, register_fn=Handle)
    monkeypatch.setattr(flash_versions, "_candidates", lambda: candidates)
    monkeypatch.setattr(flash_versions, "_attend_once", attend_once)
    yield
    flash_versions.use_newest.cache_clear()


def test_a_version_serves_until_a_width_fails_its_trial(installed):
    for width, version in ((64, "first"), (128, "second"), (32, "second"), (256, None), (16, None)):
        flash_versions.use_newest(width, torch.bfloat16, torch.device("cpu"))
        assert attention.current_flash_attention_impl() == version
