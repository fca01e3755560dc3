"""The kernels of recurrent layers, against the recurrence that takes one token after the other."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from hyperlaunch.graph.ir.recurrent_ops import causal_conv, gated_delta_rule, ssd_scan
from hyperlaunch.graph.lowering.recurrent import chunked, kernels
from hyperlaunch.graph.lowering.recurrent.costs import ScanCost
from hyperlaunch.nn.recurrent import plain

PLAIN = {causal_conv: plain.causal_conv, gated_delta_rule: plain.gated_delta_rule, ssd_scan: plain.ssd_scan}
OPS = pytest.mark.parametrize("op", PLAIN, ids=lambda op: op.__name__.partition(".")[0])
SCANS = pytest.mark.parametrize("op", [gated_delta_rule, ssd_scan], ids=["delta", "ssd"])


def counting(*stretches):
    """Each stretch is its first position and its length."""
    return torch.cat([torch.arange(first, first + size) for first, size in stretches])


# For two rows of 150 tokens: their positions, and whether they branch.
LAYOUTS = {
    "whole": (None, False),
    "documents": (
        torch.stack([counting((0, 5), (0, 1), (0, 2), (0, 56), (0, 86)), counting((0, 149), (0, 1))]),
        False,
    ),
    "trees": (
        torch.stack(
            [
                counting((0, 70), (2, 9), (0, 1), (1, 40), (1, 3), (0, 27)),
                counting((0, 90), (67, 20), (70, 1), (70, 5), (20, 34)),
            ]
        ),
        True,
    ),
}


def arguments_of(op, length=150, groups=2, heads=4, widths=(16, 8), decay=0.1):
    """In float64. The tensors come first."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    if op is causal_conv:
        return [draw(2, length, 12), draw(12, 4), draw(12), True]
    q, k = draw(2, length, groups, widths[0]), draw(2, length, groups, widths[0])
    v, log_decay = draw(2, length, heads, widths[1]), -decay * F.softplus(3 * draw(2, length, heads))
    if op is ssd_scan:
        return [v, F.softplus(draw(2, length, heads)), log_decay, k, q]
    return [q, k, v, log_decay, 2 * draw(2, length, heads).sigmoid(), widths[0] ** -0.5, True]


def narrowed(op, arguments, dtype, device="cpu"):
    """With the types that a step gives the op."""
    in_fp32 = {causal_conv: (), gated_delta_rule: (3,), ssd_scan: (1, 2)}[op]
    return [
        x.to(device, torch.float32 if index in in_fp32 else dtype) if torch.is_tensor(x) else x
        for index, x in enumerate(arguments)
    ]


def with_gradients(function, arguments, *boundaries):
    given = [x.clone().requires_grad_() if torch.is_tensor(x) else x for x in arguments]
    output = function(*given, *boundaries)
    weights = (torch.arange(output.numel()) ** 2 % 17 - 8).view(output.shape).to(output)
    gradients = torch.autograd.grad(output, [x for x in given if torch.is_tensor(x)], weights)
    return [x.detach().cpu().double() for x in (output, *gradients)]


def errors_of(op, arguments, layout):
    """Of the output and of each gradient, as a share of its length."""
    positions, has_branches = LAYOUTS[layout]
    exact = [x.cpu().double() if torch.is_tensor(x) else x for x in arguments]
    expected = with_gradients(PLAIN[op], exact, positions, has_branches)
    positions = None if positions is None else positions.to(arguments[0].device)
    found = with_gradients(lambda *args: kernels.run(op, *args), arguments, positions, has_branches)
    return [float((x - y).norm() / y.norm()) for x, y in zip(found, expected, strict=True)]


def assert_within(errors, tolerance):
    assert all(error < tolerance for error in errors), errors


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setitem(chunked.BLOCK, "cpu", 64)


@OPS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_op_and_its_gradients_are_the_plain_ones(op, layout, short_blocks):
    assert_within(errors_of(op, arguments_of(op), layout), 1e-12)


@SCANS
def test_a_sequence_of_several_blocks_is_exact_as_a_gpu_cuts_it(op, monkeypatch):
    monkeypatch.setitem(chunked.CHUNK, "cpu", chunked.CHUNK["cuda"])
    assert_within(errors_of(op, arguments_of(op, 300, groups=1, heads=1, decay=0.01), "whole"), 1e-12)


@SCANS
def test_strong_decays_lose_nothing_in_fp32(op):
    """Some tokens forget all, and their neighbours next to nothing. Differences of sums would round that."""
    arguments = narrowed(op, arguments_of(op), torch.float32)
    log_decay = arguments[3 if op is gated_delta_rule else 2]
    log_decay[:, ::7], log_decay[:, 3::50] = -3000, -torch.inf
    assert_within(errors_of(op, arguments, "documents"), 1e-6)


def test_equal_keys_that_are_written_in_full_stay_exact():
    """A run of one token, such as padding, takes the triangular system farthest from the identity."""
    arguments = narrowed(gated_delta_rule, arguments_of(gated_delta_rule, decay=1e-4), torch.float32)
    arguments[1][:, 20:], arguments[4][:] = arguments[1][:, 19:20], 1
    assert_within(errors_of(gated_delta_rule, arguments, "whole"), 1e-5)


@OPS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_cost_only_their_rounding(op, dtype):
    with torch.autocast("cpu", dtype):  # as under the eager engine
        errors = errors_of(op, narrowed(op, arguments_of(op), dtype), "documents")
    assert_within(errors, torch.finfo(dtype).eps)


@OPS
@pytest.mark.parametrize("length", [1, 2])
def test_a_sequence_may_be_shorter_than_a_chunk_or_a_window(op, length):
    arguments = arguments_of(op, length)
    found = with_gradients(lambda *args: kernels.run(op, *args), arguments, None, 0)
    torch.testing.assert_close(found, with_gradients(PLAIN[op], arguments, None, 0))


@pytest.mark.gpu
@OPS
@pytest.mark.parametrize("layout", ["documents", "trees"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpus_kernels_are_the_plain_ones(op, layout, dtype):
    """fla rounds the states and each chunk's matrices to 16 bits too."""
    arguments = narrowed(op, arguments_of(op, groups=1, heads=2, widths=(128, 64)), dtype, "cuda")
    errors = errors_of(op, arguments, layout)
    print(op, layout, dtype, errors)
    assert_within(errors, 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps)


def peak_bytes(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        results = function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes)), results


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("is_delta_rule", "groups", "heads", "widths"),
    [(True, 2, 2, (128, 128)), (True, 1, 2, (128, 128)), (False, 1, 8, (128, 64))],
    ids=["Qwen3.5-0.8B", "Qwen3.5-4B", "Nemotron-H"],
)
def test_a_plan_knows_the_memory_of_the_chunked_form(device, is_delta_rule, groups, heads, widths):
    """With the chunks and the blocks that `device` gets."""
    length = 2 * chunked.BLOCK[device]
    sizes = [(groups, widths[0]), (groups, widths[0]), (heads, widths[1]), *[(heads,)] * (1 + is_delta_rule)]
    inputs = [torch.zeros(1, length, *size) for size in sizes]
    call = {"inputs": inputs, "scale": 1.0, "trees": None, "form": "chunked", "device": device}
    shares = []
    for op in (kernels.scan, kernels.scan_backward):
        peak, results = peak_bytes(partial(op, **call))
        shares.append(sum(ScanCost(call).scratch_bytes()) / (peak - sum(x.nbytes for x in results)))
        call |= {"kept": results[1:], "gradient": results[0]}
    assert all(1 <= share < 1.25 for share in shares), shares
