import threading
from functools import partial

import pytest
import torch
from torch import nn, optim
from transformers.optimization import Adafactor

from hyperlaunch import PassConfig, parallelize
from hyperlaunch.engine import optimizer_guard
from hyperlaunch.errors import InputError
from tests.ranks import on_ranks


class Own(optim.Optimizer):
    """Keeps its state in a list of its own, made when it is built."""

    def __init__(self, parameters, direction):
        super().__init__(parameters, {"lr": 0.01})
        self.direction = direction
        self.momenta = [torch.zeros_like(x) for x in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        for x, momentum in zip(self.param_groups[0]["params"], self.momenta, strict=True):
            x.sub_(self.direction(momentum.lerp_(x.grad, 0.1)), alpha=self.param_groups[0]["lr"])


def first_steps(make, is_split=True):
    torch.manual_seed(0)
    shards = [torch.randn(shape, requires_grad=True) for shape in ((6, 5), (3, 7))]
    if is_split is not None:
        optimizer_guard.guard(shards, is_split)
    optimizer = make(shards)
    schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)  # a warm-up from 0

    def closure():
        for x in shards:
            x.grad = torch.randn_like(x)
        return torch.ones(())

    for _ in range(3):
        closure()
        optimizer.step(*[closure] * isinstance(optimizer, optim.LBFGS))
        schedule.step()
    return shards


ELEMENT_WISE = [
    *(getattr(optim, name) for name in ("Adam", "Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam")),
    optim.RMSprop,
    optim.Rprop,
    partial(optim.Adam, fused=True),
    partial(Own, direction=torch.sign),
    partial(Own, direction=lambda x: x + torch.randn_like(x)),
]
OTHERS = [
    optim.Muon,
    optim.Adafactor,
    optim.LBFGS,
    partial(Own, direction=lambda x: x / x.norm()),
    partial(Own, direction=lambda x: x / x.norm().clamp(min=10)),
    partial(Own, direction=lambda x: x - x.mean(0)),
    partial(Own, direction=lambda x: x / len(x)),
    partial(Own, direction=lambda x: x / x.norm() if x.shape[1] > 4 else x),
    partial(Own, direction=lambda x: (x.view(3, -1) / x.view(3, -1).norm()).view_as(x)),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", ELEMENT_WISE)
def test_an_element_wise_optimizer_runs_as_if_unguarded(make):
    assert all(map(torch.equal, first_steps(make), first_steps(make, is_split=None)))


@pytest.mark.parametrize("make", OTHERS)
def test_any_other_is_refused(make):
    with pytest.raises(InputError, match="does not treat each element alone"):
        first_steps(make)


def test_a_stage_of_whole_parameters_takes_an_optimizer_that_treats_each_alone():
    assert all(map(torch.equal, first_steps(optim.Muon, False), first_steps(optim.Muon, None)))
    with pytest.raises(InputError, match="LBFGS does not"):
        first_steps(optim.LBFGS, False)


def test_only_the_first_step_is_checked(monkeypatch):
    checks = []
    monkeypatch.setattr(optimizer_guard, "_check", lambda *args: checks.append(args))
    first_steps(optim.Adam)
    assert len(checks) == 1


def muon_on(world, layouts):
    refused = []
    for keys in layouts:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8, bias=False))
        config = PassConfig(inductor={"mode": "none"}, **keys)
        step = parallelize(model, config, global_batch_size=2, micro_batch_size=1, seq_len=4, device="cpu")
        optimizer = optim.Muon(step.parameters())
        step(*[torch.arange(4)[None]] * 2)
        try:
            refused.append(optimizer.step())
        except InputError as error:
            refused.append(str(error).partition(",")[0])
    return refused


@pytest.mark.ranks
def test_muon_is_refused_on_shards_and_runs_on_a_whole_model():
    assert (
        on_ranks(2, muon_on, [{}, {"fsdp": {"enabled": False}}])
        == [["Muon does not treat each element alone", None]] * 2
    )


def test_one_that_cannot_be_copied_whole_is_tried_all_the_same():
    def with_lock(kind, shards):
        optimizer = kind(shards)
        optimizer.lock = threading.Lock()
        return optimizer

    first_steps(partial(with_lock, optim.Adam))
    with pytest.raises(InputError, match="Adafactor does not"):
        first_steps(partial(with_lock, optim.Adafactor))


def test_one_that_cannot_be_tried_is_refused():
    with pytest.raises(InputError, match="a trial on small tensors could not show"):
        first_steps(partial(Own, direction=lambda x: x.view(5, 6) if len(x) == 6 else x.view(3, 7)))


def test_shards_are_clipped_only_by_a_norm_that_is_given():
    shard, whole = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True)
    shard.grad, whole.grad = torch.ones(4), torch.ones(4)
    optimizer_guard.guard([shard], is_split=True)
    with pytest.raises(InputError, match=r"Use torch.nn.utils.clip_grads_with_norm_"):
        nn.utils.clip_grad_norm_(iter([shard]), 1.0)
    nn.utils.clip_grads_with_norm_([shard], 1.0, torch.tensor(2.0))
    nn.utils.clip_grad_norm_(whole, 1.0)
    torch.testing.assert_close([shard.grad, whole.grad], [torch.full((4,), 0.5)] * 2)


def test_large_parameters_of_the_users_own_do_not_switch_the_check_off():
    with pytest.raises(InputError, match="Adafactor does not"):
        first_steps(lambda shards: optim.Adafactor([*shards, nn.Parameter(torch.ones(9, 9))]))


def test_an_optimizer_without_a_rate_is_tried_too():
    shard = torch.randn(6, 5, requires_grad=True)
    shard.grad = torch.ones_like(shard)
    optimizer_guard.guard([shard], is_split=True)
    with pytest.raises(InputError, match="Adafactor does not"):
        Adafactor([shard]).step()
