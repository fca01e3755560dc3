"""`verify` passes nothing that it has not tested, and blames the layout for nothing that the model does."""

import io
import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from hyperlaunch import GraphPass
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.distributed import cuda_graph
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.graph import runner
from hyperlaunch.engine.graph.engine import GraphEngine
from hyperlaunch.engine.graph.feeds import Feeds
from hyperlaunch.engine.hardware import hardware_of
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.step import PLACES
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.nn.slices import copy_slice
from hyperlaunch.report.display import Display
from hyperlaunch.tasks.build import model_of
from hyperlaunch.verify import compare as verify
from hyperlaunch.verify.plain_step import LossAndGradients
from hyperlaunch.verify.tolerance import distance
from tests.layouts import Case
from tests.pairwise import slow
from tests.zoo import Doing, LayerScaled, Noisy, zero_initialized

KEYS = ("train.seq_len=16", "train.global_batch_size=4", "train.micro_batch_size=2", "inductor.mode=none")
KEYS += ("launch.device=cpu",)
PASSED = "The layout computes what one process would."


def comparison(make, *overrides, packed=False, world=None):
    """`make` gives the model. Without it, that is the tiny Llama."""
    job = Job(compose([*KEYS, *overrides]))
    if make is None:
        model = model_of(job)
    else:
        torch.manual_seed(0)
        module = make()
        values = dict([*module.named_parameters(), *module.named_buffers()])
        model = BuiltModel(module, {name: partial(copy_slice, x) for name, x in values.items()}, None, 257)
    tokens, labels, positions = Case(rows=4, packed=packed).data()
    batch = {
        "tokens": tokens % 256,
        "labels": labels.clamp(max=255),
        **({"positions": positions} if packed else {}),
    }
    return verify.Verification(job, world or World.join("cpu", 60), model, batch)


def said_by(comparison):
    with Display(console := io.StringIO()):
        comparison.run()
    return console.getvalue().removesuffix("\n")


@pytest.mark.long
@pytest.mark.parametrize("make", [None, zero_initialized, LayerScaled])
def test_each_gradient_that_is_one_percent_off_is_caught_and_named(monkeypatch, make):
    judged = []
    monkeypatch.setattr(
        "hyperlaunch.verify.reference.distance", lambda *args: judged.append(args) or distance(*args)
    )
    checked = comparison(make)
    said = said_by(checked)
    assert said.endswith(PASSED) and "Not tested" not in said
    ((outcome, reference, limits),) = judged
    assert outcome.gradients.keys() == dict(checked._model.module.named_parameters()).keys()
    for name, gradient in outcome.gradients.items():
        for factor in (0.99, 1.01):
            mutant = LossAndGradients(outcome.loss, {**outcome.gradients, name: gradient * factor})
            found = distance(mutant, reference, limits)
            assert (found.is_off, found.parameter) == (True, name)


class ScaleInnerGradients(GraphPass):
    name, factor = "scale_inner", -7.0

    def run(self, step):
        for node in step.nodes():
            if node.target is ops.set_gradient and ".mlp." in node.args[1]:
                node.update_arg(0, step.insert(node, torch.ops.aten.mul.Tensor, node.args[0], self.factor))


class ZeroInnerGradients(ScaleInnerGradients):
    factor = 0.0


@pytest.mark.long
@pytest.mark.parametrize(
    ("make", "broken"), [(zero_initialized, "ScaleInnerGradients"), (LayerScaled, "ZeroInnerGradients")]
)
def test_a_wrong_gradient_cannot_hide_behind_the_initial_weights(make, broken):
    extra = f"passes.extra=[{{_target_: {__name__}.{broken}, after: canonicalize}}]"
    with pytest.raises(HyperlaunchError, match=r"of blocks\.\d\.mlp\..* causes it is scale_inner"):
        said_by(comparison(make, extra))


@pytest.mark.long
def test_what_cannot_be_tested_is_named():
    def make():
        model = Doing(lambda model, x: (x + model.cancelled[:, None]).softmax(-1) + 0 * model.dead)
        for name, size in (("cancelled", 16), ("dead", 8), ("unused", 3)):
            model.register_parameter(name, nn.Parameter(torch.ones(size)))
        return model

    said = said_by(comparison(make, "precision=bf16"))
    assert said.count("rounding noise: cancelled, dead, unused.") == 2
    assert said.endswith(PASSED)


def test_a_device_that_computes_only_zeros_fails(monkeypatch):
    def build_dead_step(*args, **options):
        step = build_step(*args[:3], cpu, **{**options, "hardware": None})
        run = step.runner
        step.runner = lambda *batch: zeros_like(*run(*batch))
        return step

    def zeros_like(totals, gradients):
        return totals * 0, {name: gradient * 0 for name, gradient in gradients.items()}

    # No value can be read on the meta device, so the reference can't have been computed there.
    cpu, build_step = World.join("cpu", 60), GraphEngine.build
    world = SimpleNamespace(device=torch.device("meta"), rank=0, size=1, gather=cpu.gather)
    monkeypatch.setattr(GraphEngine, "build", build_dead_step)
    monkeypatch.setattr(verify, "hardware_of", lambda _: hardware_of(cpu))
    monkeypatch.setattr(verify, "stated_hardware", lambda *_: None)
    with pytest.raises(HyperlaunchError, match=r"loss is off by 1.0e\+00 .* by 1.0e\+00"):
        said_by(comparison(partial(Doing, lambda _, x: x), world=world))


