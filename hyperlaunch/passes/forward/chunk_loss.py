"""Fuse the output layer into the loss, so that all the logits never exist at once.

    cross_entropy(linear(h, w), labels)          chunked_cross_entropy(h, w, labels, num_chunks)

A bias, a scale and a soft cap between the two go into the fused op as well.

On a GPU it also pads the vocabulary, since a matmul with unaligned rows misses the fast kernels.

Computing each chunk's gradient at once follows Liger's fused loss (Hsu et al., 2024, arXiv:2410.10989).
"""

import math
from typing import Any, cast

import torch
from torch.fx import Node

from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input, op_name, remove_dead
from hyperlaunch.graph.ir.step import Label, StepGraph, Target, label, value, where
from hyperlaunch.passes.base import GraphPass

_DEFAULT_MB = {"cpu": 64, "cuda": 1024}
_ALIGNMENT = 8  # elements of bf16 in 16 bytes
_PADDED_TO = 64
aten = torch.ops.aten


class ChunkLoss(GraphPass):
    name = "chunk_loss"

    def run(self, step: StepGraph) -> str:
        (loss,) = step.graph.find_nodes(op="call_function", target=ops.cross_entropy)
        asked = step.target.config.loss.chunk_mb
        logits = first_input(loss)
        size_mb = 4 * value(logits).numel() / 2**20
        num_chunks = math.ceil(size_mb / (asked or _DEFAULT_MB[step.target.hardware.device]))
        needs_padding = _needs_padding(loss, step.target)
        if num_chunks == 1 and not needs_padding:
            return f"the logits' {size_mb:.1f} MiB fit in one chunk"
        logits, gain, cap = _before_the_cap(logits)
        if logits.target is not aten.linear.default or len(logits.users) > 1:
            reason = (
                f"the logits come from {op_name(logits)} at {where(logits)}, "
                "not from a linear layer with at most a scale and a soft cap"
            )
            if asked and num_chunks > 1:
                raise InputError(f"loss.chunk_mb={asked:g} can't be kept: {reason}. Use loss.chunk_mb=null.")
            return f"not chunked: {reason}"
        (hidden, weight, bias), (labels, columns, share) = (*logits.args, None)[:3], loss.args[1:]
        if needs_padding:
            weight, bias, columns = _padded(step, loss, (weight, bias, columns), label(logits))
        arguments = (hidden, weight, bias, labels, columns, share, num_chunks, gain, cap)
        loss.replace_all_uses_with(step.insert(loss, ops.chunked_cross_entropy, *arguments, at=label(logits)))
        remove_dead(step.graph)
        return f"{size_mb:.0f} MiB of logits in {num_chunks} chunks"


def _needs_padding(loss: Node, target: Target) -> bool:
    # Naming the columns says that the ranks along tp share them out, which must then be so.
    may_name_columns = loss.args[2] is not None or target.mesh.tp == 1
    is_unaligned = value(first_input(loss)).shape[-1] % _ALIGNMENT > 0
    return target.hardware.device == "cuda" and is_unaligned and may_name_columns


def _padded(step: StepGraph, before: Node, layer: Any, at: Label) -> tuple[Node, Node | None, Node]:
    """The weight and bias of `layer` with zeros added, and its columns with -1 for each of those."""
    weight, bias, columns = layer
    size = len(value(weight))
    padding = -size % _PADDED_TO
    if columns is None:
        columns = step.insert(before, aten.arange.default, size, at=at, device=step.target.device)
    return (
        step.insert(before, aten.constant_pad_nd.default, weight, [0, 0, 0, padding], at=at),
        bias and step.insert(before, aten.constant_pad_nd.default, bias, [0, padding], at=at),
        step.insert(before, aten.constant_pad_nd.default, columns, [0, padding], -1, at=at),
    )


def _before_the_cap(logits: Node) -> tuple[Node, float, float | None]:
    """x, gain and cap, where the logits are `gain * x` or `cap * tanh(gain * x)`, plus any constant."""
    gain, cap = 1.0, None
    while len(logits.users) == 1:
        name, number = op_name(logits), logits.args[-1] if logits.args else None
        takes_a_number = len(logits.args) == 2 and isinstance(number, int | float) and not logits.kwargs
        if name in ("mul", "div") and takes_a_number and number:
            gain *= cast(float, number) ** (1 if name == "mul" else -1)
        elif name in ("tanh", "sigmoid") and cap is None:
            half = 0.5 if name == "sigmoid" else 1.0  # sigmoid(x) = tanh(x / 2) / 2 + 1 / 2
            cap, gain = gain * half, half
        elif not _keeps_values(logits):
            break
        logits = first_input(logits)
    return logits, gain, cap


def _keeps_values(node: Node) -> bool:
    """A cast that loses nothing, or a reshape to the same shape."""
    if op_name(node) not in ("to", "reshape", "contiguous", "alias") or len(node.users) > 1:
        return False
    before, after = value(first_input(node)), value(node)
    return before.shape == after.shape and after.dtype in (before.dtype, torch.float32)
