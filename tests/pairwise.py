"""Which cases `make test` runs. The others are slow, so each still runs in its turn."""

import pytest

AXES = {"fsdp": {}, "pp": {"pp": {"stages": 2}}, "tp": {"tp": {"size": 2}}, "cp": {"cp": {"size": 2}}}
# These need a model or a reference of their own, so they cannot share the rows of test_layouts.PAIRWISE.
USUAL_AXIS = {
    "dropout": "cp",
    "random ops": "tp",
    "evaluation": "pp",
    "fp16": "pp",
    "an added loss": "cp",
    "a model that takes targets": "cp",
    "skips between blocks": "pp",
    "a smoothed loss": "tp",
    "dpo": "cp",
    "distillation": "fsdp",
    "a custom objective": "pp",
}


def slow(*values, id=None):
    return pytest.param(*values, marks=pytest.mark.slow, id=id)


def slow_except(values, *usual):
    """A parameter for each value."""
    assert all(value in values for value in usual)
    return [value if value in usual else slow(value) for value in values]


def in_two_groups(names, *usual):
    """Two parameters, each a list of names, for cases that share a launch of ranks."""
    assert all(name in names for name in usual)
    others = [name for name in names if name not in usual]
    return [pytest.param(list(usual), id="usual"), slow(others, id="others")]


def axes_for(feature):
    return in_two_groups(AXES, USUAL_AXIS[feature])
