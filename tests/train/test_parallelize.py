import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from hyperlaunch import GraphPass, PassConfig, parallelize
from hyperlaunch.errors import InputError
from hyperlaunch.train.custom_loop import Step
from tests.ranks import on_ranks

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


def test_one_of_several_processes_outside_torchrun_is_refused(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    with pytest.raises(InputError, match=r"SLURM_STEP_NUM_TASKS=8.*torchrun"):
        parallelize(nn.Embedding(4, 4), PassConfig(**EAGER), device="cpu", **BATCH)


def test_the_models_own_parallel_plan_is_the_default(monkeypatch):
    monkeypatch.setattr(Step, "build", lambda *_, **given: mock.Mock(shards={}, **given))
    model, config = nn.Sequential(nn.Embedding(4, 4)), PassConfig(**EAGER)
    model.parallel_plan = {"0": "vocabulary"}
    assert parallelize(model, config, device="cpu", **BATCH).parallel_plan == {"0": "vocabulary"}
    assert parallelize(model, config, device="cpu", parallel_plan={"0": "row"}, **BATCH).parallel_plan == {
        "0": "row"
    }


def test_a_gpu_driver_without_a_gpu_is_reported(monkeypatch):
    monkeypatch.setattr(Step, "build", lambda *_, **__: mock.Mock(shards={}))
    monkeypatch.setattr("hyperlaunch.train.parallelize.has_gpu_driver", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="Using the CPU: there is a GPU driver, but"):
        parallelize(nn.Embedding(4, 4), PassConfig(**EAGER), **BATCH)


class Noting(GraphPass):
    after = "fsdp"

    def __init__(self, name, order):
        self.name, self.order = name, order

    def run(self, step):
        self.order.append(self.name)


def test_passes_extra_takes_instances():
    order = []
    extra = [Noting("late", order), {"_target_": Noting("early", order), "after": "differentiate"}]
    parallelize(nn.Embedding(4, 4), PassConfig(passes={"extra": extra}, **EAGER), device="cpu", **BATCH)
    assert order == ["early", "late"]


PLAN = {"1.0": "column", "1.2": "row"}


def own_loop(seed=0, width=6, **keys):
    """A step, and two optimizers. One has two groups, and the other state that AdamW lacks."""
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Linear(width, 4), nn.Dropout(0.2), nn.Linear(4, width)) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(7, width), *blocks, nn.Linear(width, 7, bias=False))
    model[3].weight = model[0].weight
    model[2][2].requires_grad_(False)
    step = parallelize(model, PassConfig(**EAGER, **keys), device="cpu", parallel_plan=PLAN, **BATCH)
    named = step.named_parameters()
    assert all(x.dim() == model.get_parameter(name).dim() for name, x in named)
    groups = [
        {"params": [x for name, x in named if name.endswith("bias")], "weight_decay": 0},
        {"params": [x for name, x in named if name.endswith("0.weight") and name != "0.weight"]},
    ]
    rest = [x for name, x in named if name in ("0.weight", "1.2.weight")]
    return step, (torch.optim.AdamW(groups, 0.05, weight_decay=0.3), torch.optim.NAdam(rest, 0.05))


def go_on(step, optimizers, first, last):
    losses = []
    for number in range(first, last + 1):
        tokens = (torch.arange(8).view(2, 4) * number) % 7
        losses.append(step(tokens[step.rows], (tokens[step.rows] + 1) % 7).loss.item())
        for optimizer in optimizers:
            optimizer.step()
            for group in optimizer.param_groups:
                group["lr"] *= 0.8
    return losses


def two_steps_on_each(world, folder, layouts):
    losses = []
    for keys in layouts:
        step, optimizers = own_loop(seed=1, **keys)
        done = step.load(folder, *optimizers)
        losses += go_on(step, optimizers, done + 1, done + 2)
        step.save(folder, *optimizers, keep=2)
    return losses


@pytest.mark.ranks
def test_a_loop_saves_and_loads_on_any_layout(tmp_path):
    step, optimizers = own_loop()
    losses = go_on(step, optimizers, 1, 2)
    step.save(tmp_path, *optimizers)
    losses += go_on(step, optimizers, 3, 10)
    layouts = [{}, {"tp": {"size": 2}}, {"pp": {"stages": 2}}]
    assert on_ranks(2, two_steps_on_each, tmp_path, layouts) == [pytest.approx(losses[2:8], rel=1e-5)] * 2
    assert step.load(tmp_path, *optimizers) == 8
    assert go_on(step, optimizers, 9, 10) == pytest.approx(losses[8:], rel=1e-5)
    assert sorted(each.name[-1] for each in (tmp_path / "checkpoints").iterdir()) == ["6", "8"]


@pytest.mark.long
def test_a_loop_that_diverges_keeps_its_last_good_checkpoint(tmp_path):
    step, optimizers = own_loop()
    go_on(step, optimizers, 1, 2)
    good = step.save(tmp_path, *optimizers, keep=1)
    optimizers[0].param_groups[1]["lr"] = 1e4
    for number in (3, 4, 5):
        go_on(step, optimizers, number, number)
        step.save(tmp_path, *optimizers, keep=1)
    # The last healthy one, the last that gave a finite step, and the newest.
    assert sorted(each.name[-1] for each in good.parent.iterdir()) == ["2", "4", "5"]


def test_a_step_holds_on_to_none_of_its_results():
    step, _ = own_loop()
    tokens = torch.zeros(step.graph.target.batch.global_batch_size, step.graph.target.batch.seq_len).long()
    loss = weakref.ref(step(tokens, tokens).loss)
    step(tokens, tokens)
    assert loss() is None


@pytest.mark.long
def test_a_loop_goes_back_exactly_and_refuses_what_it_did_not_save(tmp_path):
    step, optimizers = own_loop()
    assert step.load(tmp_path / "new", *optimizers, missing_ok=True) == 0
    with pytest.raises(InputError, match="does not exist"):
        step.load(tmp_path / "new", *optimizers)
    start = step.save(tmp_path, *optimizers)
    losses = go_on(step, optimizers, 1, 3)
    step.save(tmp_path, *optimizers)
    weights = step.state_dict()
    with pytest.raises(InputError, match="holds no state of SGD for"):
        step.load(start, torch.optim.SGD(step.parameters()))
    torch.testing.assert_close(step.state_dict(), weights, rtol=0, atol=0)
    with pytest.raises(InputError, match="was in another parameter group"):
        step.load(start, torch.optim.AdamW([x for g in optimizers[0].param_groups for x in g["params"]]))
    with pytest.raises(InputError, match=r"0.weight is \[7, 8\] in this model and \[7, 6\]"):
        own_loop(width=8)[0].load(tmp_path)

    assert step.load(start, *optimizers, missing_ok=True) == 0
    assert go_on(step, optimizers, 1, 2) == losses[:2]
    step.save(tmp_path, *optimizers)
    assert step.load(tmp_path, *optimizers) == 2
    assert (tmp_path / "checkpoints/abandoned-1/step-00000003").is_dir()
