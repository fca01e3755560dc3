from dataclasses import FrozenInstanceError
from pathlib import Path

import numpy as np
import pytest

from hyperlaunch import PassConfig
from hyperlaunch.config.compose import compose
from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.config.schema.pass_config import ExtraPass, FsdpConfig
from hyperlaunch.config.schema.table import KEYS
from hyperlaunch.config.schema.training import OptimizerConfig, TrainConfig
from hyperlaunch.errors import InputError


def test_python_may_give_dicts_and_lists():
    config = PassConfig(
        fsdp={"reshard_after_forward": True},
        passes={"extra": [{"_target_": "my.Pass", "after": "dce"}], "disable": "overlap"},
        audit={"allow": {"cp": ["permute"]}},
    )
    assert config.fsdp == FsdpConfig(reshard_after_forward=True)
    assert config.passes.extra == (ExtraPass("my.Pass", "dce"),)
    assert config.passes.disable == ("overlap",)
    assert config.audit.allow == {"cp": ("permute",)}
    with pytest.raises(FrozenInstanceError):
        config.fsdp.enabled = False


def test_python_may_give_paths_and_numpy_numbers():
    assert DataConfig(path=Path("/a b")).path == ("/a b",)
    assert type(TrainConfig(steps=np.int64(3)).steps) is int
    assert OptimizerConfig(lr=np.float32(0.5)).lr == 0.5
    assert type(OptimizerConfig(lr=1).lr) is float


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"fsdp": {"reshard": True}}, "unknown key fsdp.reshard"),
        ({"fsdp": True}, "fsdp=true needs a mapping"),
        ({"fsdp": {"enabled": "maybe"}}, "fsdp.enabled=maybe has the wrong type. Use true or false"),
        ({"pp": {"stages": True}}, "pp.stages=true has the wrong type"),
        ({"pp": {"stages": 1.5}}, "Use a whole number"),
        ({"pp": {"stages": None}}, "pp.stages=null has the wrong type"),
        ({"pp": {"stages": 0}}, "pp.stages=0 is too small. Use 1 or more"),
        ({"overlap": {"prefetch_mb": float("nan")}}, "Use a finite number"),
        ({"bucketing": {"size_mb": 0}}, "Use more than 0"),
        ({"tp": {"plan": ["a"]}}, "is not a mapping"),
        ({"precision": "BF16"}, "Did you mean bf16?"),
    ],
)
def test_bad_values_are_refused_by_name(given, message):
    with pytest.raises(InputError) as refusal:
        PassConfig(**given)
    assert message in str(refusal.value)


def test_every_key_has_help_and_a_valid_default():
    for key in KEYS.values():
        assert key.help.strip(), key.name
        assert key.convert(key.default) == key.default, key.name


@pytest.mark.parametrize("override", ["train.seq_len=10000000000", "hardware.memory_gib=1e300"])
def test_a_size_that_no_plan_could_handle_is_refused(override):
    with pytest.raises(InputError, match=rf"{override.partition('=')[0]}=\S+ is too large. Use \d+ or less"):
        compose(["hardware=h100", override])


@pytest.mark.parametrize(("given", "taken"), [("Auto", "auto"), ("on", True), ("false", False), (True, True)])
def test_resharding_is_a_switch_or_auto(given, taken):
    assert FsdpConfig(reshard_after_forward=given).reshard_after_forward == taken


def test_another_word_for_resharding_is_refused():
    with pytest.raises(InputError, match=r"forward=always has the wrong type. Use true, false or auto"):
        FsdpConfig(reshard_after_forward="always")
