import pytest

from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.step import label, value
from tests.layouts import Case, launches
from tests.zoo import SHIFTS, Mixing


def sharded(way, size, length, until=None, **keys):
    case = Case({"cp": {"size": size}, **keys}, Mixing, {"way": way, "num_layers": 1}, rows=2, length=length)
    return case.graph(size, until)


@pytest.mark.parametrize("way", SHIFTS)
@pytest.mark.parametrize(
    ("size", "length"), [(2, 16), (2, 17), (3, 18), (3, 20), (8, 32), (8, 37), (12, 48), (12, 53)]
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
        ("scores", "matmul"),
        ("flat roll", "roll"),
        ("first", "mul"),
        ("counts", "poisson"),
    ],
)
def test_other_ways_to_mix_positions_are_refused_by_name_and_line(way, op):
    with pytest.raises(InputError, match=rf"zoo.py:\d+ \(in layers.0\): {op} "):
        sharded(way, 2, 16)


def test_a_budget_of_permutes_holds_for_shifts_and_not_for_attention():
    allow = {"audit": {"allow": {"cp": ["permute"]}}}
    assert {x.args[0].kind for x in launches(sharded("conv", 2, 16, **allow), axis="cp")} == {"permute"}
    with pytest.raises(InputError, match=r"llama.py:\d+ .* needs all_gather along cp"):
        Case({"cp": {"size": 2}, **allow}).graph(2)


def test_causal_attention_is_balanced():
    step = Case({"cp": {"size": 4}}, length=64).graph(4, "context_parallel")
    attend = next(node for node in step.nodes() if node.target is ops.attend)
    places = step.constants[attend.args[4].meta["input"].name].values
    assert sorted(places.flatten().tolist()) == list(range(64))
    assert len(set(places.sum(1).tolist())) == 1
