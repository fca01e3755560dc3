"""Hold the experts' kernels against the formula, with NaN in all memory that they leave unwritten."""

from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from hyperlaunch.graph.lowering.experts.kernel_ops import local_experts
from hyperlaunch.graph.lowering.experts.mlp import Schedule
from hyperlaunch.nn.experts.routed import Activation, Experts
from tests.experts.mixtures import dense_formula

TOKENS, LOCAL, CHOICES, WIDTH, HIDDEN = 12, 3, 2, 24, 16
FORMS = {
    "swiglu": (Activation(), False, False),
    "gelu with adapters": (Activation(is_gelu=True), True, False),
    "gpt-oss": (Activation(False, 1.702, 0.7, 1.0, True), False, True),
    "no gate, with adapters": (Activation(has_gate=False), True, False),
}
ROUTINGS = ("even", "all to one", "all here", "none here", "one idle")


def indices_of(routing):
    """An expert from LOCAL up lies on another rank."""
    pool = {
        "even": range(6),
        "all to one": [1, 5],
        "all here": range(3),
        "none here": [3, 4],
        "one idle": [0, 2, 4],
    }
    experts = torch.tensor(pool[routing])
    return torch.stack([experts[torch.randperm(len(experts))[:CHOICES]] for _ in range(TOKENS)])


def spoiling(grouped_mm):
    def spoiled(left, right, offs):
        result = grouped_mm(left, right, offs=offs)
        if result.dim() == 2:
            result[offs[-1] :] = torch.nan
        else:
            result[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
        return result

    return spoiled


def check(form, routing, is_grouped, in_triton, dtype=torch.float32, by_torch=False, host_reads=False):
    torch.manual_seed(0)
    activation, has_lora, is_like_oss = FORMS[form]

    def draw(*shape):
        return (0.3 * torch.randn(shape)).to(dtype).float().requires_grad_()

    def projection(outputs, inputs):
        weight = draw(LOCAL, inputs, outputs).mT if is_like_oss else draw(LOCAL, outputs, inputs)
        return [weight, *([draw(LOCAL, 8, inputs), draw(LOCAL, outputs, 8)] if has_lora else [])]

    bias = draw(LOCAL, 2 * HIDDEN) if is_like_oss else None
    first = projection(activation.num_parts * HIDDEN, WIDTH)
    experts = Experts(first, projection(WIDTH, HIDDEN), bias, activation, 0.5)
    x, weights, indices = draw(TOKENS, WIDTH), draw(TOKENS, CHOICES), indices_of(routing)
    leaves = [x, weights, *experts.gate_up, *experts.down, *[bias] * is_like_oss]
    expected, gradient = dense_formula(x, indices, weights, experts), torch.randn(TOKENS, WIDTH)
    expected_gradients = torch.autograd.grad(expected, leaves, gradient)

    order = indices.clamp(max=LOCAL).flatten().argsort(stable=True)
    ends = torch.bincount(indices.flatten(), minlength=LOCAL)[:LOCAL].cumsum(0).int()
    host_ends = ends.cpu() if host_reads or not is_grouped else None
    rows = order // CHOICES, order.argsort().view(TOKENS, CHOICES), ends, host_ends
    schedule = Schedule(12, 14, TOKENS * CHOICES, 6, is_grouped, in_triton, by_torch)
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills new tensors with NaN
    try:
        with patch.object(F, "grouped_mm", spoiling(F.grouped_mm)):
            form = [*map(float, activation), 0.5]
            given, *matrices = tree_map_only(torch.Tensor, lambda each: each.to(dtype), (x, *experts[:3]))
            found = local_experts(given, weights.flatten()[order], rows, *matrices, form, schedule).float()
            gradients = torch.autograd.grad(found, leaves, gradient)
    finally:
        torch.use_deterministic_algorithms(False)
    for ours, theirs in zip([found, *gradients], [expected, *expected_gradients], strict=True):
        if dtype == torch.float32:
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
        else:  # Rounding moves some features across a clamp, where the gradient jumps.
            assert (ours - theirs).norm() <= (0.2 if is_like_oss else 0.02) * theirs.norm()


def check_in_triton():
    """It needs a build of torch that has Triton, and TRITON_INTERPRET=1."""
    for form in FORMS:
        for routing in ROUTINGS:
            check(form, routing, is_grouped=True, in_triton=True, host_reads=routing == "even")
        check(form, "one idle", is_grouped=True, in_triton=True, by_torch=True)
        check(form, "all here", is_grouped=False, in_triton=True)
    check_grouped_matmuls(torch.float32)


def check_grouped_matmuls(dtype):
    """At sizes that need several tiles, and fill none."""
    from hyperlaunch.graph.lowering.experts import triton_matmuls

    torch.manual_seed(0)
    counts = [0, 150, 1, 0, 300]
    ends, used = torch.tensor(counts).cumsum(0).int(), sum(counts)
    rows, gradient = torch.randn(500, 70).to(dtype), torch.randn(500, 300).to(dtype)
    rows[used:], gradient[used:], weight = torch.nan, torch.nan, torch.randn(5, 300, 70).to(dtype)
    xs, gradients = (x[:used].float().split(counts) for x in (rows, gradient))
    outputs = torch.cat([x @ w.float().T for x, w in zip(xs, weight, strict=True)])
    of_rows = torch.cat([g @ w.float() for g, w in zip(gradients, weight, strict=True)])
    of_weight = torch.stack([g.T @ x for g, x in zip(gradients, xs, strict=True)])
    for found, expected in (
        (triton_matmuls.linear(rows, weight, ends)[:used], outputs),
        (triton_matmuls.linear(gradient, weight.mT, ends)[:used], of_rows),
        (triton_matmuls.add_outer(None, gradient, rows, ends), of_weight),
        (triton_matmuls.add_outer(weight.clone(), gradient, rows, ends), of_weight + weight),
    ):
        assert (found - expected).norm() <= max(torch.finfo(dtype).eps, 1e-6) * expected.norm()
