"""The CPU's kernels leave out work that no result needs."""

import random

import pytest
import torch
import torch.nn.functional as F

from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.lowering.attention import banded
from hyperlaunch.graph.lowering.attention.ranges import Rows, visible_ranges
from hyperlaunch.graph.lowering.softmax import label_logprobs


def ranges_of(attention, positions):
    whole = Rows(torch.tensor([0, attention.length, 0, 0]), attention.length)
    return visible_ranges(attention, positions, whole, whole)


@pytest.mark.parametrize("length", [200, 700])
@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 40), (False, None)])
def test_bands_that_follow_the_documents_give_masked_attention(length, causal, window):
    draw, attention = random.Random(length), Attention(length, 0.3, causal, window)
    documents = [[torch.arange(draw.choice([1, 7, 33, 90, 300])) for _ in range(length)] for _ in range(2)]
    positions = torch.stack([torch.cat(row)[:length] for row in documents])
    numbers, distances = (positions == 0).cumsum(1), torch.arange(length)[:, None] - torch.arange(length)
    visible = numbers[:, :, None] == numbers[:, None]
    visible &= (distances >= 0) & (distances < (window or length)) if causal else True
    inputs = [torch.randn(2, length, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    expected = F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in inputs), visible[:, None], scale=0.3, enable_gqa=True
    ).transpose(1, 2)
    gradient, ranges = torch.randn_like(expected), ranges_of(attention, positions)
    with torch.no_grad():
        results = banded.forward(*inputs, ranges, attention, [])
        found = banded.backward(gradient, inputs, results, None, ranges, attention, [], [])
    torch.testing.assert_close(results[0], expected)
    torch.testing.assert_close(found, list(torch.autograd.grad(expected, inputs, gradient)))


def test_packed_chats_are_multiplied_by_little_more_than_the_keys_that_they_see():
    sizes = [150, 210, 120, 190, 170, 184]
    ranges = ranges_of(Attention(1024, 1.0, causal=True), torch.cat(list(map(torch.arange, sizes)))[None])
    tiles = banded._tiles(*ranges.numpy(), 256)
    scores = sum((queries.stop - queries.start) * (keys.stop - keys.start) for queries, keys in tiles)
    assert scores < 1.4 * int((ranges[1] - ranges[0]).sum())


@pytest.mark.parametrize(("count", "num_done"), [(None, 200), (300, 200), (110, 64), (100, 0)])
def test_the_softmax_runs_on_the_counted_rows_of_a_chunk(count, num_done):
    logits, labels = (50 * torch.randn(200, 30)).requires_grad_(), torch.randint(30, (200, 1))
    is_done, weights = (torch.arange(200) < num_done)[:, None], torch.randn(200, 1)
    expected = logits.log_softmax(1).gather(1, labels) * is_done
    given = logits.detach().where(is_done, torch.nan)
    found = label_logprobs(given, labels, weights, count and torch.tensor(count), 100)
    torch.testing.assert_close(found, (expected, *torch.autograd.grad(expected, logits, weights)))
