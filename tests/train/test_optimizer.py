from types import SimpleNamespace

import pytest
import torch

from hyperlaunch.config.job import OptimizerSpec
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.config.schema.training import OptimizerConfig
from hyperlaunch.engine.shards import LocalShard, Piece
from hyperlaunch.graph.ir.step import StateSpec
from hyperlaunch.optim.optimizer import Optimizer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
RULES = {
    "adamw": (
        OptimizerConfig(betas=(0.8, 0.9), eps=0.01, weight_decay=0.1),
        lambda weights: torch.optim.AdamW(
            weights, betas=(0.8, 0.9), eps=0.01, weight_decay=0.1, foreach=False
        ),
    ),
    "sgd": (OptimizerConfig(kind="sgd"), lambda weights: torch.optim.SGD(weights, foreach=False)),
    "momentum": (
        OptimizerConfig(kind="sgd", momentum=0.9, weight_decay=0.1),
        lambda weights: torch.optim.SGD(weights, momentum=0.9, weight_decay=0.1, foreach=False),
    ),
}


class WholeShards:
    """What an optimizer needs of an engine, for whole tensors in one process."""

    index = 0

    def __init__(self, tensors):
        self.shards, state = {}, {}
        for name, x in tensors.items():
            whole = Piece((0,) * x.dim(), (slice(None),) * x.dim())
            self.shards[name] = LocalShard(name, tuple(x.shape), (whole,), x, True, False, owner=True)
            state[name] = StateSpec(tuple(x.shape), x.dtype, True, True, False)
        self.world = SimpleNamespace(device=x.device)
        self.target = SimpleNamespace(config=PassConfig(), mesh=Mesh(), device=x.device, hardware=Hardware())
        self.layout = SimpleNamespace(state=state, target=self.target)

    def take_gradients(self):
        gradients = {name: x.tensor.grad for name, x in self.shards.items() if x.tensor.grad is not None}
        for name in gradients:
            self.shards[name].tensor.grad = None
        return gradients


def build_optimizer(weights, config, max_grad_norm):
    tensors = {str(index): weight.requires_grad_() for index, weight in enumerate(weights)}
    return Optimizer(WholeShards(tensors), OptimizerSpec(config, max_grad_norm))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("max_grad_norm", [None, 0.5, 1000.0])
@pytest.mark.parametrize("rule", RULES)
def test_updates_equal_clipping_and_a_plain_optimizer(rule, max_grad_norm, device):
    torch.manual_seed(0)
    ours = [torch.randn(shape, device=device) for shape in ((37, 5), (3,), (0, 4), (2, 2))]
    theirs = [weight.clone() for weight in ours]
    config, make_plain = RULES[rule]
    optimizer, plain = build_optimizer(ours, config, max_grad_norm), make_plain(theirs)
    for lr in (0.1, 0.05, 0.2):
        for mine, other in zip(ours[:3], theirs, strict=False):  # The last is unused.
            other.grad = torch.randn_like(other)
            mine.grad = other.grad.t().clone(memory_format=torch.contiguous_format).t()
        norm = torch.nn.utils.clip_grad_norm_(theirs, max_grad_norm or torch.inf)
        plain.param_groups[0]["lr"] = lr
        plain.step()
        optimizer.update(SimpleNamespace(loss=torch.ones((), device=device), grad_norm=norm), lr)
        assert all(weight.grad is None for weight in ours)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize(("loss", "norm"), [(torch.nan, 1.0), (1.0, torch.inf), (-torch.inf, torch.inf)])
@pytest.mark.parametrize("rule", RULES)
def test_what_is_not_finite_changes_nothing(rule, loss, norm, max_grad_norm, device):
    weight = torch.ones(40, device=device)
    optimizer = build_optimizer([weight], RULES[rule][0], max_grad_norm)
    weight.grad = torch.full_like(weight, torch.nan)
    loss, norm = torch.tensor([loss, norm], device=device)
    optimizer.update(SimpleNamespace(loss=loss, grad_norm=norm), 0.1)
    assert weight.eq(1).all() and not any(optimizer.counters()["0"])
    assert not any(moment.any() for moment in optimizer.moments.read("0").values())


def test_a_rank_may_have_nothing_to_train():
    weight = torch.ones(0, 4)
    weight.grad = torch.ones(0, 4)
    result = SimpleNamespace(loss=torch.ones(()), grad_norm=torch.ones(()))
    build_optimizer([weight], OptimizerConfig(), 1.0).update(result, 0.1)
    assert weight.grad is None


@pytest.mark.gpu
def test_an_update_does_not_wait_for_the_gpu():
    weight = torch.ones(40, device="cuda")
    optimizer = build_optimizer([weight], OptimizerConfig(), 1.0)
    weight.grad = torch.ones_like(weight)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.update(SimpleNamespace(loss=weight.grad.sum(), grad_norm=weight.grad.norm()), 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert weight.lt(1).all()
