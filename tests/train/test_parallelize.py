import pytest
import torch
from torch import nn

from hyperlaunch import PassConfig, parallelize
from hyperlaunch.errors import InputError

BATCH = {"global_batch_size": 2, "micro_batch_size": 1, "seq_len": 4}
EAGER = {"inductor": {"mode": "none"}}


@pytest.mark.parametrize(
    ("keys", "device", "message"),
    [
        (EAGER, "cuda", "torch sees no GPU"),
        ({**EAGER, "passes": {"dump": True}}, "cpu", "passes.dump writes into a run folder"),
        ({}, "cpu", "CXX=no-such-compiler"),
    ],
)
def test_what_cannot_be_honoured_is_refused(monkeypatch, keys, device, message):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=message):
        parallelize(nn.Embedding(4, 4), PassConfig(**keys), device=device, **BATCH)


def test_the_models_own_parallel_plan_is_the_default(monkeypatch):
    monkeypatch.setattr(
        "hyperlaunch.train.parallelize.build_step", lambda *_, **given: given["parallel_plan"]
    )
    model, config = nn.Sequential(nn.Embedding(4, 4)), PassConfig(**EAGER)
    model.parallel_plan = {"0": "vocabulary"}
    assert parallelize(model, config, device="cpu", **BATCH) == {"0": "vocabulary"}
    assert parallelize(model, config, device="cpu", parallel_plan={"0": "row"}, **BATCH) == {"0": "row"}
