"""The one place that picks a recurrent op's kernel, and the graph's ops for a scan.

| kernel | serves |
|---|---|
| fla | a scan in 16 bits, on a GPU that has the feature `fla` |
| chunked | all other scans |
| tensor code | the convolution, and what comes ahead of a scan. Inductor fuses it. |
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperlaunch.graph.ir import recurrent_ops
from hyperlaunch.graph.ir.ops import define_kernel
from hyperlaunch.graph.lowering.recurrent import branches, chunked, fla_kernels
from hyperlaunch.graph.lowering.recurrent.convolution import convolve
from hyperlaunch.graph.lowering.recurrent.inputs import FORGET, ScanInputs
from hyperlaunch.machine.card import features_of
from hyperlaunch.nn.recurrent.plain import NORM_EPS

FORMS: dict[str, Any] = {"fla": fla_kernels, "chunked": chunked}


class ScanKernel(NamedTuple):
    form: str  # a key of FORMS
    device: str  # the kind that it is tuned for


def choose(op: Any, args: Any, device: str, has_fla: bool) -> ScanKernel:
    """For one of the two scans, with its arguments."""
    keys, values = (args[1], args[2]) if op is recurrent_ops.gated_delta_rule else (args[3], args[0])
    return ScanKernel("fla" if has_fla and fla_kernels.takes(keys, values) else "chunked", device)


def run(op: Any, *args: Any) -> Tensor:
    """What `op` gives for real tensors, so that autograd can follow it. `args` end with `has_branches`."""
    if op is recurrent_ops.causal_conv:
        return convolve(*args)
    *given, positions, has_branches = args
    device = args[0].device
    kernel = choose(op, args, device.type, device.type == "cuda" and "fla" in features_of(device))
    return SCANS[op](kernel, *given, positions.cpu() if has_branches else positions, has_branches)


# These two are targets of nodes, until `differentiate` records what they do. With branches, the positions
# are on the host.


def delta_rule(
    kernel: ScanKernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    scale: float,
    normalize: bool,
    positions: Tensor | None,
    has_branches: bool,
) -> Tensor:
    if normalize:
        q, k = _Normalize.apply(q), _Normalize.apply(k)
    return _scan(kernel, ScanInputs(q, k, v, log_decay, beta), scale, positions, has_branches)


def state_space_scan(
    kernel: ScanKernel,
    x: Tensor,
    dt: Tensor,
    log_decay: Tensor,
    b: Tensor,
    c: Tensor,
    positions: Tensor | None,
    has_branches: bool,
) -> Tensor:
    return _scan(
        kernel, ScanInputs(c, b, (x * dt[..., None]).to(x.dtype), log_decay), 1.0, positions, has_branches
    )


SCANS: dict[Any, Any] = {recurrent_ops.gated_delta_rule: delta_rule, recurrent_ops.ssd_scan: state_space_scan}


def _scan(
    kernel: ScanKernel, x: ScanInputs, scale: float, positions: Tensor | None, has_branches: bool
) -> Tensor:
    log_decay = x.log_decay.to(torch.promote_types(x.v.dtype, torch.float32))
    if positions is not None and not has_branches:
        log_decay = log_decay.masked_fill(positions[..., None] == 0, FORGET)
    inputs = [each.contiguous() for each in x._replace(log_decay=log_decay).tensors]
    return _Scan.apply((scale, positions if has_branches else None, *kernel), *inputs)


class _Normalize(torch.autograd.Function):
    """To a length of 1. Backward reads the result, which the scan keeps anyway."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        factor = (wide.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()
        unit = (wide * factor).to(x.dtype).contiguous()
        ctx.save_for_backward(unit, factor)
        return unit

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        unit, factor = ctx.saved_tensors
        along = (gradient.to(factor.dtype) * unit).sum(-1, keepdim=True)
        return ((gradient - along * unit) * factor).to(unit.dtype)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fixed: Any, *inputs: Tensor) -> Tensor:
        output, *kept = scan(inputs, *fixed)
        ctx.fixed, ctx.num_inputs = fixed, len(inputs)
        ctx.save_for_backward(*inputs, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        saved, count = ctx.saved_tensors, ctx.num_inputs
        return None, *scan_backward(saved[:count], *ctx.fixed, saved[count:], gradient.contiguous())


def _run_scan(
    inputs: list[Tensor], scale: float, trees: Tensor | None, form: str, device: str
) -> list[Tensor]:
    x = ScanInputs(*inputs)
    with torch.autocast(x.v.device.type, enabled=False):
        if trees is not None:
            return [branches.forward(FORMS[form], x, scale, device, trees)]
        output, kept, _ = FORMS[form].forward(x, scale, device)
    return [output, *kept]


def _run_backward(
    inputs: list[Tensor],
    scale: float,
    trees: Tensor | None,
    form: str,
    device: str,
    kept: list[Tensor],
    gradient: Tensor,
) -> list[Tensor]:
    x = ScanInputs(*inputs)
    with torch.autocast(x.v.device.type, enabled=False):
        if trees is not None:
            return branches.backward(FORMS[form], x, scale, device, trees, gradient).tensors
        return FORMS[form].backward(x, scale, device, kept, gradient)[0].tensors


def _empty_results(
    inputs: list[Tensor], scale: float, trees: Tensor | None, form: str, device: str
) -> list[Tensor]:
    x = ScanInputs(*inputs)
    return [x.v.new_empty(x.v.shape), *(FORMS[form].empty_kept(x, device) if trees is None else ())]


# `inputs` are the fields of ScanInputs, and `trees` the positions on the host if documents branch.
_SHARED = "Tensor[] inputs, float scale, Tensor? trees, str form, str device"
# The output, and then what backward needs.
scan = define_kernel("scan", f"({_SHARED}) -> Tensor[]", _run_scan, _empty_results)
scan_backward = define_kernel(
    "scan_backward",
    f"({_SHARED}, Tensor[] kept, Tensor gradient) -> Tensor[]",
    _run_backward,
    lambda inputs, *_: [x.new_empty(x.shape) for x in inputs],
)
