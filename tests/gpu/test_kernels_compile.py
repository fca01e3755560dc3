"""Kernels compile for each architecture, and fit the shared memory that the stand-in says it has."""

import itertools
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from hyperlaunch.compat import compile_to_file, traced
from hyperlaunch.config.compose import compose
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.lowering.attention import flex
from hyperlaunch.graph.lowering.attention.flex_blocks import block_options
from hyperlaunch.machine.card import features_of, shared_memory_bytes
from tests.gpu.inputs import write_pretrained
from tests.gpu.running import call, plan_of, python
from tests.gpu.test_recipes import RECIPES
from tests.gpu.trace import Trace

pytestmark = pytest.mark.rehearsal
# One for each architecture, with the most memory. An L4 has the 4090's, and an H200 the H100's.
SMALL_CARDS, LARGE_CARDS = ("t4", "rtx4090", "rtx5090"), ("a100", "h100", "b200")
WIDTHS = (64, 128, 192, 256, 512)
# Not even the smallest blocks fit, so attention runs in bands.
WITHOUT_ROOM = {
    "t4": {(512, "float16"), (192, "float32"), (256, "float32"), (512, "float32")},
    "rtx4090": {(512, "float32")},
    "rtx5090": {(512, "float32")},
}


def compile_flex(width, dtype, folder):
    attention, length = Attention(256, 1.0, causal=True), 256
    with torch.device("cuda"):
        q, k = (torch.empty((1, length, heads, width), dtype=dtype) for heads in (8, 2))
        ranges, sums = torch.empty((2, 1, length), dtype=torch.int64), torch.empty((1, 8, length))
        blocks = [torch.empty(shape, dtype=torch.int32) for shape in [(1, 1, 2), (1, 1, 2, 2)] * 4]

    def forward(q, k, v, ranges, *blocks):
        return list(flex.forward(q, k, v, ranges, attention, [], list(blocks)))

    def backward(gradient, q, k, v, output, sums, ranges, *blocks):
        return flex.backward(
            gradient, (q, k, v), (output, sums), None, ranges, attention, [], [], list(blocks)
        )

    for function, tensors in ((forward, [q, k, k]), (backward, [q, q, k, k, q, sums])):
        likes = [x.clone() for x in (*tensors, ranges, *blocks)]
        compile_to_file(traced(function, likes), likes, Path(folder, "region"))(*likes)


def compile_flex_at(card, widths, folder):
    device = torch.device("cuda", 0)
    has_bf16 = "bf16" in features_of(device)
    for width, name in itertools.product(widths, ("bfloat16" if has_bf16 else "float16", "float32")):
        dtype = getattr(torch, name)
        has_room = block_options(width, dtype, shared_memory_bytes(device), has_bf16) is not None
        assert has_room == ((width, name) not in WITHOUT_ROOM.get(card, ()))
        if has_room:
            print(width, name)
            compile_flex(width, dtype, folder)


@pytest.mark.parametrize("card", [*SMALL_CARDS, *LARGE_CARDS])
def test_flex_fits_at_each_width(card, tmp_path):
    call(compile_flex_at, card, WIDTHS, str(tmp_path), card=card)


def compile_flex_with_torchs_blocks(folder):
    with patch.object(flex, "_block_options", lambda inputs: {}):
        compile_flex(256, torch.bfloat16, folder)


def test_blocks_that_do_not_fit_are_found_out(tmp_path):
    said = call(compile_flex_with_torchs_blocks, str(tmp_path), card="rtx4090", status=1)
    assert "Hardware limit" in said


def multiply_grouped():
    from hyperlaunch.graph.lowering.experts import triton_matmuls

    for dtype in (torch.bfloat16, torch.float32):
        with torch.device("cuda"):
            rows, weight = torch.empty((4096, 2048), dtype=dtype), torch.empty((16, 1536, 2048), dtype=dtype)
            ends = torch.zeros(16, dtype=torch.int32)
        features = triton_matmuls.linear(rows, weight, ends)
        triton_matmuls.linear(features, weight.mT, ends)
        triton_matmuls.add_outer(weight, features, rows, ends)


@pytest.mark.parametrize("card", [*SMALL_CARDS[1:], *LARGE_CARDS])
def test_grouped_matmuls_fit(card):
    call(multiply_grouped, card=card)


@pytest.fixture(scope="module")
def two_blocks(tmp_path_factory):
    return write_pretrained(tmp_path_factory.mktemp("short") / "8b", "llama8b", "model.num_layers=2")


def fits(overrides, card):
    try:
        return plan_of(*overrides, card=card).fits
    except InputError:  # The layout needs more GPUs, or the card has no Float8.
        return False


# test_recipes.py runs each on an H100, at its true size.
@pytest.mark.parametrize("card", [card for card in (*SMALL_CARDS, *LARGE_CARDS) if card != "h100"])
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_compiles_for_each_card_that_it_fits(name, card, given, two_blocks, tmp_path):
    """Equal blocks share their kernels, so two blocks on one stage have all that the whole model needs."""
    data, keys = RECIPES[name]
    overrides = [*keys.split(), *given[data], f"run.dir={tmp_path}/run"]
    if (card in SMALL_CARDS or "fp8" in name) and not fits(overrides, card):
        pytest.skip("it does not fit")
    run = compose([*overrides, f"hardware={card}"])
    local_size = run.hardware.devices_per_node
    num_ranks = local_size * run.launch.node_counts[0] // run.pass_config.pp.stages
    overrides += ["pp.stages=1", "pp.chunks=1", "pp.schedule=1f1b", f"hardware={card}"]
    if data != "text":
        overrides += [f"model.pretrained={two_blocks}"]
    else:
        overrides += ["model.num_layers=2", *["model.num_dense_layers=1"] * (name == "deepseek_v3")]
    place = {"RANK": "0", "WORLD_SIZE": str(num_ranks), "LOCAL_WORLD_SIZE": str(local_size)}
    python("-m", "tests.gpu.one_rank", 1, *overrides, variables=place, card=card, trace=tmp_path)
    assert any("triton" in kernel for _, kernel in Trace(tmp_path / "rank0.tsv").all("kernel"))
