"""Muon, moments in few bits, and the user's own optimizer, in one process."""

import pytest
import torch

from hyperlaunch.config.job import OptimizerSpec
from hyperlaunch.config.schema.training import OptimizerConfig
from hyperlaunch.distributed.world import World
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.graph.ir.step import StateSpec
from hyperlaunch.optim import formats
from hyperlaunch.optim.muon import orthogonalize
from hyperlaunch.optim.muon_rounds import flops_of, rounds_of
from hyperlaunch.optim.optimizer import Optimizer
from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify
from tests.layouts import Case
from tests.savings.small import graph_of, run_of
from tests.train.runs import column, run_here


class ByNorm(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad /= weight.grad.norm()
        super().step()


class WithCallback(torch.optim.SGD):
    def __init__(self, groups, lr):
        super().__init__([group | {"callback": print} for group in groups], lr)


def stored(values, kind, is_square, threshold):
    parts = [torch.zeros(size, dtype=dtype) for size, dtype in formats.parts_of(kind, len(values), is_square)]
    formats.encode(values.clone(), parts, torch.tensor(threshold, dtype=torch.float64))
    return formats.decode(parts)


@pytest.mark.parametrize("is_square", [False, True])
@pytest.mark.parametrize("kind", ["bf16", "int8"])
def test_moments_round_without_bias_and_only_once(kind, is_square):
    values = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    values = 1e-9 * (values.square() if is_square else values)
    values[:20] = 0
    each = torch.stack([stored(values, kind, is_square, formats.threshold_of(step)) for step in range(200)])
    error = (each[1] - values).norm()
    assert 0 < error < 0.02 * values.norm() and (each.mean(0) - values).norm() < 0.1 * error
    assert stored(each[1], kind, is_square, formats.NEAREST).equal(each[1])
    assert not each[:, :20].any() and (not is_square or each[:, 20:].all())


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "is_square"), [("bf16", False), ("int8", False), ("int8", True)])
def test_a_gpus_compiled_kernels_store_the_same_and_only_once(kind, is_square):
    values = 1e-9 * torch.randn(4096, generator=torch.Generator().manual_seed(0)) ** (1 + is_square)
    values[:20] = 0
    (decode, encode), threshold = formats.compiled(), formats.threshold_of(0)
    parts = [torch.zeros(size, dtype=dtype).cuda() for size, dtype in formats.parts_of(kind, 4096, is_square)]
    encode(values.cuda(), parts, torch.tensor(threshold, dtype=torch.float64).cuda())
    found, before = decode(parts), [x.clone() for x in parts]
    # A square root's last bit can move a value across a threshold.
    assert found.cpu().isclose(stored(values, kind, is_square, threshold), atol=0).float().mean() > 0.999
    encode(found, parts, torch.tensor(threshold, dtype=torch.float64).cuda())
    assert all(map(torch.equal, parts, before))


@pytest.mark.long
def test_muon_follows_torchs_within_its_bf16_noise():
    case, config = Case(), OptimizerConfig(kind="muon", weight_decay=0.1)
    step = case.step(World(torch.device("cpu"), 60))
    optimizer, before = (
        Optimizer(step, OptimizerSpec(config, 0.5)),
        {k: x.clone() for k, x in step.state_dict().items()},
    )
    theirs = {name: before[name].clone() for name, _ in step.named_parameters()}
    matrices = {name: x for name, x in theirs.items() if "_proj" in name}
    others = [x for name, x in theirs.items() if name not in matrices]
    plain = (
        torch.optim.Muon(matrices.values(), lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=0.01, betas=config.betas, weight_decay=0.1),
    )
    for _ in range(3):
        result = step(*case.feed(step))
        for name, gradient in step.gradients().items():
            theirs[name].grad = gradient
        torch.nn.utils.clip_grad_norm_(theirs.values(), 0.5)
        optimizer.update(result, 0.01)
        for each in plain:
            each.step()
    ours = step.state_dict()
    for name, weight in theirs.items():
        limit = 0.03 if name in matrices else 1e-4  # bf16 has 8 bits, and the iteration has 15 matmuls
        assert (ours[name] - weight).norm() < limit * (weight - before[name]).norm(), name


def test_each_expert_and_each_fused_section_is_a_matrix_of_its_own():
    def result(x, sections=None):
        orthogonalize(x := x.clone(), StateSpec(x.shape, x.dtype, True, True, True, sections=sections))
        return x

    stack = torch.randn(3, 16, 12, generator=torch.Generator().manual_seed(0))
    expected = torch.stack([torch.cat([result(half) for half in each.chunk(2)]) for each in stack])
    torch.testing.assert_close(result(stack, (1, (8, 8))), expected, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_each_matrix_is_worked_on_once_and_the_work_is_even():
    step = graph_of("optimizer=muon fsdp.replicas=2 hardware.devices_per_node=4 model.num_layers=4")
    names = [[name for each in rounds_of(step, 0) for name, _ in each.slots[rank]] for rank in range(4)]
    assert sorted(name for own in names for name in own) == sorted(x for x in step.state if "_proj" in x)
    loads = [sum(flops_of(step.state[name]) for name in own) for own in names]
    assert max(loads) <= 1.15 * min(loads)


@pytest.mark.slow
def test_an_own_adamw_trains_and_resumes_like_the_built_in_one(tmp_path):
    own = "optimizer._target_=torch.optim.AdamW +optimizer.args.betas=[0.9,0.95]"
    shared = "optimizer.weight_decay=0.1 optimizer.groups=[{match:[*norm*],lr:0.002,weight_decay:0}]"
    run_here(train, run_of(tmp_path, "built_in", shared))
    for steps in (3, 6):
        run_here(train, run_of(tmp_path, "own", f"{own} {shared} train.steps={steps}"))
    assert column(tmp_path / "own") == pytest.approx(column(tmp_path / "built_in"), rel=1e-5)


@pytest.mark.long
def test_verify_finds_a_wrong_update(tmp_path, monkeypatch):
    update = Optimizer.update
    monkeypatch.setattr(Optimizer, "update", lambda self, result, lr: update(self, result, 1.001 * lr))
    with pytest.raises(HyperlaunchError, match=r"gradients agree.*but the optimizer does not"):
        run_here(verify, run_of(tmp_path, "unused", "optimizer=muon"))
