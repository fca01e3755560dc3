"""A call that has been seen before gives what running it would."""

import pytest
import torch

from hyperlaunch.compat import FakeTensorMode, below_autograd
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.fake_calls import FakeCalls
from hyperlaunch.graph.ir.step import tensors

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def fakes():
    with FakeTensorMode(), below_autograd():
        yield


def told(result, x):
    return [
        (y.shape, y.stride(), y.storage_offset(), y.dtype, y is x, y.untyped_storage() is x.untyped_storage())
        for y in tensors(result)
    ]


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (aten.add.Tensor, [(1,), (1.0,), (True,)]),
        (aten.reshape.default, [([24],), ([2, 12],)]),
        (aten.split.Tensor, [(1,), (2,)]),
        (aten.contiguous.default, [()]),
        (aten.to.dtype, [(torch.int64,), (torch.float16,)]),
        (aten.max.dim, [(0,), (1,)]),
        (ops.all_gather, [("fsdp", 2), ("fsdp", 4)]),
    ],
)
def test_results_have_the_layout_and_share_the_memory_that_torch_gives_them(op, arguments):
    calls, runs = FakeCalls(), []

    def run(func, args, kwargs):
        runs.append(func)
        return func(*args, **kwargs)

    def inputs():
        whole = torch.empty(8, 6, dtype=torch.int64)
        return (
            whole[:4],
            whole[4:],
            torch.empty(6, 4, dtype=torch.int64).T,
            torch.empty(4, 6, dtype=torch.bool),
        )

    results = []
    for x in (*inputs(), *inputs()):
        for rest in arguments:
            results.append(calls(op, (x, *rest), {}, run))
            assert told(results[-1], x) == told(op(x, *rest), x)
    assert len(runs) == len(results) // 2


def test_each_result_is_a_tensor_of_its_own():
    calls, x = FakeCalls(), torch.empty(2, 3)
    first, second = (calls(aten.neg.default, (x,), {}) for _ in range(2))
    assert first.untyped_storage() is not second.untyped_storage()
    first.t_()
    assert calls(aten.neg.default, (x,), {}).shape == second.shape == (2, 3)


def test_values_that_torch_knows_are_not_confused():
    calls = FakeCalls()
    assert [calls(aten.neg.default, (torch.tensor(x),), {}).item() for x in (1, 2)] == [-1, -2]
