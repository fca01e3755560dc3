"""The oldest releases that the package accepts. `make test-floors` runs other tests on them."""

import tomllib
from pathlib import Path

import pytest
import transformers

from hyperlaunch.errors import InputError
from hyperlaunch.models.transformers_model import OLDEST_TRANSFORMERS, configure


def test_a_transformers_below_the_extras_floor_is_refused(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["transformers"] == [f"transformers>={OLDEST_TRANSFORMERS}"]
    target = transformers.LlamaForCausalLM
    monkeypatch.setattr("transformers.__version__", "5.9.0")
    with pytest.raises(InputError, match=r"transformers 5\.9\.0 is too old.*pip install"):
        configure(target, {}, None)
