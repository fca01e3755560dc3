from collections import Counter

import pytest
import torch
from torch import nn

from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.step import label, tensors, value
from tests.attention_models import Transformer
from tests.layouts import Case

TP = {"tp": {"size": 2}}


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(257, 257))

    def forward(self, tokens):
        return self.table[tokens]


def test_the_plan_that_is_inferred_shards_a_llama_as_its_own_does():
    own, inferred = (case.graph(2, "tensor_parallel") for case in (Case(TP), Case(TP, plan={})))
    assert inferred.state == own.state


def test_each_section_of_a_fused_weight_is_sharded_alone():
    step = Case(TP, Transformer, {"way": "causal"}, plan={}).graph(2, "tensor_parallel")
    columns, rows = ("blocks.*.qkv", "blocks.*.gate_up"), ("blocks.*.out", "blocks.*.down")
    expected = {**dict.fromkeys(columns, "column"), **dict.fromkeys(rows, "row")}
    assert step.parallel_plan == {"embed": "vocabulary", "head": "vocabulary", **expected}
    assert step.state["blocks.0.qkv.weight"].split_over("tp").sections == (32, 16, 16)
    sent = [
        node for node in step.nodes() if node.target in ops.COLLECTIVES and label(node).block == "blocks.1"
    ]
    assert [ops.COLLECTIVES[node.target].kind for node in sent] == ["all_gather", "reduce_scatter"] * 2


@pytest.mark.parametrize("cp", [1, 2])
def test_a_layer_gathers_twice_and_scatters_twice_in_forward(cp):
    step = Case({**TP, "cp": {"size": cp}}, shape={"num_layers": 3}).graph(2 * cp, "tensor_parallel")
    carried = Counter(
        ops.COLLECTIVES[node.target].kind
        for node in step.nodes()
        if node.target in ops.COLLECTIVES and node.args[1] == "tp" and label(node).block == "model.layers.1"
    )
    assert carried == {"all_gather": 2, "reduce_scatter": 2}


@pytest.mark.long
def test_no_tensor_is_as_wide_as_the_vocabulary():
    sizes = {size for node in Case(TP).graph(2).nodes() for x in tensors(value(node)) for size in x.shape}
    assert 129 in sizes
    assert not sizes & {257, 258}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case(TP, shape={"num_heads": 1, "num_kv_heads": 1}), r"1 heads, which tp.size=2 does not divide"),
        (Case(TP, shape={"ffn_dim": 45}), r"mlp.gate_proj has 45 features.*Use one of 1, 3, 5"),
        (
            Case(TP, plan={"model.layers.*.mlp.up": "column"}),
            r"pattern model.layers.\*.mlp.up matches no module",
        ),
        (Case(TP, plan={"model.norm": "row"}), r"cannot shard model.norm.weight"),
        (Case(TP, Lookup, plan={}), r"needs a parallel plan"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(case, message):
    with pytest.raises(InputError, match=message):
        case.graph(2)


def test_the_residual_is_added_on_a_ranks_part_of_the_sequence():
    step = Case(TP).graph(2, "tensor_parallel")
    sums = [x for x in step.nodes() if x.target is torch.ops.aten.add.Tensor and label(x).block]
    assert [value(x).shape for x in sums if label(x).module == label(x).block] == [(2, 8, 32)] * 4
