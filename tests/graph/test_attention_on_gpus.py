"""The real kernels behind `packed_attention`, at lengths that reach cuDNN, against the formula in fp32."""

import pytest
import torch

from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.lowering.attention import flash
from hyperlaunch.machine.card import features_of

pytestmark = pytest.mark.gpu
LENGTH = 6144
CASES = {
    "documents": {"documents": [300, 1, 2500, 3343]},
    "window": {"documents": [5000, 1144], "window": 3000},
    "narrow values": {"documents": [2100, 4044], "widths": (192, 128)},
    "later queries": {"documents": [1000, 5144], "first_query": 3500},
    "earlier keys": {"documents": [500, 5644], "first_query": 3072, "num_keys": 3072},
}


@pytest.mark.parametrize("name", CASES)
def test_tiles_and_edges_give_the_formula(name):
    check(**CASES[name])


def check(documents, window=None, widths=(64, 64), first_query=0, num_keys=LENGTH):
    device = torch.device("cuda", 0)
    if "flash_attention" not in features_of(device):
        pytest.skip("needs flash attention")
    torch.manual_seed(0)
    attention, num_queries = Attention(LENGTH, 0.125, True, window), LENGTH - first_query
    shapes = (num_queries, 2, widths[0]), (num_keys, 1, widths[0]), (num_keys, 1, widths[1])
    q, k, v = (torch.randn(shape).bfloat16().float().requires_grad_() for shape in shapes)
    positions = torch.cat([torch.arange(length) for length in documents])

    distances = torch.arange(first_query, LENGTH)[:, None] - torch.arange(num_keys)
    is_visible = (
        (distances >= 0) & (distances <= positions[first_query:, None]) & (distances < (window or LENGTH))
    )
    scores = attention.scale * torch.einsum("qhw,kw->hqk", q, k[:, 0])
    expected = torch.einsum("hqk,kw->qhw", scores.masked_fill(~is_visible, -torch.inf).softmax(-1), v[:, 0])
    gradient = torch.randn_like(expected).bfloat16().float()
    expected = expected, *torch.autograd.grad(expected, (q, k, v), gradient)

    stretches = [torch.tensor([first_query, LENGTH, 0, 0]), torch.tensor([0, num_keys, 0, 0])]
    has_cudnn, sizes = "cudnn_attention" in features_of(device), [1, num_queries, num_keys, 32]
    tables = flash.kernel_calls(
        positions[None], attention.name, stretches, sizes, num_keys == LENGTH, has_cudnn, device
    )
    assert bool(tables[0][:, -1].any()) == has_cudnn
    gradient, *inputs = (x.detach()[None].to(device, torch.bfloat16) for x in (gradient, q, k, v))
    output, sums = flash.packed_attention(*inputs, *tables, attention.name, 0.0)
    gradients = flash.packed_attention_backward(gradient, *inputs, output, sums, *tables, attention.name, 0.0)
    for found, right in zip((output, *gradients), expected, strict=True):
        assert (found[0].cpu() - right).norm() <= 2**-7 * right.norm()
