import io
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from hyperlaunch import GraphPass
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.graph.ir import ops
from hyperlaunch.passes.forward.tensor_parallel import TensorParallel
from hyperlaunch.verify import scale_down
from hyperlaunch.verify.compare import verify_on_random_tokens
from hyperlaunch.verify.plain_step import LossAndGradients
from hyperlaunch.verify.tolerance import Limits, distance, rounding_limits
from tests.pairwise import slow
from tests.ranks import on_ranks

SMALL = ("model.num_layers=2", "model.dim=32", "train.seq_len=16", "train.global_batch_size=4")
SMALL += ("train.micro_batch_size=1", "inductor.mode=none", "launch.device=cpu")
NAME = "model.layers.1.input_layernorm.weight"


class ScaleOneGradient(GraphPass):
    name = "scale_one"

    def run(self, step):
        for node in step.nodes():
            if node.target is ops.set_gradient and node.args[1] == NAME:
                node.update_arg(0, step.insert(node, torch.ops.aten.mul.Tensor, node.args[0], 1.001))


def reports_of(world, layouts, break_tp=False):
    if break_tp:
        plain = TensorParallel.run

        def doubled(self, step):
            plain(self, step)
            (loss,) = step.graph.find_nodes(op="call_function", target=ops.cross_entropy)
            loss.update_arg(3, 1.0)

        TensorParallel.run = doubled
    said = []
    for overrides in layouts:
        supervisor = SimpleNamespace(busy=lambda _: nullcontext(), console=io.StringIO())
        try:
            verify_on_random_tokens(Job(compose([*SMALL, *overrides])), world, supervisor)
            said.append(supervisor.console.getvalue())
        except HyperlaunchError as error:
            said.append(str(error))
    return said


@pytest.mark.ranks
@pytest.mark.parametrize(
    "layouts",
    [
        pytest.param([["precision=bf16"]], id="usual"),
        slow(
            [["fsdp.enabled=false"], ["pp.stages=2"], ["tp.size=2", "lora.rank=2"], ["cp.size=2"]],
            id="others",
        ),
    ],
)
def test_each_layout_passes(layouts):
    said = on_ranks(2, reports_of, layouts)[0]
    assert all(text.endswith("The layout computes what one process would.\n") for text in said), said
    assert ("In bf16" in said[-1]) == ("precision=bf16" in layouts[-1])


@pytest.mark.ranks
@pytest.mark.slow
def test_a_layouts_own_pass_is_named():
    (said,) = on_ranks(2, reports_of, [["tp.size=2"]], True)[0]
    assert said.endswith("The first pass that causes it is tensor_parallel.")


@pytest.mark.ranks
def test_the_command_names_the_pass_and_the_parameter():
    extra = f"passes.extra=[{{_target_: {__name__}.ScaleOneGradient, after: canonicalize}}]"
    command = [sys.executable, "-m", "hyperlaunch", "verify", "+recipe=tiny", *SMALL, extra]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert f"gradient, of {NAME}, by 1.0e-03" in done.stderr
    assert "The first pass that causes it is scale_one." in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "gradients", [{"a": torch.ones(2)}, {"a": torch.ones(2), "b": torch.full((2,), torch.nan)}]
)
def test_a_missing_or_undefined_gradient_is_the_worst(gradients):
    found = distance(
        LossAndGradients(1.0, gradients), LossAndGradients(1.0, {"a": torch.ones(2), "b": torch.ones(2)})
    )
    assert (found.parameter, found.gradient) == ("b", float("inf"))


def test_only_a_model_that_is_too_large_is_scaled_down():
    assert scale_down.scaled_down(Job(compose(SMALL))) is None
    large = Job(compose(["+recipe=llama70b", "launch.device=cpu"]))
    run = scale_down.scaled_down(scale_down.on_one_node(large)).recipe
    assert (run.model.num_layers, run.model.num_heads, run.model.num_kv_heads) == (80, 64, 8)
    assert (run.model.dim, run.launch.nproc_per_node, run.pass_config.pp.stages) == (32, 4, 4)


@pytest.mark.parametrize(
    ("override", "fits"),
    [("train.seq_len=16", True), ("train.seq_len=32768", False), ("model.dim=4096", False)],
)
def test_the_step_must_fit_on_one_gpu(monkeypatch, override, fits):
    memory = {"cpu": 2**41, "cuda": 2**30}
    monkeypatch.setattr(scale_down, "choose_ranks", lambda launch, layout: ("cuda", 2))
    monkeypatch.setattr(scale_down, "available_memory_bytes", lambda device, local_size: memory[device.type])
    assert (scale_down.scaled_down(Job(compose(["model.num_layers=2", override]))) is None) == fits


def test_a_step_that_would_take_the_cpu_too_long_is_scaled_down(monkeypatch):
    monkeypatch.setattr(scale_down, "choose_ranks", lambda launch, layout: ("cuda", 2))
    monkeypatch.setattr(scale_down, "available_memory_bytes", lambda device, local_size: 2**50)
    assert (
        scale_down.scaled_down(Job(compose(["model=llama1b", "model.num_layers=2", "train.seq_len=4096"])))
        is not None
    )


def test_zeros_never_pass_for_a_gradient_that_bf16_moves_far():
    exact, rounded, zeros = (LossAndGradients(1.0, {"w": torch.full([4], x)}) for x in (1.0, 1.3, 0.0))
    limits = rounding_limits(exact, rounded, Limits(gradients={"w": 1e-4}))
    assert distance(zeros, exact, limits).is_off
