"""The GPU's attention path, with its kernel replaced by a plain statement of what that kernel does."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from hyperlaunch.compat import FLASH_ATTENTION
from hyperlaunch.config.hardware import Hardware
from hyperlaunch.graph import attention
from hyperlaunch.graph.effects import is_attention
from hyperlaunch.graph.step import value
from hyperlaunch.runtime.world import World
from tests.layouts import Case, assert_matches, run_cases


def plain_kernel(q, k, v, query_ends, key_ends, max_q, max_k, dropout, is_causal, debug, scale):
    assert (query_ends[-1], key_ends[-1], query_ends.dtype) == (len(q), len(k), torch.int32)
    outputs = []
    for (a, b), (c, d) in zip(itertools.pairwise(query_ends), itertools.pairwise(key_ends), strict=True):
        assert 0 <= b - a <= min(max_q, d - c)
        assert d - c <= max_k
        if b > a:
            mask = torch.ones(b - a, d - c, dtype=torch.bool).tril(int((d - c) - (b - a)))
            heads = [x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d])]
            outputs.append(
                F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True).transpose(0, 1)
            )
    return (torch.cat(outputs),)


@pytest.mark.parametrize(
    ("packed", "places"),
    [
        (True, None),
        *itertools.product([True, False], [[0, 1, 2, 3, 12, 13, 14, 15], [4, 5, 6, 7, 8, 9, 10, 11]]),
    ],
)
def test_variable_length_attention_equals_the_mask(monkeypatch, packed, places):
    monkeypatch.setattr(attention, "FLASH_ATTENTION", plain_kernel)
    torch.manual_seed(0)
    positions = Case(rows=3, packed=packed).data()[2]
    if packed:
        positions[0] = torch.arange(5, 21) % 11  # it begins in the middle of a document
    q, (k, v) = torch.randn(3, 4, 8 if places else 16, 8), torch.randn(2, 3, 2, 16, 8)
    args = (q, k, v, positions, places and torch.tensor(places), 2 if places else 1, 0.3)
    lowering = attention.Attention(SimpleNamespace(hardware=Hardware()))
    torch.testing.assert_close(lowering._flash(*args), lowering(*args))


@pytest.mark.parametrize(("cp", "count"), [(1, 2), (2, 4)])
def test_a_gpu_graph_uses_the_fused_kernel(cp, count):
    step = Case({"precision": "bf16", "cp": {"size": cp}}, packed=True).graph(
        cp, hardware=Hardware(device="cuda")
    )
    assert sum(node.target is FLASH_ATTENTION for node in step.nodes()) == count


def test_runs_of_one_query_keep_away_from_the_kernel():
    q, (k, v) = torch.randn(1, 2, 2, 8).bfloat16(), torch.randn(2, 1, 1, 4, 8).bfloat16()
    on_gpu, on_cpu = (
        attention.Attention(SimpleNamespace(hardware=Hardware(device=device)))(
            q, k, v, None, torch.tensor([0, 3]), 2, None
        )
        for device in ("cuda", "cpu")
    )
    torch.testing.assert_close(on_gpu, on_cpu)


@pytest.mark.parametrize(("precision", "num_key_heads"), [("fp32", 4), ("bf16", 2)])
def test_a_gpu_repeats_grouped_keys_only_where_its_kernel_needs_that(precision, num_key_heads):
    step = Case({"precision": precision}).graph(hardware=Hardware(device="cuda"))
    assert value(next(filter(is_attention, step.nodes())).args[1]).shape[1] == num_key_heads


@pytest.mark.parametrize("packed", [False, True])
def test_a_cpu_attends_to_long_sequences_in_bands(packed):
    case = Case(shape={"num_layers": 1}, rows=2, length=515, packed=packed)
    forward = [node for node in case.graph(training=False).nodes() if is_attention(node)]
    assert [value(node.args[1]).shape[2] for node in forward] == [129, 258, 387, 515]
    assert sum(map(is_attention, case.graph(hardware=Hardware(device="cuda"), training=False).nodes())) == 1
    assert_matches(run_cases(World.join("cpu", 60), {"": case})[""], case.reference())