def test_a_reference_without_a_gradient_fails():
    def make():
        model = Doing(lambda _, x: x * 0)
        model.head.requires_grad_(False)
        return model

    with pytest.raises(InputError, match="Nothing can be verified in fp32"):
        said_by(comparison(make))


@pytest.mark.parametrize("reads_its_input", [True, False])
def test_a_cuda_graph_is_replayed_on_another_batch(monkeypatch, reads_its_input):
    replays = []

    class Graphed:
        def __init__(self, function):
            self.function, self.inputs = function, []

        def __call__(self, given):
            self.inputs.append(given)
            captured = self.inputs[cuda_graph._NUM_PLAIN_CALLS :]
            if captured[1:]:
                replays.append(not torch.equal(given, captured[0]))
            return self.function(given if reads_its_input or not captured else captured[0])

    def build_graphed_step(model, config, *args, **options):
        step = build_step(
            model, replace(config, inductor=replace(config.inductor, cuda_graphs=False)), *args, **options
        )
        step.graph.target = replace(step.graph.target, config=config)
        return GraphEngine(step.graph, None, step.world, options["fill"], options["seed"])

    build_step = GraphEngine.build
    monkeypatch.setattr(runner, "CudaGraphed", Graphed)
    monkeypatch.setattr(GraphEngine, "build", build_graphed_step)
    checked = comparison(partial(Doing, lambda _, x: x))
    config = checked._run.pass_config
    object.__setattr__(config.inductor, "cuda_graphs", True)
    if reads_its_input:
        assert said_by(checked).endswith(PASSED)
    else:
        with pytest.raises(HyperlaunchError, match="Replaying the CUDA graph causes it"):
            said_by(checked)
    assert replays == [True]


@pytest.mark.parametrize(
    ("what", "message"),
    [
        (lambda _, x: x.log(), r"the loss is NaN .* from log at .*test_strictness.py:\d+"),
        (lambda _, x: (x - x).sqrt(), "the gradient of embed.weight is NaN"),
    ],
)
def test_a_models_own_nan_is_not_blamed_on_the_layout(what, message):
    with pytest.raises(InputError, match=f"The model itself is at fault, not the layout: {message}"):
        said_by(comparison(partial(Doing, what)))


def test_a_model_that_takes_no_perturbed_weights_is_verified_at_its_own():
    def make():
        model = Doing(lambda model, x: x * (1 - model.decay).log())
        model.decay = nn.Parameter(torch.full((8,), 0.99))
        return model

    said = said_by(comparison(make))
    assert "so its own are used" in said and said.endswith(PASSED)


@pytest.mark.long
@pytest.mark.parametrize("packed", [slow(False), True])
def test_random_ops_are_verified_with_their_numbers(packed):
    said = said_by(comparison(Noisy, "recompute.policy=full", packed=packed))
    assert said.endswith(PASSED) and "eval mode too" not in said
    assert said.count("In fp32") == 1 + packed


def test_numbers_that_depend_on_the_micro_batch_fail(monkeypatch):
    plain = Feeds.unpack

    def forgetting_the_row(self, *args):
        return [{**feed, PLACES: feed[PLACES] * 0} for feed in plain(self, *args)]

    monkeypatch.setattr(Feeds, "unpack", forgetting_the_row)
    monkeypatch.setattr(verify._Trial, "_blame", lambda *_: "")
    with pytest.raises(HyperlaunchError, match="The layout differs"):
        said_by(
            comparison(partial(Doing, lambda model, x: x * torch.rand(len(x), 1, 1) if model.training else x))
        )


def test_a_draw_that_the_model_recomputes_is_the_same():
    def what(model, x):
        return checkpoint(lambda y: F.dropout(y, 0.5, model.training).tanh(), x, use_reentrant=False)

    assert said_by(comparison(partial(Doing, what))).endswith(PASSED)


@pytest.mark.long
def test_dropout_without_training_is_named_and_not_blamed_on_the_layout():
    said = said_by(comparison(partial(Doing, lambda _, x: F.dropout(x, 0.5))))
    assert re.search(r"strictness.py:\d+: the model's dropout draws .* Pass training=self.training", said)
    assert said.endswith(PASSED)


@pytest.mark.parametrize(
    ("what", "message"),
    [
        (
            lambda _, x: x + torch.poisson(torch.ones_like(x)),
            r"strictness.py:\d+: poisson draws from torch's",
        ),
        (
            lambda model, x: (
                F.dropout(x.transpose(0, 1).flatten(0, 1), 0.5, model.training)
                .view(-1, len(x), 8)
                .transpose(0, 1)
            ),
            "the batch has been merged into an earlier dim",
        ),
    ],
)
def test_numbers_that_depend_on_the_layout_fail(what, message):
    with pytest.raises(InputError, match=f"random numbers can't be verified.*{message}"):
        said_by(comparison(partial(Doing, what)))
