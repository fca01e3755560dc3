import pytest
import torch

from hyperlaunch.graph.ir import ops
from hyperlaunch.passes.rank.simplify_collectives import SimplifyCollectives
from tests.graph.building import Builder
from tests.layouts import Case, launches

aten = torch.ops.aten


def simplified(differs, collective, *args, through=aten.tanh.default):
    build = Builder(fsdp=2, tp=3)
    x = build(through, build.state("x", (6, 4), differs))
    result = build(ops.add_loss, build(collective, x, *args))
    SimplifyCollectives().run(build.step)
    return x, result.args[0]


@pytest.mark.parametrize("op", ["max", "min", "avg"])
def test_a_replicated_value_is_its_own(op):
    x, y = simplified((), ops.all_reduce, "tp", 3, op)
    assert y is x


def test_a_replicated_sum_is_a_multiple():
    x, y = simplified((), ops.all_reduce, "fsdp+tp", 6, "sum")
    assert (y.target, y.args) == (aten.mul.Tensor, (x, 6))


@pytest.mark.parametrize(
    "call",
    [
        (ops.all_reduce, "cp", 1, "sum"),
        (ops.all_gather, "cp", 1),
        (ops.reduce_scatter, "cp", 1),
        (ops.permute, "cp", 1, 1),
    ],
)
def test_a_group_of_one_needs_none(call):
    x, y = simplified(("fsdp", "tp"), *call)
    assert y is x


def test_only_the_axis_that_differs_is_reduced():
    x, y = simplified(("fsdp",), ops.all_reduce, "fsdp+tp", 6, "sum")
    assert (y.target, y.args[1]) == (aten.mul.Tensor, 3)
    assert (y.args[0].target, y.args[0].args) == (ops.all_reduce, (x, "fsdp", 2, "sum"))


@pytest.mark.parametrize("op", ["sum", "max", "min", "avg"])
def test_a_value_that_differs_is_still_reduced(op):
    x, y = simplified(("tp",), ops.all_reduce, "tp", 3, op)
    assert (y.target, y.args) == (ops.all_reduce, (x, "tp", 3, op))


def test_random_numbers_differ():
    assert (
        simplified((), ops.all_reduce, "tp", 3, "max", through=aten.rand_like.default)[1].target
        is ops.all_reduce
    )


def test_a_write_through_a_view_makes_a_value_differ():
    build = Builder(tp=2)
    x = build(aten.tanh.default, build.state("x"))
    build(aten.add_.Tensor, build(aten.t.default, x), build.state("y", differs=("tp",)))
    build(ops.add_loss, build(ops.all_reduce, x, "tp", 2, "sum"))
    SimplifyCollectives().run(build.step)
    assert ops.all_reduce in build.calls()


def test_what_was_reduced_or_gathered_is_replicated():
    build = Builder(tp=2)
    x = build(ops.all_gather, build.state("x", differs=("tp",)), "tp", 2)
    build(ops.add_loss, build(ops.all_reduce, x, "tp", 2, "max"))
    SimplifyCollectives().run(build.step)
    assert build.calls() == [ops.all_gather, ops.add_loss]


@pytest.mark.parametrize(
    ("is_shared", "left"), [(False, [ops.reduce_scatter]), (True, [ops.all_reduce, ops.own_rows])]
)
def test_a_sum_then_the_own_slice_is_a_reduce_scatter(is_shared, left):
    build = Builder(tp=2)
    total = build(ops.all_reduce, build.state("x", differs=("tp",)), "tp", 2, "sum")
    for result in [build(ops.own_rows, total, "tp", 2), *[total] * is_shared]:
        build(ops.add_loss, result)
    SimplifyCollectives().run(build.step)
    assert [call for call in build.calls() if call is not ops.add_loss] == left


def test_an_unused_collective_goes():
    build = Builder(tp=2)
    build(ops.all_reduce, build.state("x", differs=("tp",)), "tp", 2, "sum")
    SimplifyCollectives().run(build.step)
    assert build.calls() == []


@pytest.mark.long
def test_one_rank_has_no_collective():
    assert not launches(Case().graph(1))
    assert launches(Case({"passes": {"disable": ["simplify_collectives"]}}).graph(1))
