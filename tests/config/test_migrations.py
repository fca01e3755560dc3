"""A stored config of an earlier format says the same in today's keys, however it is read."""

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.migrations import CONFIG_FORMAT
from hyperlaunch.config.stored import load_run, to_plain
from hyperlaunch.errors import InputError

READERS = {
    "as it is": lambda: load_run("old"),
    "with overrides": lambda: load_run("old", ["run.seed=1"]),
    "as a recipe": lambda: compose(["+recipe=old/config.yaml"]),
}


@pytest.fixture(params=READERS)
def read(request, write):
    def read(version, text):
        write(f"format_version: {version}\n{text}", "old/config.yaml")
        return READERS[request.param]()

    return read


@pytest.mark.parametrize(("version", "stored", "meant"), [(1, 0.0, None), (1, 0.01, 0.01), (2, 0.0, 0)])
def test_the_old_default_of_the_routers_loss_becomes_todays(read, version, stored, meant):
    run = read(version, f"model: {{num_experts: 4}}\nmoe: {{aux_loss_weight: {stored}}}")
    assert run.pass_config.moe.aux_loss_weight == meant


@pytest.mark.parametrize(
    ("version", "policy", "meant"), [(1, "auto", "auto"), (1, "full", True), (2, "auto", True)]
)
def test_weights_that_were_freed_by_memory_still_are(read, version, policy, meant):
    run = read(version, f"fsdp: {{reshard_after_forward: true}}\nrecompute: {{policy: {policy}}}")
    assert run.pass_config.fsdp.reshard_after_forward == meant


def test_a_config_is_stored_again_in_todays_format(read):
    assert to_plain(read(1, "train: {steps: 3}"))["format_version"] == CONFIG_FORMAT


def test_a_section_that_is_no_mapping_is_refused_as_in_any_config(read):
    with pytest.raises(InputError, match="moe"):
        read(1, "moe: 3")
