import pytest

from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.step import label, value
from hyperlaunch.graph.sharding.sequence import SequenceLayout
from tests.attention_models import WINDOW, Transformer
from tests.layouts import Case, launches
from tests.pairwise import slow
from tests.plan.planning import plan_of
from tests.zoo import SHIFTS, Mixing


def sharded(way, size, length, until=None, **keys):
    case = Case({"cp": {"size": size}, **keys}, Mixing, {"way": way, "num_layers": 1}, rows=2, length=length)
    return case.graph(size, until)


@pytest.mark.long
@pytest.mark.parametrize("way", SHIFTS)
@pytest.mark.parametrize(
    ("size", "length"),
    [(2, 16), slow(2, 17), slow(3, 18), (3, 20), slow(8, 32), slow(8, 37), slow(12, 48), (12, 53)],
)
def test_a_shift_moves_its_boundary_rows_and_nothing_else(way, size, length):
    step = sharded(way, size, length, "differentiate")
    found = [node for node in step.nodes() if node.target in ops.COLLECTIVES and node.args[1] == "cp"]
    assert [(node.target, label(node).phase) for node in found] == [
        (ops.permute, "forward"),
        (ops.permute, "backward"),
    ]
    assert [value(node).numel() for node in found] == [2 * 2 * 8] * 2  # sequences x rows x width


def test_a_shift_longer_than_a_shard_comes_from_two_ranks():
    step = sharded("long rotate", 8, 32, "context_parallel")
    assert sorted(
        (node.args[3], value(node).shape[1]) for node in step.nodes() if node.target is ops.permute
    ) == [(2, 1), (3, 3)]


@pytest.mark.parametrize(
    ("way", "op"),
    [
        ("cumsum", "cumsum"),
        ("mean", "mean"),
        ("flat roll", "roll"),
        ("first", "mul"),
        ("counts", "poisson"),
    ],
)
def test_other_ways_to_mix_positions_are_refused_by_name_and_line(way, op):
    with pytest.raises(InputError, match=rf"zoo.py:\d+ \(in layers.0\): {op} "):
        sharded(way, 2, 16)


def kinds_along_cp(step):
    return {x.args[0].kind for x in launches(step, axis="cp")}


@pytest.mark.long
def test_a_budget_of_permutes_holds_for_shifts_and_for_a_ring():
    allow = {"audit": {"allow": {"cp": ["permute"]}}}
    assert kinds_along_cp(sharded("conv", 2, 16, **allow)) == {"permute"}
    assert kinds_along_cp(Case({"cp": {"size": 2}, **allow}).graph(2)) == {"permute"}
    with pytest.raises(InputError, match=r"llama.py:\d+ .* needs all_gather along cp"):
        Case({"cp": {"size": 2, "mode": "all_gather"}, **allow}).graph(2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("mode", "kinds"),
    [("all_gather", {"all_gather", "reduce_scatter"}), ("all_to_all", {"all_to_all"}), ("ring", {"permute"})],
)
def test_each_mode_sends_its_own_kind_and_a_window_only_its_halo(mode, kinds):
    keys = {"cp": {"size": 4, "mode": mode}}
    assert kinds_along_cp(Case(keys, length=64, packed=True).graph(4)) == kinds
    shape = {"way": "window", "num_layers": 1, "max_len": 256}
    step = Case(keys, Transformer, shape, length=256, packed=True).graph(4, "lower_attention")
    sent = [node for node in step.nodes() if node.target in ops.COLLECTIVES and node.args[1] == "cp"]
    assert {node.target for node in sent} == {ops.permute}
    assert sum(value(node).shape[1] for node in sent) == 2 * (WINDOW - 1)  # ahead of each of two stretches


@pytest.mark.long
def test_all_to_all_needs_a_head_for_each_rank_and_auto_goes_without():
    with pytest.raises(InputError, match=r"4 heads on a rank.* cp.size=3. Use a cp.size among 1, 2, 4"):
        Case({"cp": {"size": 3, "mode": "all_to_all"}}, length=18).graph(3)
    assert "all_to_all" not in kinds_along_cp(Case({"cp": {"size": 3}}, length=18).graph(3))


@pytest.mark.slow
def test_a_rings_memory_does_not_grow_with_the_whole_sequence():
    def peak(mode, size):
        layout = f"cp.size={size} cp.mode={mode} launch.nproc_per_node={size} train.seq_len={size * 8192}"
        keys = "hardware=h100 model.dim=512 model.num_kv_heads=4 model.num_layers=1 train.global_batch_size=1"
        return plan_of(*keys.split(), *layout.split()).fullest.at_peak

    def growth(mode):
        return sum(peak(mode, 8).values()) / sum(peak(mode, 4).values())

    assert growth("ring") < 1.03 < 1.3 < growth("all_gather")


def test_causal_attention_is_balanced():
    stretches = SequenceLayout(None, 64, 4, balanced=True).stretches
    places = [[*range(a, b), *range(c, d)] for a, b, c, d in stretches]
    assert sorted(place for own in places for place in own) == list(range(64))
    assert len(set(map(sum, places))) == 1
