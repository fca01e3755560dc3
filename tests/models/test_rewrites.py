"""Models of `transformers` that have parts rewritten."""

import json

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.export.command import write_export
from hyperlaunch.graph.capture.python_state import has_users_code
from hyperlaunch.models.build import build_model
from tests.published import PUBLISHED, save_published
from tests.train.tuning import tune


@pytest.mark.long
@pytest.mark.parametrize("name", ["Llama 4 Scout", "Phi-4-mini"])
def test_a_rewrite_is_not_taken_for_the_users_code(name, tmp_path):
    """That is captured several times, to be checked."""
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    built = build_model(Job(compose([f"model.pretrained={tmp_path}"])).model, weights=False)
    assert not has_users_code(built.module)


@pytest.mark.slow
def test_a_run_of_llama_4_from_before_its_experts_were_adapted_exports(tmp_path, monkeypatch):
    save_published("Llama 4 Scout", tmp_path / "base")
    with monkeypatch.context() as earlier:
        earlier.setattr("hyperlaunch.models.lora.expert_stacks", lambda _: {})
        tune(tmp_path, "run", "lora.rank=2", "train.steps=1")
    for out, adapter in (("merged", False), ("adapter", True)):
        assert "has the loss" in write_export(tmp_path / "run", tmp_path / out, adapter=adapter)[-1]
