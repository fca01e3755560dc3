import pytest
import torch
import torch.nn.functional as F

from hyperlaunch.distributed.world import World
from hyperlaunch.graph.ir.effects import Effect, effect
from hyperlaunch.graph.lowering.random_ops import Draw
from hyperlaunch.verify.plain_step import _SameDraws
from tests.layouts import Case, assert_matches, run_cases
from tests.pairwise import axes_for
from tests.ranks import on_ranks
from tests.zoo import Doing, Noisy

WEIGHTS = torch.tensor([0.1, 0.0, 0.6, 0.3])
# Each gives random numbers in the shape of x.
DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand_like in bf16": lambda x: (torch.rand_like(x, dtype=torch.bfloat16).float() * 4).floor(),
    "uniform_": lambda x: torch.empty_like(x).uniform_(-2, 3),
    "randn": lambda x: torch.randn(x.shape),
    "complex randn": lambda x: torch.randn(x.shape, dtype=torch.complex64).imag,
    "normal": lambda x: torch.normal(x * 0 + 1, 3.0),
    "log_normal_": lambda x: torch.empty_like(x).log_normal_(0, 0.5),
    "bernoulli": lambda x: torch.bernoulli(torch.full_like(x, 0.3)),
    "bernoulli_": lambda x: torch.empty_like(x).bernoulli_(0.3),
    "randint": lambda x: torch.randint(-1, 4, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 3),
    "random_": lambda x: torch.empty_like(x).random_(3),
    "exponential_": lambda x: torch.empty_like(x).exponential_(2),
    "cauchy_": lambda x: torch.empty_like(x).cauchy_(1, 2).atan(),
    "geometric_": lambda x: torch.empty_like(x).geometric_(0.4),
    "multinomial": lambda x: WEIGHTS.expand(x.numel(), 4).multinomial(2)[:, 1].view(x.shape),
    "multinomial with replacement": lambda x: WEIGHTS.multinomial(x.numel(), True).view(x.shape),
    "randperm": lambda x: torch.randperm(x.shape[1])[:, None].expand(x.shape) / x.shape[1],
    "gumbel_softmax": lambda x: F.gumbel_softmax(x * 0),
    "alpha_dropout": lambda x: F.alpha_dropout(x * 0 + 1, 0.3, True),
    "dropout1d": lambda x: F.dropout1d(x * 0 + 1, 0.3, inplace=True),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_formula_has_the_distribution_of_its_op(name):
    x = torch.zeros(1, 20000, 4)
    torch.manual_seed(0)
    expected = DRAWS[name](x).float().flatten().sort().values
    with _SameDraws([Draw("", name, x.shape)], seed=0, row=3):
        found = DRAWS[name](x).float().flatten().sort().values
    below = (torch.searchsorted(values, expected, right=True) / x.numel() for values in (found, expected))
    assert torch.sub(*below).abs().max() < 0.02  # the Kolmogorov-Smirnov statistic


@pytest.mark.slow
def test_no_draw_depends_on_the_micro_batch_size():
    def what(_, x):
        return x * sum(draw(x) for draw in DRAWS.values()).tanh() + torch.randn(2) @ torch.rand(2, 8)

    cases = {micro: Case(make=Doing, shape={"what": what}, rows=4, micro=micro) for micro in (1, 2)}
    outcomes = run_cases(World.join("cpu", 60), cases)
    assert_matches(outcomes[1], (outcomes[2][0], outcomes[2][2]))
    assert all(effect(node) is not Effect.RANDOM for node in cases[1].graph(until="differentiate").nodes())


@pytest.mark.ranks
@pytest.mark.parametrize("axes", axes_for("random ops"))
def test_random_ops_draw_the_same_on_every_layout_and_when_recomputed(axes):
    def case(keys, micro=1):
        return Case(keys, Noisy, {"attention_dropout": 0.0}, dict(Noisy.PLAN), rows=4, micro=micro)

    loss, _, gradients = run_cases(World.join("cpu", 60), {"": case({}, micro=4)})[""]
    layouts = {
        "fsdp": case({"recompute": {"policy": "full"}}),
        "tp": case({"tp": {"size": 2}}, micro=2),
        "cp": case({"cp": {"size": 2}}),
        "pp": case({"pp": {"stages": 2}}),
    }
    for outcome in on_ranks(2, run_cases, {axis: layouts[axis] for axis in axes})[0].values():
        assert_matches(outcome, (loss, gradients))


def test_a_draw_from_the_generator_trains_with_a_warning():
    case = Case(make=Doing, shape={"what": lambda _, x: x + torch.poisson(torch.ones_like(x))})
    with pytest.warns(UserWarning, match=r"test_random_ops.py:\d+: poisson .* depend on the layout"):
        step = case.step(World.join("cpu", 60))
    before = torch.get_rng_state()
    first, second, again = (step(*case.feed(step), index=index).loss for index in (1, 2, 1))
    assert first == again != second
    assert torch.equal(torch.get_rng_state(), before)
