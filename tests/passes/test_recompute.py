import pytest

from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis.saved import is_weight, saved_values
from hyperlaunch.graph.ir.effects import Effect, effect
from hyperlaunch.graph.ir.op_table import is_compute_bound
from hyperlaunch.graph.ir.step import num_bytes, tensors, value
from tests.layouts import Case
from tests.zoo import Mixing


def recomputed(world_size=1, length=64, **keys):
    return Case(keys, shape={"vocab_size": 16}, length=length).graph(world_size, "recompute")


def kept(step):
    return sum(num_bytes(node) for node in saved_values(step.nodes()) if not is_weight(node))


def num_heavy(step):
    return sum(map(is_compute_bound, step.nodes()))


@pytest.mark.long
def test_each_policy_keeps_less_than_the_one_before():
    plain = recomputed(passes={"disable": ["cheap_recompute"]})
    none, selective, full = (recomputed(recompute={"policy": name}) for name in ("none", "selective", "full"))
    assert kept(plain) > kept(none) > kept(selective) > kept(full)
    assert num_heavy(plain) == num_heavy(none) == num_heavy(selective) < num_heavy(full)


@pytest.mark.long
def test_a_budget_is_kept_with_the_cheapest_values_first():
    none = recomputed()
    for share, repeats_matmuls in ((0.85, False), (0.4, True)):
        step = recomputed(recompute={"budget_mb": share * kept(none) / 2**20})
        assert (share - 0.1) * kept(none) < kept(step) <= share * kept(none)
        assert (num_heavy(step) > num_heavy(none)) == repeats_matmuls


@pytest.mark.long
def test_a_budget_that_cannot_be_kept_is_refused():
    with pytest.raises(InputError, match=r"recompute.budget_mb=0.001 is less than the [\d.]+ MiB"):
        recomputed(recompute={"budget_mb": 0.001})


def test_draws_from_the_generator_are_not_repeated():
    step = Case({"recompute": {"policy": "full"}}, Mixing, {"way": "counts"}).graph(1)
    assert sum(effect(node) is Effect.RANDOM for node in step.nodes()) == 2


@pytest.mark.slow
def test_context_parallelism_keeps_under_six_tenths():
    def run(size):
        shape = {"dim": 128, "ffn_dim": 384, "num_layers": 4}
        return kept(Case({"cp": {"size": size}}, shape=shape, length=256).graph(size, "recompute"))

    assert run(2) <= 0.6 * run(1)


@pytest.mark.long
@pytest.mark.parametrize("tp", [1, 2])
def test_a_chunked_loss_never_holds_all_logits(tp):
    def largest(**keys):
        step = Case({"tp": {"size": tp}, **keys}, shape={"vocab_size": 4000}, length=256).graph(tp)
        return max(x.numel() for node in step.nodes() for x in tensors(value(node)))

    assert largest() == 2 * 256 * 4000 // tp
    assert largest(loss={"chunk_mb": 1}) * 4 <= 2**20


def test_a_chunk_size_that_cannot_be_kept_is_refused():
    class Wavy(Mixing):
        def forward(self, tokens):
            return super().forward(tokens).sin()

    with pytest.raises(InputError, match=r"loss.chunk_mb=0.001 can't be kept.*test_recompute.py"):
        Case({"loss": {"chunk_mb": 0.001}}, Wavy, {"way": "rotate"}).graph()
