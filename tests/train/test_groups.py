"""`optimizer.groups`."""

import json

import pytest
import torch
from torch import nn

from hyperlaunch.config.compose import compose
from hyperlaunch.config.schema.training import OptimizerConfig
from hyperlaunch.engine.eager.engine import EagerEngine
from hyperlaunch.errors import InputError
from hyperlaunch.optim.groups import assign_groups
from hyperlaunch.run_folder.checkpoint.read import open_weights
from tests.run_folder.saving import read


def assigned(*groups, lr=0.5):
    layers = {"embed": nn.Embedding(4, 2), "mix": nn.Linear(2, 2), "heads": nn.LayerNorm((2, 2), bias=False)}
    model = nn.ModuleDict(layers | {"out": nn.Linear(2, 4, bias=False), "fixed": nn.Linear(2, 2)})
    model.out.weight = model.embed.weight
    model.fixed.requires_grad_(False)
    settings = assign_groups(model, OptimizerConfig(lr=lr, weight_decay=0.1, groups=groups))
    return {name: tuple(each) for name, each in settings.items()}


def test_each_setting_comes_from_the_first_group_that_has_it():
    assert assigned({"match": "out", "lr": 2}, "no_decay", {"match": "*", "lr": 1, "weight_decay": 0.3}) == {
        "embed.weight": (4, 0.3),
        "mix.weight": (2, 0.3),
        "mix.bias": (2, 0),
        "heads.weight": (2, 0),
    }
    assert set(assigned(lr=0).values()) == {(1, 0.1)}


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"match": ["mix", "embd"], "lr": 1}], "embd, which matches no parameter. Did you mean embed"),
        ([{"match": "fixed", "lr": 1}], "matches only frozen parameters"),
        ([{"match": "mix", "lr": 1}, {"match": "bias", "lr": 2}], "the lr for bias has no effect"),
        ([{"match": "mix"}], "needs patterns, and a rate or a weight decay"),
        ([{"match": "mix", "rate": 1}], "unknown key optimizer.groups.rate"),
        (["nodecay"], "Use no_decay"),
    ],
)
def test_a_group_that_would_do_nothing_is_refused(groups, message):
    with pytest.raises(InputError, match=message):
        assigned(*groups)


@pytest.mark.long
def test_a_resumed_run_updates_as_torchs_groups_do_with_one_kernel_each(tmp_path, go, eager, monkeypatch):
    steps, call = [], EagerEngine.step

    def watched(self, batch, index):
        result = call(self, batch, index)
        trained = {name: shard.tensor for name, shard in self.shards.items() if shard.trainable}
        steps.append({name: (each.detach().clone(), each.grad.clone()) for name, each in trained.items()})
        return result

    monkeypatch.setattr(EagerEngine, "step", watched)
    keys = ("optimizer.groups=[no_decay,{match:embed_tokens,lr:0.05}]", "optimizer.weight_decay=0.5")
    keys += ("lr_schedule.warmup_steps=4", "train.max_grad_norm=null")
    shown = go("run", *keys, "train.steps=1")
    assert "lr 0.05, weight decay 0.5: model.embed_tokens.weight\n" in shown
    assert "lr 0.01, weight decay 0: model.layers.0.input_layernorm.weight and 4 more\n" in shown
    go("run", *keys, "train.steps=3", "profile.steps=[3]")

    weights = {name: weight for name, (weight, _) in steps[0].items()}
    groups = [
        {
            "params": [each],
            "peak": 0.05 if "embed" in name else 0.01,
            "weight_decay": 0.5 * ("norm" not in name),
        }
        for name, each in weights.items()
    ]
    plain = torch.optim.AdamW(groups, betas=(0.9, 0.95), foreach=False)
    for number, step in enumerate(steps, start=1):
        for group, (_, gradient) in zip(plain.param_groups, step.values(), strict=True):
            group["lr"], group["params"][0].grad = group["peak"] * number / 4, gradient
        plain.step()
    saved = open_weights(tmp_path / "run")
    torch.testing.assert_close({name: read(saved, name) for name in weights}, weights, rtol=1e-5, atol=1e-6)
    events = json.loads((tmp_path / "run/traces/step-3.rank-0.json").read_text())["traceEvents"]
    assert [event.get("name") for event in events].count("aten::_fused_adamw_") == 3


def test_only_the_recipes_that_set_a_decay_exempt_norms_from_it():
    no_decay = OptimizerConfig(groups=("no_decay",)).groups
    assert compose(["+recipe=llama1b"]).optimizer.groups == no_decay
    assert compose(["+recipe=llama70b", "optimizer=sgd"]).optimizer.groups == no_decay
    assert compose(["+recipe=llama8b", "optimizer.groups=[]"]).optimizer.groups == ()
    assert compose(["+recipe=tiny", "optimizer.weight_decay=0.1"]).optimizer.groups == ()
