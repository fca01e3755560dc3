"""A term that a pass adds to the loss counts in the loss and the gradients, the same on every layout."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from hyperlaunch import GraphPass
from hyperlaunch.distributed.world import World
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.step import label
from tests.layouts import Case, assert_matches, run_cases
from tests.pairwise import USUAL_AXIS, slow
from tests.ranks import on_ranks

aten = torch.ops.aten
EARLY = "model.layers.0.mlp.up_proj"


class AddTerms(GraphPass):
    """A z-loss, and a penalty on the first block's activations, which is no sum of a term for each token."""

    name = "add_terms"

    def run(self, step):
        (loss,) = step.graph.find_nodes(op="call_function", target=ops.cross_entropy)
        end = step.graph.output_node()
        normalizers = step.insert(end, aten.logsumexp.default, loss.args[0], [-1])
        step.insert(end, ops.add_loss, step.insert(end, aten.pow.Tensor_Scalar, normalizers, 2))
        early = next(node for node in step.nodes() if label(node).module == EARLY)
        after = early.next
        penalty = step.insert(after, aten.amax.default, early, [1, 2])
        step.insert(after, ops.add_loss, step.insert(after, aten.sum.default, penalty))


class DoubleTheLoss(GraphPass):
    name = "double"

    def run(self, step):
        (sink,) = step.graph.find_nodes(op="call_function", target=ops.add_loss)
        sink.update_arg(0, step.insert(sink, aten.mul.Tensor, sink.args[0], 2))


class ReadTheFirstStage(GraphPass):
    name = "read_first"

    def run(self, step):
        early = next(node for node in step.nodes() if label(node).module == EARLY)
        step.insert(step.graph.output_node(), ops.add_loss, early)


class DropOneTerm(GraphPass):
    name = "drop_one"

    def run(self, step):
        step.graph.erase_node(step.graph.find_nodes(op="call_function", target=ops.add_loss)[0])


class SetAnUnknownGradient(GraphPass):
    name = "set_unknown"

    def run(self, step):
        sink = step.graph.find_nodes(op="call_function", target=ops.set_gradient)[0]
        step.insert(sink, ops.set_gradient, sink.args[0], "typo")


def case(keys=None, passes=(("AddTerms", "pack_documents"),), micro=1, **options):
    extra = [{"_target_": f"{__name__}.{name}", "after": after} for name, after in passes]
    return Case({**(keys or {}), "passes": {"extra": extra}}, rows=4, micro=micro, **options)


def expected(case):
    model, (tokens, labels, _), early = case.model(), case.data(), []
    model.get_submodule(EARLY).register_forward_hook(lambda *args: early.append(args[-1]))
    logits = model(tokens)
    total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    total = total + logits.logsumexp(-1).square().sum() + early[0].amax((1, 2)).sum()
    loss = total / (labels >= 0).sum()
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


def doubled(case):
    loss, gradients = case.reference()
    return 2 * loss, {name: 2 * gradient for name, gradient in gradients.items()}


@pytest.mark.long
def test_a_term_counts_in_training_and_in_evaluation():
    world, reference = World.join("cpu", 60), expected(case())
    assert_matches(run_cases(world, {"": case()})[""], reference)
    step = case(micro=4).step(world, training=False)
    total, count = step.evaluate(*case().feed(step))
    assert (total / count).item() == pytest.approx(reference[0], rel=1e-5)


DOUBLE = (("DoubleTheLoss", "pack_documents"),)
TP, CP, PP = {"tp": {"size": 2}}, {"cp": {"size": 2}}, {"pp": {"stages": 2}}
LAYOUTS = {
    2: {
        "fsdp, recomputed": (case({"recompute": {"policy": "full"}}), expected),
        "tp": (case(TP), expected),
        "cp": (case(CP, length=15), expected),
        "pp": (case(PP), expected),
        "tp, doubled": (case({**TP, "loss": {"chunk_mb": 0.004}}, DOUBLE), doubled),
    },
    4: {
        "tp x cp": (case({**TP, **CP}, micro=2), expected),
        "tp x cp, doubled": (case({**TP, **CP}, DOUBLE), doubled),
        "zero_bubble x fsdp": (case({"pp": {"stages": 2, "schedule": "zero_bubble"}}), expected),
        "pp, added late": (case(PP, (("AddTerms", "place_stages"),)), expected),
        "compiled": (case({**PP, **CP, "inductor": {"mode": "regional"}}), expected),
    },
}


@pytest.mark.ranks
@pytest.mark.parametrize(("size", "is_usual"), [(2, True), slow(2, False), slow(4, False)])
def test_a_term_is_the_same_on_every_layout(size, is_usual):
    usual = USUAL_AXIS["an added loss"]
    layouts = {name: each for name, each in LAYOUTS[size].items() if (name == usual) == is_usual}
    outcomes = on_ranks(size, run_cases, {name: each for name, (each, _) in layouts.items()})[0]
    for name, (each, reference) in layouts.items():
        assert_matches(outcomes[name], reference(each))


@pytest.mark.parametrize(
    ("keys", "name", "after"),
    [
        (TP, "AddTerms", "tensor_parallel"),
        (PP, "ReadTheFirstStage", "place_stages"),
        ({}, "ReadTheFirstStage", "lower_loss"),
    ],
)
def test_a_term_that_the_sharding_did_not_see_is_refused(keys, name, after):
    with pytest.raises(InputError, match=f"adds a term to the loss after {after}.* after: pack_documents"):
        case(keys, [(name, after)]).graph(2)


def test_the_manuals_z_loss():
    manual = (Path(__file__).parents[2] / "docs/passes.md").read_text()
    names = {"GraphPass": GraphPass, "torch": torch}
    exec(re.search(r"```python\n(.*?)```", manual, re.S)[1], names)
    z_loss = Case({"passes": {"extra": [{"_target_": names["ZLoss"], "after": "pack_documents"}]}}, rows=2)
    tokens, labels, _ = z_loss.data()
    term = 1e-4 * z_loss.model()(tokens).logsumexp(-1).square().sum() / (labels >= 0).sum()
    loss = run_cases(World.join("cpu", 60), {"": z_loss})[""][0]
    assert loss - z_loss.reference()[0] == pytest.approx(term.item(), rel=1e-2)


def test_a_lost_term_is_noticed():
    with pytest.raises(HyperlaunchError, match="drop_one broke the graph: a term of the result for the loss"):
        case(passes=[("AddTerms", "pack_documents"), ("DropOneTerm", "differentiate")]).graph()


def test_a_change_of_the_loss_that_the_gradient_would_not_follow_is_refused():
    with pytest.raises(InputError, match="double changes the loss after lower_loss"):
        case(passes=[("DoubleTheLoss", "lower_loss")]).graph()


def test_a_gradient_for_no_parameter_is_noticed():
    with pytest.raises(HyperlaunchError, match="sets a gradient for typo, which is no parameter"):
        case(passes=[("SetAnUnknownGradient", "differentiate")]).graph()
