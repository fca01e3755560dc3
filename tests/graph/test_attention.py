"""The attention that a GPU gets, run on CPUs, and what each kernel is given."""

from unittest.mock import Mock

import pytest
import torch

from hyperlaunch.compat import FLASH_ATTENTION
from hyperlaunch.config.schema.hardware import Hardware, known_hardware
from hyperlaunch.distributed.world import World
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.ir.effects import op_name
from hyperlaunch.graph.ir.op_table import is_attention, is_matmul
from hyperlaunch.graph.ir.step import tensors, value
from hyperlaunch.graph.lowering.attention import cudnn, flash, flex
from hyperlaunch.graph.lowering.attention.formula_ops import BANDED, FLEX
from hyperlaunch.graph.lowering.attention.ranges import Rows, visible_ranges
from tests.attention_models import WAYS, WINDOW, Transformer, dropped
from tests.graph.gpu_on_cpu import with_a_gpus_graph
from tests.layouts import Case, assert_matches, run_cases
from tests.pairwise import slow, slow_except
from tests.plan.planning import plan_of
from tests.ranks import on_ranks

GPU = Hardware(device="cuda")
REGIONS = {"inductor": {"mode": "regional"}}
REPLAYED = {"inductor": {"mode": "none", "cuda_graphs": True}}
FOR_FLASH = ("causal", "full", "window", "chunks", "by hand", "sinks", "narrow values")


def case_of(way, keys, packed=True, length=16, **sizes):
    shape = {"way": way, "num_layers": 1, "max_len": length, **sizes}
    return Case(keys, Transformer, shape, plan={}, rows=4, length=length, packed=packed)


@pytest.mark.long
@pytest.mark.parametrize(
    ("way", "words"),
    [
        *((way, "causal") for way in ("causal", "by hand", "sinks", "flex with sums")),
        ("full", "full"),
        ("from a buffer", "full, mask"),  # whose values a checkpoint may change
        ("window", f"causal, window {WINDOW}"),
        ("chunks", "causal, chunk 6"),
        ("dilated", "causal, mask"),
        ("learned slopes", "causal, score"),
        *((way, f"causal, window {WINDOW}, score") for way in ("soft cap", "flex")),
        (dropped, "causal, kept"),
    ],
)
def test_capture_finds_the_structure_however_it_is_written(way, words):
    (node,) = (x for x in case_of(way, {}).graph(until="check_regions").nodes() if x.target is ops.attend)
    assert Attention.of(node).name.startswith(f"{words} (")


@pytest.mark.long
@pytest.mark.parametrize(
    "way",
    slow_except([way for way in WAYS if way != "from a buffer"], "causal", "sinks", "soft cap", "flex_table"),
)
def test_a_gpu_holds_nothing_for_each_pair_of_tokens(way):
    length = 1000
    step = case_of(way, {"precision": "bf16", **REGIONS}, length=length).graph(hardware=GPU, until="overlap")
    assert all(x.shape.count(length) < 2 for node in step.nodes() for x in tensors(value(node)))
    kernels = {node.target for node in step.nodes()} & {flash.packed_attention, FLEX[0], BANDED[0]}
    assert kernels == {flash.packed_attention if way in FOR_FLASH else FLEX[0]}


@pytest.mark.long
@pytest.mark.parametrize("grid", ["one call", "several calls"])
@pytest.mark.parametrize("way", slow_except(FOR_FLASH, "causal", "window", "chunks"))
def test_flash_attention_gets_the_right_segments(monkeypatch, way, grid):
    if grid == "several calls":
        monkeypatch.setattr(flash, "_BLOCK", 1)
        monkeypatch.setattr(flash, "_MOST_BLOCKS_FOR_WORK", 1.3)
    case = case_of(way, {})
    assert_matches(with_a_gpus_graph(World.join("cpu", 60), [case])[0], case.reference())


@pytest.mark.long
@pytest.mark.parametrize("way", slow_except(FOR_FLASH, "full", "window", "narrow values"))
def test_cudnn_takes_tiles_of_long_segments_and_flash_attention_their_edges(monkeypatch, way):
    monkeypatch.setattr(cudnn, "backward", spy := Mock(wraps=cudnn.backward))
    case = case_of(way, {}, length=32)
    assert_matches(with_a_gpus_graph(World.join("cpu", 60), [case], least_tile=4)[0], case.reference())
    assert spy.called


