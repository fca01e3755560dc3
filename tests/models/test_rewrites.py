"""Models of `transformers` that have parts rewritten."""

import json

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.graph.capture.python_state import has_users_code
from hyperlaunch.models.build import build_model
from tests.published import PUBLISHED


@pytest.mark.long
@pytest.mark.parametrize("name", ["Llama 4 Scout", "Phi-4-mini"])
def test_a_rewrite_is_not_taken_for_the_users_code(name, tmp_path):
    """That is captured several times, to be checked."""
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    built = build_model(Job(compose([f"model.pretrained={tmp_path}"])).model, weights=False)
    assert not has_users_code(built.module)
