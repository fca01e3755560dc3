"""Steps in fp16, against plain PyTorch with its GradScaler."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hyperlaunch import GraphPass, parallelize
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.distributed.world import World
from hyperlaunch.engine import loss_scale
from hyperlaunch.engine.loss_scale import LossScale
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.graph.ir import ops
from tests.layouts import Case
from tests.pairwise import USUAL_AXIS, in_two_groups
from tests.ranks import on_ranks

FP16, CPU = {"precision": "fp16"}, torch.device("cpu")
# With so few tokens in the loss, each one's gradient is large, and the first scales are too high.
FEW_TOKENS = Case(FP16, rows=4, counted=(2, 0, 0, 0))


def own_step(case, model):
    shape = {"global_batch_size": case.rows, "micro_batch_size": case.micro, "seq_len": case.length}
    return parallelize(model, case.config, **shape, device="cpu")


def test_the_scale_moves_as_torchs_does(monkeypatch):
    monkeypatch.setattr(loss_scale, "_STEPS_TO_DOUBLE", 3)
    ours, theirs = LossScale(CPU), torch.amp.GradScaler("cpu", growth_interval=3)
    weight = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    for norm in (math.inf, 1, 1, math.nan, 1, 1, 1, 1, 1, 1, 1, math.inf, 1, 1, 1):
        optimizer.zero_grad()
        theirs.scale(weight * norm).backward()
        theirs.step(optimizer)
        theirs.update()
        ours.update(torch.tensor(1.0), torch.tensor(norm))
        assert ours.to_plain() == {
            "value": theirs.get_scale(),
            "num_good_steps": theirs.state_dict()["_growth_tracker"],
        }


@pytest.mark.long
@pytest.mark.parametrize(
    "make_optimizer",
    [
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, fused=True),
        partial(torch.optim.AdamW, lr=0.01, eps=1e-3, weight_decay=1.0),
        partial(torch.optim.AdamW, lr=0.01, eps=1e-3, weight_decay=1.0, fused=True),
    ],
    ids=["sgd", "adamw", "fused adamw"],
)
def test_an_own_loop_skips_and_learns_as_one_with_a_grad_scaler(make_optimizer):
    model, (tokens, labels, _) = FEW_TOKENS.model(), FEW_TOKENS.data()
    step, start = (
        own_step(FEW_TOKENS, model),
        {name: x.detach().clone() for name, x in model.named_parameters()},
    )
    ours, theirs = make_optimizer(step.parameters()), make_optimizer(model.parameters())
    scaler, skipped = torch.amp.GradScaler("cpu"), []
    for _ in range(6):
        result = step(tokens, labels)
        torch.nn.utils.clip_grads_with_norm_(step.parameters(), 1.0, result.grad_norm)
        ours.step()
        assert result.loss_scale == scaler.get_scale()
        skipped.append(bool(result.grad_norm.isinf()))

        theirs.zero_grad()
        logits = torch.func.functional_call(model, {k: x.half() for k, x in model.named_parameters()}, tokens)
        scaler.scale(F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())).backward()
        scaler.unscale_(theirs)
        if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            scaler.step(theirs)
        scaler.update()
    assert skipped[0] and not skipped[-1]
    trained = step.state_dict()
    for name, expected in model.named_parameters():
        assert (trained[name] - expected).norm() <= 0.02 * (expected - start[name]).norm(), name


@pytest.mark.long
def test_a_skipped_step_leaves_an_own_loop_gradients_of_zero_and_its_checkpoint_the_scale(tmp_path):
    step, other = (own_step(FEW_TOKENS, FEW_TOKENS.model()) for _ in range(2))
    assert step(*FEW_TOKENS.feed(step)).grad_norm.isinf()
    assert not any(x.grad.any() for x in step.parameters())
    step.save(tmp_path)
    other.load(tmp_path)
    assert other(*FEW_TOKENS.feed(other)).loss_scale == 2**15


class Scaled(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.embedding, self.head = gain, nn.Embedding(257, 8), nn.Linear(8, 257)

    def forward(self, tokens):
        return self.head(self.embedding(tokens)) * self.gain


def assert_close(gradients, expected):
    assert gradients.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (gradients[name] - gradient).norm() <= 0.01 * gradient.norm(), name


def test_gradients_that_fp16_alone_would_lose_survive():
    case = Case(FP16, Scaled, {"gain": 1e-4})
    step = case.step(World(CPU, 60))
    step(*case.feed(step))
    assert_close(step.gradients(), case.reference()[1])


def test_an_own_loop_stops_where_forward_overflows():
    case = Case(FP16, Scaled, {"gain": 6e4})
    step = own_step(case, case.model())
    step(*case.feed(step))
    with pytest.raises(HyperlaunchError, match=r"Step 1 has loss nan.*use precision=fp32"):
        step(*case.feed(step))


class Masking(Scaled):
    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(x.masked_fill(torch.arange(8, device=x.device) < 2, -1e9).softmax(-1))


def test_a_mask_beyond_the_range_of_fp16_still_hides():
    case = Case(FP16, Masking, {"gain": 1})
    step = case.step(World(CPU, 60))
    step(*case.feed(step))
    assert_close(step.gradients(), case.reference()[1])


class Clamp(GraphPass):
    name, after = "clamp", "fsdp"

    def run(self, step):
        for node in step.nodes():
            if node.target is ops.set_gradient:
                node.update_arg(0, step.insert(node, torch.ops.aten.clamp.default, node.args[0], -0.01, 0.01))


def test_a_users_pass_sees_true_gradients_and_cannot_hide_an_overflow():
    case = Case({**FP16, "passes": {"extra": [Clamp()]}}, Scaled, {"gain": 1})
    step = case.step(World(CPU, 60))
    step(*case.feed(step))
    assert_close(step.gradients(), {name: x.clamp(-0.01, 0.01) for name, x in case.reference()[1].items()})
    step.loss_scale.restore({"value": 2.0**26, "num_good_steps": 0})
    assert step(*case.feed(step)).grad_norm.isinf()


LAYOUTS = {
    "fsdp": {"fsdp": {"reshard_after_forward": True}, "loss": {"chunk_mb": 0.01}},
    "replicas": {"fsdp": {"enabled": False}},
    "pp": {"pp": {"stages": 2, "schedule": "zero_bubble"}},
    "tp": {"tp": {"size": 2}, "recompute": {"policy": "full"}},
    "cp": {"cp": {"size": 2}},
}


def until_finite(world, names):
    outcomes = []
    for name in names:
        case = Case({**FP16, **LAYOUTS[name]}, rows=4, counted=FEW_TOKENS.counted)
        step = case.step(world)
        norms = [step(*case.feed(step)).grad_norm.item() for _ in range(6)]
        outcomes.append((norms, step.loss_scale.to_plain(), dict(step.gradients())))
    return outcomes


@pytest.mark.ranks
@pytest.mark.parametrize("names", in_two_groups(LAYOUTS, USUAL_AXIS["fp16"]))
def test_all_ranks_skip_the_steps_that_overflow_on_one(names):
    _, expected = FEW_TOKENS.reference()
    for (norms, scale, gradients), other in zip(*on_ranks(2, until_finite, names), strict=True):
        assert (norms, scale) == other[:2]
        assert math.isinf(norms[0]) and scale["value"] == 2 ** (16 - norms.count(math.inf))
        assert_close(gradients, expected)


@pytest.mark.parametrize(
    ("hardware", "dtype"),
    [
        (Hardware(), torch.float32),
        (Hardware(device="cuda", compute_capability=7.5), torch.float16),
        (Hardware(device="cuda", compute_capability=8.0), torch.bfloat16),
    ],
)
def test_auto_takes_fp16_on_a_gpu_without_bf16(hardware, dtype):
    step = Case({"precision": "auto"}).graph(1, "check_regions", hardware)
    assert step.target.dtype == dtype