def test_cudnn_builds_few_kernels_whatever_the_documents():
    lengths, shapes = (8192, 8192), set()
    for count in range(1, 8193):
        tiles = cudnn.tiles_of(range(count), range(count), True, None, lengths)
        shapes |= {(len(tile.queries), len(tile.keys)) for tile in tiles if tile.on_cudnn}
        assert count < 2048 or count - len(tiles[0].queries) < 1024
    assert len(shapes) == 7


@pytest.mark.long
@pytest.mark.parametrize(("features", "width"), [(None, 8), (["bf16", "flash_attention"], 16)])
def test_narrow_values_are_padded_only_for_a_card_without_cudnn(features, width):
    case = case_of("narrow values", {"precision": "bf16"}, packed=False, length=2048, width=16)
    step = case.graph(hardware=Hardware(device="cuda", features=features))
    assert value(next(filter(is_attention, step.nodes())).args[2]).shape[3] == width


@pytest.mark.long
@pytest.mark.parametrize(("width", "kernel"), [(128, FLEX[0]), (256, BANDED[0])])
def test_a_t4_takes_bands_where_flex_has_no_room(width, kernel):
    step = case_of("causal", REGIONS, width=width).graph(hardware=known_hardware("T4"), until="overlap")
    assert {node.target for node in step.nodes()} & {flash.packed_attention, FLEX[0], BANDED[0]} == {kernel}


@pytest.mark.long
@pytest.mark.parametrize(("way", "packed"), [("causal", True), ("window", True), ("window", False)])
def test_so_it_does_in_a_cuda_graph(way, packed):
    case = case_of(way, REPLAYED, packed)
    assert_matches(with_a_gpus_graph(World.join("cpu", 60), [case])[0], case.reference())


@pytest.mark.long
@pytest.mark.parametrize(
    "way", slow_except([*(way for way in WAYS if way not in FOR_FLASH), dropped], "learned slopes", "flex")
)
def test_a_flex_region_computes_what_bands_do(way):
    world = World.join("cpu", 60)
    loss, _, gradients = run_cases(world, {"": case_of(way, {})})[""]
    assert_matches(with_a_gpus_graph(world, [case_of(way, REGIONS)])[0], (loss, gradients))


@pytest.mark.ranks
@pytest.mark.parametrize("chosen", [pytest.param(slice(1), id="usual"), slow(slice(1, None), id="others")])
@pytest.mark.parametrize("least_tile", [cudnn.LEAST_TILE, 2], ids=["flash", "with cuDNN"])
def test_each_micro_batch_and_rank_gets_its_own_documents(least_tile, chosen):
    def split(mode, **keys):
        return {"cp": {"size": 2, "mode": mode}, **keys}

    layouts = [split("ring"), split("all_gather"), {"tp": {"size": 2}}, {"pp": {"stages": 2}}]
    cases = [Case({"recompute": {"policy": "full"}, **keys}, packed=True) for keys in layouts]
    cases += [case_of(way, split("ring")) for way in ("full", "window", "chunks", "sinks")]
    cases += [case_of("causal", split(mode), packed=False) for mode in ("ring", "all_gather")]
    if least_tile == cudnn.LEAST_TILE:
        cases += [case_of("causal", split(mode, **REPLAYED)) for mode in ("all_gather", "all_to_all")]
        cases += [case_of(way, split("ring", **REGIONS)) for way in ("flex", "flex_table")]
    else:
        cases += [case_of("narrow values", split(mode), length=64) for mode in ("ring", "all_gather")]
    cases = cases[chosen]
    for case, outcome in zip(cases, on_ranks(2, with_a_gpus_graph, cases, least_tile)[0], strict=True):
        assert_matches(outcome, case.reference())


@pytest.mark.parametrize("structure", [{}, {"causal": True}, {"causal": True, "window": 9}])
def test_flex_skips_the_hidden_blocks_and_masks_all_but_the_wholly_visible(monkeypatch, structure):
    monkeypatch.setattr(flex, "BLOCK", 4)
    attention, positions = Attention(42, 1.0, **structure), Case(rows=3, length=42, packed=True).data()[2]
    rows = Rows(torch.tensor([0, 42, 0, 0]), 42)
    lists = flex.visible_blocks(visible_ranges(attention, positions, rows, rows), attention, [], 42)

    documents, distances = (positions == 0).cumsum(1), torch.arange(42)[:, None] - torch.arange(42)
    visible = documents[:, :, None] == documents[:, None]
    visible &= ((distances >= 0) | (not attention.causal)) & (distances < (attention.window or 42))
    counts = torch.nn.functional.pad(visible, (0, 2, 0, 2)).view(3, 11, 4, 11, 4).sum((2, 4))
    partly, wholly = (counts > 0) & (counts < 16), counts == 16
    expected = partly, wholly, partly.mT, wholly.mT
    for sizes, indices, blocks in zip(lists[::2], lists[1::2], expected, strict=True):
        listed = torch.zeros_like(blocks).scatter(
            -1, indices[:, 0].long(), torch.arange(11) < sizes[:, 0, :, None]
        )
        assert torch.equal(listed, blocks)


