"""The graph's ops for a rank's experts, and their gradient.

Forward is two ops, so that recomputation repeats only the first: backward does not read the output.
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.graph.ir.ops import define_kernel, experts_of
from hyperlaunch.graph.lowering.experts.mlp import ExpertsMlp, Schedule, Sorted, is_stored_transposed

_SHARED = (
    "Tensor x, Tensor sources, Tensor places, Tensor ends, Tensor? host_ends, Tensor[] gate_up, "
    "Tensor[] down, Tensor? bias, float[] form, int[] schedule"
)
_NUM_SHARED = _SHARED.count(",") + 1


def _run_by(method: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        mlp = ExpertsMlp(args[0], Sorted(*args[1:5]), experts_of(*args[5:9]), Schedule(*args[9]))
        return method(mlp, *args[_NUM_SHARED:])

    return run


def _empty_features(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty((Schedule(*args[8]).kept, args[4][0].shape[1]))


def _empty_gradients(x: Tensor, *args: Any) -> list[Tensor]:
    gate_up, down, bias, _, _, _, _, scales, learns = args[4:]
    learned = [each for each, is_learned in zip([*gate_up, *down, bias], learns, strict=False) if is_learned]
    return [
        each.new_empty(each.mT.shape).mT if is_stored_transposed(each) else each.new_empty(each.shape)
        for each in (x, scales, *learned)
    ]


experts_features = define_kernel(
    "experts_features", f"({_SHARED}) -> Tensor", _run_by(ExpertsMlp.features), _empty_features
)
experts_output = define_kernel(
    "experts_output",
    f"({_SHARED}, Tensor kept, Tensor scales) -> Tensor",
    _run_by(ExpertsMlp.output),
    lambda x, *_: x.new_empty(x.shape),
)
experts_backward = define_kernel(
    "experts_backward",
    f"({_SHARED}, Tensor gradient, Tensor kept, Tensor scales, bool[] learns) -> Tensor[]",
    _run_by(ExpertsMlp.backward),
    _empty_gradients,
)
KERNELS = (experts_features, experts_output, experts_backward)


def local_experts(
    x: Tensor,
    scales: Tensor,
    order: Sequence[Tensor | None],
    gate_up: list[Tensor],
    down: list[Tensor],
    bias: Tensor | None,
    form: list[float],
    schedule: Schedule,
) -> Tensor:
    """The target of a node, until `differentiate` records what it does. `scales` are the rows' weights."""
    fixed = len(gate_up), list(form), [int(each) for each in astuple(schedule)]
    return _LocalExperts.apply(fixed, x, scales, *order, *gate_up, *down, bias)


class _LocalExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fixed: Any, x: Tensor, scales: Tensor, *rest: Any) -> Tensor:
        shared = _shared(fixed, x, rest)
        kept = experts_features(*shared[:6], shared[6][:1], *shared[7:])
        ctx.fixed = fixed
        ctx.save_for_backward(kept, x, scales, *rest)
        return experts_output(*shared, kept, scales)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        (kept, x, scales, *rest), learns = ctx.saved_tensors, list(ctx.needs_input_grad[7:])
        of_x, of_scales, *learned = experts_backward(
            *_shared(ctx.fixed, x, rest), gradient, kept, scales, learns
        )
        return None, of_x, of_scales, *[None] * 4, *(learned.pop(0) if each else None for each in learns)


def _shared(fixed: Any, x: Tensor, rest: Sequence[Any]) -> tuple[Any, ...]:
    (num_gate_up, form, schedule), weights = fixed, list(rest[4:-1])
    return x, *rest[:4], weights[:num_gate_up], weights[num_gate_up:], rest[-1], form, schedule


def scratch_bytes(target: Any, call: dict[str, Any]) -> list[int]:
    """The blocks that one of KERNELS holds at its fullest, beside its results."""
    schedule, (_, width, hidden), itemsize = (
        Schedule(*call["schedule"]),
        call["down"][0].shape,
        call["x"].itemsize,
    )
    features = call["gate_up"][0].shape[1]
    has_more, has_lora = schedule.most > schedule.kept, len(call["gate_up"]) + len(call["down"]) > 2
    num_rows = max(stop - start for start, stop in schedule.windows(schedule.most))
    if target is experts_features:
        num_rows, widths = schedule.windows(schedule.most)[0][1], [width, *[features] * has_lora]
    elif target is experts_output:
        widths = [hidden, width, *[width] * has_lora, *[hidden] * (has_more and not has_lora)]
    else:
        # torch's ops hold the activation's parts too.
        widths = [width, hidden, features, *[features] * has_more, *[hidden] * 3 * (not schedule.in_triton)]
    return [num_rows * each * itemsize for each in widths]


def traffic_and_calls(target: Any, call: dict[str, Any]) -> tuple[int, int]:
    """Under even routing: the bytes that one of KERNELS moves outside its matmuls, and its launches."""
    schedule, x, (num_experts, width, hidden) = Schedule(*call["schedule"]), call["x"], call["down"][0].shape
    features = call["gate_up"][0].shape[1]
    widths, num_products = {
        experts_features: (2 * width, 1),
        experts_output: (features + hidden + width, 1),
        experts_backward: (5 * width + 2 * features + 2 * hidden, 4),
    }[target]
    traffic = schedule.usual * widths * x.itemsize + x.nbytes * (target is not experts_features)
    num_windows = len(schedule.windows(schedule.most if call["host_ends"] is None else schedule.usual))
    if not schedule.in_triton:  # torch's ops pass over the rows several times, and a core waits for weights
        traffic = 2 * traffic + num_products * call["gate_up"][0].nbytes * 3 // 4
    return traffic, num_products * (3 * num_windows + 2 * num_experts * (not schedule.is_grouped))
