"""Quantized weights beside those of bitsandbytes, and on each layout."""

import json

import bitsandbytes.functional as bnb
import pytest
import torch
import transformers

from hyperlaunch.config.compose import compose
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.engine.shards import LocalShard, pieces_of
from hyperlaunch.graph.ir.step import Split, StateSpec
from hyperlaunch.nn.quantized import Packing, rounded
from hyperlaunch.nn.slices import copy_slice, slices
from tests.layouts import launches
from tests.models.hub_folders import materialize, save_random
from tests.pairwise import slow
from tests.savings.small import graph_of
from tests.train.runs import column
from tests.train.tuning import tune

SHAPES = [(64, 256), (37, 50), (5, 3), (24, 96)]


@pytest.mark.long
@pytest.mark.parametrize("shape", SHAPES)
def test_the_values_are_those_of_bitsandbytes(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight[1] = 0
    assert rounded(weight, "nf4").equal(bnb.dequantize_4bit(*bnb.quantize_4bit(weight, quant_type="nf4")))
    codes, scales, _ = bnb.int8_vectorwise_quant(weight.half())
    torch.testing.assert_close(
        rounded(weight.half().float(), "int8"), codes * scales[:, None] / 127, rtol=1e-6, atol=0
    )


def test_narrow_scales_change_no_value_of_a_bf16_checkpoint():
    weight = torch.randn(24, 192, generator=torch.Generator().manual_seed(0))
    assert not rounded(weight, "nf4", torch.bfloat16).equal(rounded(weight, "nf4"))
    weight = weight.bfloat16().float()
    assert rounded(weight, "nf4", torch.bfloat16).equal(rounded(weight, "nf4"))
    narrow, wide = (Packing.of("nf4", 5120, [5120], dtype) for dtype in (torch.bfloat16, torch.float32))
    assert (32 * narrow.num_words / 5120, 32 * wide.num_words / 5120) == (4.25, 4.5)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("nf4", torch.float32), ("nf4", torch.bfloat16), ("int8", torch.float32)]
)
@pytest.mark.parametrize(
    "splits", [[Split(0, ("fsdp",))], [Split(1, ("tp",)), Split(0, ("fsdp",))]], ids=["rows", "both"]
)
@pytest.mark.parametrize("shape", [(64, 256), (37, 50), (2, 6), (24, 96)])
def test_a_shard_holds_the_values_of_the_whole_matrix(shape, splits, kind, dtype):
    weight, mesh = torch.randn(shape, generator=torch.Generator().manual_seed(0)), Mesh(fsdp=3, tp=2)
    spec, whole = StateSpec(shape, dtype, False, True, True, quantize=kind), torch.zeros(shape)
    spec.splits = tuple(splits)
    for rank in range(mesh.world_size):
        words = torch.zeros(spec.stored(mesh)[0], dtype=torch.int32)
        shard = LocalShard(
            "", shape, pieces_of(spec, mesh, rank), words, False, True, True, spec.packing(mesh)
        )
        shard.fill(lambda _, offsets, out: copy_slice(weight, offsets, out), "", words)
        for offsets, box in shard.boxes(words):
            whole[slices(offsets, box.shape)] = box
    assert whole.equal(rounded(weight, kind, dtype))
    assert rounded(whole, kind, dtype).equal(whole)


@pytest.mark.long
def test_weights_travel_packed():
    def gathered(keys):
        nodes = launches(
            graph_of(f"lora.rank=1 model.vocab_size=2 bucketing.enabled=false {keys}"), "all_gather"
        )
        return sum(x.nbytes for node in nodes for x in node.meta["val"])

    assert gathered("model.quantize=nf4") < 0.2 * gathered("")


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        slow({"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}),
        slow({"load_in_8bit": True}),
    ],
    ids=["nf4", "fp4", "int8"],
)
def test_a_checkpoint_of_bitsandbytes_loads(settings, tmp_path):
    save_random(tmp_path / "plain", "llama2")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=transformers.BitsAndBytesConfig(**settings), device_map="cpu"
    )
    theirs.save_pretrained(tmp_path / "base")
    assert "quantization_config" in json.loads((tmp_path / "base/config.json").read_text())
    ours = materialize(compose([f"model.pretrained={tmp_path}/base"])).state_dict()
    torch.testing.assert_close(ours, theirs.dequantize(torch.float32).state_dict(), rtol=1e-5, atol=1e-7)
    said = tune(tmp_path, "tuned", "lora.rank=2", "model.quantize=nf4", "train.steps=1")
    assert "in the format of bitsandbytes" in said and len(column(tmp_path / "tuned")) == 1
