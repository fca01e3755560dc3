"""A resume is exact with the user's optimizer and data set, whatever they keep, or they are refused."""

import json
import random

import numpy as np
import pytest
import torch
from torch import nn

from hyperlaunch import PassConfig, parallelize
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.config.schema.run import Run
from hyperlaunch.data.custom_dataset import open_dataset
from hyperlaunch.errors import InputError
from hyperlaunch.optim.build import CustomOptimizer
from hyperlaunch.run_folder.checkpoint.manifest import OPTIMIZERS
from hyperlaunch.train.trainer import train
from tests.train.runs import column, run_here, small_overrides, small_run
from tests.zoo import Doing


class InGroups(torch.optim.Optimizer):
    def __init__(self, parameters, lr, weight_decay=0.0, scale=1.0):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "scale": scale, "k": 0})

    def factor(self, group):
        group["k"] += 1
        return group["k"]

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            rate = group["lr"] * group["scale"] * float(self.factor(group))
            for x in group["params"]:
                x.sub_(x.grad, alpha=rate)


class Everywhere(InGroups):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        self.calls, self.noise = 0, np.random.default_rng(0)

    def factor(self, group):
        self.calls += 1
        group["scale"] *= 0.9
        in_group = group.setdefault("total", torch.zeros(())).add_(1)
        in_state = self.state.setdefault("k", torch.zeros(1)).add_(1)
        return super().factor(group) + self.calls + in_group + in_state + torch.rand(()) + self.noise.random()


class InAList(InGroups):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        self.sums = [torch.zeros(2)]

    def factor(self, _):
        return self.sums[0].add_(1).sum()


def train_with(kind, folder, name, *keys):
    run_here(train, small_run(folder, name, f"optimizer._target_={__name__}.{kind.__name__}", *keys))
    return column(folder / name)


@pytest.mark.usefixtures("eager")
@pytest.mark.long
def test_an_optimizer_resumes_with_all_that_it_keeps(tmp_path):
    train_with(Everywhere, tmp_path, "parts", "train.steps=3")
    assert train_with(Everywhere, tmp_path, "parts") == train_with(Everywhere, tmp_path, "whole")


@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.usefixtures("eager")
@pytest.mark.long
def test_the_recipe_still_sets_its_settings(tmp_path, monkeypatch, is_older):
    save_state = CustomOptimizer.save_state

    def as_in_0_2_0(optimizer, snapshot):
        save_state(optimizer, snapshot)
        for record in snapshot.optimizer_records.values():
            del record["learned"], record["extras"]

    if is_older:
        monkeypatch.setattr(CustomOptimizer, "save_state", as_in_0_2_0)
    train_with(InGroups, tmp_path, "run", "train.steps=2")
    train_with(InGroups, tmp_path, "run", "train.steps=3", "+optimizer.args.scale=0.5")
    records = json.loads((tmp_path / "run/checkpoints/step-00000003" / OPTIMIZERS).read_text())
    assert {(x["group"]["k"], x["group"]["scale"]) for x in records.values()} == {(3, 0.5)}


@pytest.mark.usefixtures("eager")
def test_one_whose_state_no_checkpoint_holds_is_refused_before_its_first_step(tmp_path):
    with pytest.raises(InputError, match="InAList keeps state that no checkpoint holds"):
        train_with(InAList, tmp_path, "run")
    assert not (tmp_path / "run/metrics.jsonl").exists()


SHARED = np.random.RandomState(0)


class Drawing:
    def __init__(self, seed=0):
        self.numpy, self.transforms = np.random.default_rng(), [nn.Identity()]
        self.transforms[0].generator, self.python = torch.Generator().manual_seed(seed), None

    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.python = self.python or random.Random(3)
        by_torch = torch.rand((), generator=self.transforms[0].generator).item()
        return {"x": [self.numpy.random(), self.python.random(), by_torch, SHARED.rand()]}


class Counting(Drawing):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return {"x": self.calls}


def dataset(kind, **args):
    return open_dataset(Job(Run(data=DataConfig(target=f"{__name__}.{kind.__name__}", args=args))).data, None)


def test_a_data_sets_own_generators_draw_by_the_sample_and_not_by_what_was_read_before():
    whole, resumed = dataset(Drawing), dataset(Drawing)
    drawn = np.array([whole.item(1, occasion)["x"] for occasion in range(4)])
    assert len(np.unique(drawn)) == drawn.size
    assert (resumed.item(1, 3)["x"] == drawn[3]).all() and resumed.identity({}) == whole.identity({})
    assert (dataset(Drawing, seed=1).item(1, 3)["x"] != drawn[3]).all()


def test_a_data_set_with_other_state_is_refused():
    with pytest.raises(InputError, match="sample 0 has another x when it is read again"):
        dataset(Counting)


class CountingInEvaluation(Doing):
    def __init__(self):
        super().__init__(lambda _, x: x)
        self.calls = 0

    def forward(self, tokens):
        self.calls += not self.training
        return super().forward(tokens)


@pytest.mark.long
def test_what_only_evaluation_would_refuse_is_refused_before_training(tmp_path):
    keys = [f"model._target_={__name__}.CountingInEvaluation", f"data.eval_path={tmp_path / 'train.npy'}"]
    plain = [key for key in small_overrides(tmp_path, "run") if not key.startswith("model.")]
    with pytest.raises(InputError, match=r"changes CountingInEvaluation.calls"):
        run_here(train, compose([*plain, *keys, "engine=graph"]))
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_an_own_loop_is_told_what_the_step_would_not_see():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Dropout(0.1), nn.Linear(8, 8))
    model.steps_done, tokens = 0, torch.arange(4)[None]
    sizes = {"global_batch_size": 1, "micro_batch_size": 1, "seq_len": 4}
    step = parallelize(model, PassConfig(inductor={"mode": "none"}), device="cpu", **sizes)
    model.steps_done = 1
    step(tokens, tokens)
    with (
        step.parameters()[0].register_post_accumulate_grad_hook(print),
        pytest.raises(InputError, match=r"0.weight has a gradient hook, which would never run"),
    ):
        step(tokens, tokens)
    model[1].p = 0.2
    with pytest.raises(InputError, match=r"1.p is 0.2, and was 0.1"):
        step(tokens, tokens)
