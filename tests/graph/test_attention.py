"""The GPU's attention path, with its kernel replaced by a plain statement of what that kernel does."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from hyperlaunch.boxes import copy_box
from hyperlaunch.compat import FLASH_ATTENTION
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.graph.ir.effects import op_name
from hyperlaunch.graph.ir.op_table import is_attention, is_matmul
from hyperlaunch.graph.ir.step import value
from hyperlaunch.graph.lowering import attention, packed_attention
from hyperlaunch.runtime.step import Step
from hyperlaunch.runtime.world import World
from tests.layouts import Case, assert_matches, run_cases
from tests.ranks import on_ranks


def plain_kernel(q, k, v, query_ends, key_ends, max_q, max_k, dropout, is_causal, debug, scale):
    assert (query_ends[-1], key_ends[-1], query_ends.dtype) == (len(q), len(k), torch.int32)
    assert query_ends[0] == key_ends[0] == 0 and query_ends.is_contiguous() and key_ends.is_contiguous()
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
    # In place of the log-sum-exps, something by which backward knows that it got its own.
    return torch.cat(outputs), q[..., 0].T.float().contiguous()


def plain_backward(gradient, q, k, v, output, sums, *rest, scale):
    assert torch.equal(sums, q[..., 0].T.float()) and sums.is_contiguous()
    # A custom op runs below autograd, and another thread starts above it.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_gradients, gradient, (q, k, v), output, (*rest[:6], False, scale)).result()


def _gradients(gradient, inputs, output, options):
    inputs = [x.detach().requires_grad_() for x in inputs]
    again = plain_kernel(*inputs, *options)[0]
    torch.testing.assert_close(again, output)
    return torch.autograd.grad(again, inputs, gradient)


@pytest.fixture
def plain_kernels(monkeypatch):
    for module in (attention, packed_attention):
        monkeypatch.setattr(module, "FLASH_ATTENTION", plain_kernel)
    monkeypatch.setattr(packed_attention, "FLASH_ATTENTION_BACKWARD", plain_backward)


def lowering_for(device, cuda_graphs=False):
    config = PassConfig(inductor={"cuda_graphs": cuda_graphs})
    return attention.AttentionLowering(
        SimpleNamespace(hardware=Hardware(device=device), config=config, training=True)
    )


@pytest.mark.parametrize("grid", ["replayed", "one call", "several calls"])
@pytest.mark.parametrize(
    ("packed", "places"),
    [
        (True, None),
        *itertools.product([True, False], [[0, 1, 2, 3, 12, 13, 14, 15], [4, 5, 6, 7, 8, 9, 10, 11]]),
    ],
)
def test_variable_length_attention_equals_the_mask(plain_kernels, monkeypatch, packed, places, grid):
    if grid == "several calls":
        monkeypatch.setattr(packed_attention, "_BLOCK", 1)
        monkeypatch.setattr(packed_attention, "_MOST_BLOCKS_FOR_WORK", 1.3)
    torch.manual_seed(0)
    positions = Case(rows=3, packed=packed).data()[2]
    if packed:
        positions[0] = torch.arange(5, 21) % 11  # it begins in the middle of a document
    q, (k, v) = torch.randn(3, 4, 8 if places else 16, 8), torch.randn(2, 3, 2, 16, 8)
    inputs, weights = [x.requires_grad_() for x in (q, k, v)], torch.randn_like(q)
    args = (q, k, v, positions, places and torch.tensor(places), 2 if places else 1, 0.3)
    lowering = lowering_for("cpu", cuda_graphs=grid == "replayed")
    fused, masked = lowering._flash(*args), lowering(*args)
    torch.testing.assert_close(fused, masked)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (fused, masked)))


def with_a_gpus_graph(world, case):
    """The graph that a GPU gets, run on CPUs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed_attention, "FLASH_ATTENTION", plain_kernel)
        patch.setattr(packed_attention, "FLASH_ATTENTION_BACKWARD", plain_backward)
        graph = case.graph(world.size, hardware=Hardware(device="cuda"))
        model = case.model()
        state = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        step = Step(graph, None, world, lambda name, offsets, out: copy_box(state[name], offsets, out), 0)
        result = step(*case.feed(step))
        return result.loss.item(), result.grad_norm.item(), dict(step.gradients())


@pytest.mark.ranks
@pytest.mark.parametrize("keys", [{"cp": {"size": 2}}, {"tp": {"size": 2}}, {"pp": {"stages": 2}}])
def test_each_micro_batch_and_rank_gets_its_own_documents(keys):
    case = Case({"precision": "bf16", "recompute": {"policy": "full"}, **keys}, packed=True)
    gradients = on_ranks(2, with_a_gpus_graph, case)[0][2]
    for name, expected in case.reference()[1].items():
        assert (gradients[name] - expected).norm() < 0.1 * expected.norm(), name


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_a_gpu_pads_an_odd_vocabulary_and_gets_the_same_result(size):
    case = Case({"tp": {"size": size}})
    graph = case.graph(size, hardware=Hardware(device="cuda"))
    products = [value(node).shape for node in graph.nodes() if is_matmul(node)]
    assert {dim for shape in products for dim in shape if dim > 100} == {320 if size == 1 else 192}
    outcome = (
        on_ranks(2, with_a_gpus_graph, case)[0]
        if size > 1
        else with_a_gpus_graph(World.join("cpu", 60), case)
    )
    assert_matches(outcome, case.reference())


def test_an_embeddings_gradient_is_not_compiled_for_a_gpu():
    case = Case({"inductor": {"mode": "regional"}, "precision": "bf16"}, shape={"tie_embeddings": False})
    for device, count in (("cuda", 1), ("cpu", 0)):
        nodes = case.graph(hardware=Hardware(device=device)).nodes()
        assert sum(op_name(node) == "embedding_dense_backward" for node in nodes) == count


@pytest.mark.parametrize(("cp", "count"), [(1, 2), (2, 4)])
def test_a_gpu_graph_uses_the_fused_kernel(cp, count):
    for cuda_graphs, kernel in ((False, packed_attention.packed_attention), (True, FLASH_ATTENTION)):
        keys = {
            "precision": "bf16",
            "cp": {"size": cp},
            "inductor": {"mode": "none", "cuda_graphs": cuda_graphs},
        }
        step = Case(keys, packed=True).graph(cp, hardware=Hardware(device="cuda"))
        assert sum(node.target is kernel for node in step.nodes()) == count


def test_runs_of_one_query_keep_away_from_the_kernel():
    q, (k, v) = torch.randn(1, 2, 2, 8).bfloat16(), torch.randn(2, 1, 1, 4, 8).bfloat16()
    on_gpu, on_cpu = (
        lowering_for(device)(q, k, v, None, torch.tensor([0, 3]), 2, None) for device in ("cuda", "cpu")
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
