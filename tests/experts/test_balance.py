"""Balancing against its formulas, which are written out here, on any layout."""

import pytest
import torch
import torch.nn.functional as F

from hyperlaunch.distributed.world import World
from hyperlaunch.errors import InputError
from hyperlaunch.nn.experts.routed import observed_by, routed_experts
from tests.experts.mixtures import SIGMOID, SOFTMAX, Layer, built_in, ep, own, with_layers
from tests.layouts import Case, assert_matches
from tests.pairwise import in_two_groups
from tests.ranks import on_ranks

AUX, Z, RATE = 0.5, 0.1, 0.01
MOE = {"moe": {"aux_loss_weight": AUX, "z_loss_weight": Z, "bias_rate": RATE}}
DEEP = SIGMOID | {"num_layers": 4}


def by_formula(case):
    """The loss, the gradients, the logged figures, and each layer's loads."""
    model, (tokens, labels, _), routings = case.model(), case.data(), []
    with observed_by(routings.append):
        loss = F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
    aux, z, loads = 0, 0, torch.zeros(len(routings), routings[0].num_experts)
    for layer, routing in enumerate(routings):
        for row, own_labels in enumerate(labels):
            if not len(counted := (own_labels >= 0).nonzero()):
                continue
            length, share = counted.max() + 1, len(counted) / (labels >= 0).sum() / len(routings)
            logits, indices = (
                routing.logits[row, :length],
                routing.indices.view(*tokens.shape, -1)[row, :length],
            )
            scores = logits.exp() if routing.bias is None else logits.sigmoid()
            counts = torch.bincount(indices.flatten(), minlength=routing.num_experts)
            means = (scores / scores.sum(1, keepdim=True)).mean(0)
            aux += share * (counts * routing.num_experts / indices.numel() * means).sum()
            z += share * logits.logsumexp(1).square().mean()
            loads[layer] += counts
    terms = {"cross_entropy": loss, "moe_aux_loss": aux, "moe_z_loss": z}
    terms["moe_max_load"] = (loads.amax(1) / loads.mean(1)).max()
    (loss := loss + AUX * aux + Z * z).backward()
    gradients = {name: x.grad for name, x in model.named_parameters()}
    return (loss.item(), gradients), {name: x.item() for name, x in terms.items()}, loads


def one_step(world, cases):
    outcomes = {}
    for name, case in cases.items():
        step = case.step(world)
        result = step(*case.feed(step))
        biases = [
            shard.tensor.clone() for name, shard in step.shards.items() if name.endswith("correction_bias")
        ]
        figures = {name: x.item() for name, x in result.terms.items()}
        outcomes[name] = (
            (result.loss.item(), result.grad_norm.item(), dict(step.gradients())),
            figures,
            biases,
        )
    return outcomes


def assert_as_the_formula(case, outcome):
    (found, figures, biases), (reference, terms, loads) = outcome, by_formula(case)
    assert_matches(found, reference)
    assert figures == pytest.approx(terms, rel=1e-5)
    if case.config.moe.bias_rate:
        assert torch.equal(torch.stack(biases), RATE * (loads.mean(1, keepdim=True) - loads).sign())


@pytest.mark.long
@pytest.mark.parametrize("policy", ["none", "full"])
def test_accumulation_and_recomputation_count_each_token_once(policy):
    softmax = {"moe": {"aux_loss_weight": AUX, "z_loss_weight": Z}}
    keys, shape = (softmax, SOFTMAX) if policy == "none" else (MOE, SIGMOID)
    case = built_in(keys | {"recompute": {"policy": policy}}, shape, counted=(0, 16, 1, *range(3, 12)))
    assert_as_the_formula(case, one_step(World(torch.device("cpu"), 60), {"": case})[""])


LAYOUTS = {
    "ep": built_in(ep("all_to_all", **MOE), micro=3),
    "interleaved": built_in({"pp": {"stages": 2, "schedule": "interleaved", "chunks": 2}, **MOE}, DEEP),
    "tp": built_in({"tp": {"size": 2}, **MOE}),
    "cp, padded": built_in({"cp": {"size": 2}, **MOE}, length=15),
}


@pytest.mark.ranks
@pytest.mark.parametrize("names", in_two_groups(LAYOUTS, "cp, padded"))
def test_no_layout_changes_the_terms_or_the_bias(names):
    cases = {name: LAYOUTS[name] for name in names}
    for outcomes in on_ranks(2, one_step, cases):
        for name, case in cases.items():
            assert_as_the_formula(case, outcomes[name])


@pytest.mark.long
def test_a_step_that_is_not_finite_leaves_the_bias():
    case = built_in(MOE)
    step = case.step(World(torch.device("cpu"), 60))
    step.shards["model.norm.weight"].tensor.detach().fill_(torch.nan)
    assert step(*case.feed(step)).loss.isnan()
    assert not step.shards["model.layers.0.mlp.gate.e_score_correction_bias"].tensor.any()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (own({"moe": {"bias_rate": 0.1}}), "mixtures.py.*moe.bias_rate=0.1 needs a router that adds"),
        (Case({"moe": {"z_loss_weight": 0.1}}), "moe.z_loss_weight has no effect with a model that has no"),
    ],
)
def test_balancing_that_cannot_work_is_refused(case, message):
    with pytest.raises(InputError, match=message):
        case.graph()


class SequenceFirst(Layer):
    def forward(self, x):
        return super().forward(x.transpose(0, 1)).transpose(0, 1)


class OnFewTokens(Layer):
    def forward(self, x):
        return x + super().forward(self.router.weight[:1].expand(5, -1)).sum(0)


class WithScores(Layer):
    def forward(self, x):
        scores = self.router(x).softmax(-1).flatten(0, 1)
        weights, indices = scores.view(*x.shape[:2], -1).topk(2)
        return x + routed_experts(x, indices, weights, self.gate_up, self.down, logits=scores)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (SequenceFirst, "Make the batch their first"),
        (OnFewTokens, r"shape \[5\]"),
        (WithScores, "its softmax"),
    ],
)
def test_what_cannot_be_balanced_is_refused_only_with_balancing(kind, message):
    assert len(Case({}, with_layers, {"kind": kind}).graph(until="check_regions").loads) == 2
    with pytest.raises(InputError, match=message):
        Case({"moe": {"aux_loss_weight": AUX}}, with_layers, {"kind": kind}).graph(until="check_regions")
