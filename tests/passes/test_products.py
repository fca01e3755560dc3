"""Matmuls that write fp32, and those that skip tokens."""

import pytest
import torch

from hyperlaunch.compat import CAST
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.graph.ir.step import label, value
from hyperlaunch.graph.lowering import matmuls as products
from tests.layouts import Case


def widening_casts(*disabled):
    case = Case({"precision": "bf16", "passes": {"disable": list(disabled)}}, rows=4)
    step = case.graph(2, hardware=Hardware(device="cuda"))
    casts = [x for x in step.nodes() if x.target is CAST and label(x).block]
    return [x for x in casts if value(x).dtype == torch.float32 and value(x).dim() == 2]


@pytest.mark.long
def test_on_a_gpu_no_kernel_only_widens_a_matrixs_gradient():
    assert len(widening_casts("widen_products")) == 2 * 5
    assert not widening_casts()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_wide_sum_of_products_is_never_rounded_to_bf16(device):
    torch.manual_seed(0)
    a, b = torch.randn(2, 64, 64, device=device).bfloat16()
    total = products.add_product(products.add_product(None, a, b, is_wide=True), b, a, is_wide=True)
    expected = a.double() @ b.double() + b.double() @ a.double()
    assert total.dtype == torch.float32
    assert (total - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize(("count", "start", "num_read"), [(0, 0, 0), (70, 0, 128), (70, 64, 64), (10, 64, 0)])
def test_rows_past_the_counted_tokens_are_not_read(count, start, num_read):
    torch.manual_seed(0)
    rows, matrix = torch.randn(200, 8), torch.randn(8, 8)
    rows[num_read:] = torch.nan
    chunk, read = products.Chunk(torch.tensor(count), start), rows.nan_to_num(0)
    torch.testing.assert_close(chunk.times(rows, matrix), read @ matrix)
    total = products.add_product(matrix.clone(), rows.T, rows, *chunk)
    torch.testing.assert_close(total, matrix + read.T @ read)


def test_counted_tokens_move_to_the_front_and_back():
    labels = torch.tensor([[-100, 5, -100], [7, 0, -100]])
    order = products.CountedFirst(labels, torch.tensor(3))
    assert order.sort(labels.flatten()).tolist() == [5, 7, 0, -100, -100, -100]
    assert order.restore(order.sort(torch.arange(6))).tolist() == list(range(6))
