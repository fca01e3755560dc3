import torch

from hyperlaunch.compat import CAST
from hyperlaunch.graph.ir import ops
from hyperlaunch.passes.joint.canonicalize import Canonicalize
from hyperlaunch.passes.joint.dce import DeadCodeElimination
from tests.graph.building import Builder

aten = torch.ops.aten


def test_views_and_casts_that_change_nothing_fold():
    build = Builder()
    x = build(aten.t.default, build(aten.t.default, build(aten.detach.default, build.state("x"))))
    x = build(aten.view.default, build(aten.view.default, build(CAST, x, dtype=torch.float32), [16]), [2, 8])
    build(ops.add_loss, x)
    Canonicalize().run(build.step)
    assert build.calls() == [aten.view.default, ops.add_loss]


def test_a_square_transpose_and_a_real_cast_stay():
    build = Builder()
    build(ops.add_loss, build(CAST, build(aten.t.default, build.state("x")), dtype=torch.bfloat16))
    Canonicalize().run(build.step)
    assert build.calls() == [aten.t.default, CAST, ops.add_loss]


def test_a_copy_that_is_written_to_stays():
    build = Builder()
    build(aten.mul_.Tensor, build(CAST, build.state("x"), dtype=torch.float32), 2)
    Canonicalize().run(build.step)
    assert CAST in build.calls()


def test_dce_keeps_effects_and_drops_the_rest():
    build = Builder()
    x = build(aten.tanh.default, build.state("x"))
    build(aten.t.default, build(aten.exp.default, x))
    build(aten.mul_.Tensor, x, 2)
    assert DeadCodeElimination().run(build.step) == "2 nodes dropped"
    assert build.calls() == [aten.tanh.default, aten.mul_.Tensor]
