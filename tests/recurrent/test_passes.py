"""The graphs of hybrid models, without processes."""

import sys
from dataclasses import replace

import pytest
from torch import nn

from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.recurrent_ops import SCANS, causal_conv
from hyperlaunch.graph.ir.step import label, value
from hyperlaunch.models.transformers_model import prepare
from tests.layouts import Case
from tests.pairwise import slow, slow_except
from tests.recurrent.hybrids import FIELDS, hybrid

pytestmark = pytest.mark.long


def case(family, keys=None, length=128):
    def make():
        model = hybrid(family)
        prepare(model, length)
        return model

    return Case(keys or {}, make, {}, {}, rows=2, micro=1, length=length, packed=True)


class Wrapped(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens).logits


def calls(step, *targets):
    return [node for node in step.nodes() if node.target in targets]


@pytest.mark.parametrize("family", slow_except(list(FIELDS), "mamba2"))
def test_the_graph_does_not_grow_with_the_sequence(family):
    keys = {"passes": {"disable": ["fuse_projections"]}}  # which joins layers only where that pays
    short, long = (case(family, keys, length).graph() for length in (512, 8192))
    assert len(short.graph.nodes) == len(long.graph.nodes)


@pytest.mark.parametrize(
    ("family", "num_channels", "num_heads", "num_gathers"),
    [
        ("qwen3_5_text", 96, 4, 1),
        slow("qwen3_next", 96, 4, 1),
        slow("olmo_hybrid", 96, 4, 1),
        slow("nemotron_h", 192, 8, 1),
        slow("bamba", 96, 8, 3),  # It has one group, so each rank needs all of b and c.
    ],
)
def test_tp_shards_the_heads_and_gathers_only_the_input(family, num_channels, num_heads, num_gathers):
    step = case(family, {"tp": {"size": 2}}).graph(2, "tensor_parallel")
    (convolution,), (scan,) = calls(step, causal_conv), calls(step, *SCANS)
    assert (value(convolution).shape[2], value(scan).shape[2]) == (num_channels // 2, num_heads // 2)
    mixer = label(scan).module
    assert sum(label(x).module.startswith(mixer) for x in calls(step, ops.all_gather)) == num_gathers


@pytest.mark.parametrize("family", [slow("qwen3_5_text"), slow("bamba"), slow("lfm2")])
def test_a_model_that_fills_a_cache_has_the_same_ops(family):
    """`parallelize` gets the model as it was loaded, and published configs turn the cache on."""
    cached = replace(case(family), make=lambda: Wrapped(hybrid(family, use_cache=True)))
    steps = [each.graph(until="pack_documents") for each in (cached, case(family))]
    first, second = ([node.target for node in calls(step, causal_conv, *SCANS)] for step in steps)
    assert first == second


def test_cp_trades_a_scans_tokens_for_heads_and_sends_a_convolution_only_its_window():
    step = case("qwen3_5_text", {"cp": {"size": 2}}).graph(2, "exchange_recurrent")
    (scan,) = calls(step, *SCANS)
    assert value(scan).shape[1:3] == (128, 2)
    assert [value(x).shape[1] for x in calls(step, ops.permute)] == [3]


@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba"])
def test_capture_never_reaches_the_functions_that_call_installed_kernels(monkeypatch, family):
    file = sys.modules[type(hybrid(family)).__module__]
    names = [
        *("causal_conv1d_fn", "torch_chunk_gated_delta_rule"),
        *("mamba2_chunk_scan", "mamba2_split_conv1d_scan_combined"),
    ]

    def kernel(*args, **kwargs):
        raise AssertionError("a kernel was given fake tensors")

    for name in filter(vars(file).__contains__, names):
        monkeypatch.setattr(file, name, kernel)
    assert len(calls(case(family).graph(until="pack_documents"), causal_conv, *SCANS)) == 2
    assert file.causal_conv1d_fn is kernel