def test_flex_that_would_run_unfused_on_a_gpu_is_refused_with_its_line():
    with pytest.raises(InputError, match=r"attention_models.py:\d+.* unfused. Use inductor.mode=regional"):
        case_of("flex", {}).graph(hardware=GPU)


@pytest.mark.long
@pytest.mark.parametrize("hardware", ["h100", slow("cpu")])
def test_a_window_costs_what_it_covers(hardware):
    def seconds(way, length):
        model = "model._target_=tests.attention_models.Transformer +model.args.num_layers=1"
        keys = f"{model} +model.args.way={way} +model.args.max_len={length} +model.args.width=64"
        layout = (
            f"train.seq_len={length} train.global_batch_size=1 launch.nproc_per_node=1 hardware={hardware}"
        )
        return plan_of(*keys.split(), *layout.split()).step_s

    assert seconds("window", 2**18) / seconds("window", 2**16) < 4.1
    assert seconds("causal", 2**18) / seconds("causal", 2**16) > 10


@pytest.mark.long
@pytest.mark.parametrize("size", [1, pytest.param(2, marks=[pytest.mark.ranks, pytest.mark.slow])])
def test_a_gpu_pads_an_odd_vocabulary_and_gets_the_same_result(size):
    case = Case({"tp": {"size": size}})
    graph = case.graph(size, hardware=GPU)
    products = [value(node).shape for node in graph.nodes() if is_matmul(node)]
    assert {dim for shape in products for dim in shape if dim > 100} == {320 if size == 1 else 192}
    if size > 1:
        (outcome,) = on_ranks(2, with_a_gpus_graph, [case])[0]
    else:
        (outcome,) = with_a_gpus_graph(World.join("cpu", 60), [case])
    assert_matches(outcome, case.reference())


@pytest.mark.long
def test_an_embeddings_gradient_is_not_compiled_for_a_gpu():
    case = Case({"inductor": {"mode": "regional"}, "precision": "bf16"}, shape={"tie_embeddings": False})
    for device, count in (("cuda", 1), ("cpu", 0)):
        nodes = case.graph(hardware=Hardware(device=device)).nodes()
        assert sum(op_name(node) == "embedding_dense_backward" for node in nodes) == count


@pytest.mark.long
@pytest.mark.parametrize(("cp", "counts"), [(1, (2, 2)), slow(2, (2, 4))])
def test_a_gpu_graph_uses_the_fused_kernel(cp, counts):
    for keys, kernel, count in zip(
        ({}, REPLAYED), (flash.packed_attention, FLASH_ATTENTION), counts, strict=True
    ):
        case = Case(
            {"precision": "bf16", "cp": {"size": cp, **({"mode": "all_gather"} if cp > 1 else {})}, **keys},
            packed=True,
        )
        assert sum(node.target is kernel for node in case.graph(cp, hardware=GPU).nodes()) == count


@pytest.mark.parametrize(("precision", "num_key_heads"), [("fp32", 4), ("bf16", 2)])
def test_a_gpu_repeats_grouped_keys_only_where_its_kernel_needs_that(precision, num_key_heads):
    step = Case({"precision": precision}).graph(hardware=GPU)
    assert value(next(filter(is_attention, step.nodes())).args[1]).shape[1] == num_key_heads


@pytest.mark.long
@pytest.mark.parametrize("packed", [False, True])
def test_a_cpu_attends_to_long_sequences_in_bands(packed):
    case = Case(shape={"num_layers": 1}, rows=2, length=515, packed=packed)
    assert [node.target for node in case.graph(training=False).nodes() if is_attention(node)] == [BANDED[0]]
    assert_matches(run_cases(World.join("cpu", 60), {"": case})[""], case.reference())
