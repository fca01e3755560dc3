"""Fuse the output layer into the loss, so that all the logits never exist at once.

    cross_entropy(linear(h, w), labels)          chunked_cross_entropy(h, w, labels, num_chunks)
    token_scores([linear(h, w)], labels)         token_scores([h, w], labels, num_chunks)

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
from hyperlaunch.graph.ir.step import CompileSpec, Label, StepGraph, label, named_arguments, value, where
from hyperlaunch.passes.base import GraphPass

_DEFAULT_MB = {"cpu": 64, "cuda": 1024}
_ALIGNMENT = 8  # elements of bf16 in 16 bytes
_PADDED_TO = 64
aten = torch.ops.aten


class ChunkLoss(GraphPass):
    name = "chunk_loss"

    def run(self, step: StepGraph) -> str:
        losses = [node for node in step.nodes() if node.target in (ops.cross_entropy, ops.token_scores)]
        effects = [_fuse(step, loss) for loss in losses]
        if not losses and (asked := step.target.config.loss.chunk_mb):
            raise InputError(
                f"loss.chunk_mb={asked:g} has no effect: the objective calls no token_logprobs. Remove it."
            )
        remove_dead(step.graph)
        return "; ".join(effects) or "the objective scores no logits"


def _fuse(step: StepGraph, loss: Node) -> str:
    call = named_arguments(loss.target, loss.args, loss.kwargs)
    sides = [call["logits"]] if "logits" in call else [*call["own"], *call["teacher"]]
    asked, columns = step.target.config.loss.chunk_mb, call["columns"]
    size_mb = 4 * len(sides) * value(sides[0]).numel() / 2**20
    num_chunks = math.ceil(size_mb / (asked or _DEFAULT_MB[step.target.hardware.device]))
    needs_padding = _needs_padding(sides[0], columns, step.target)
    if num_chunks == 1 and not needs_padding:
        return f"the logits' {size_mb:.1f} MiB fit in one chunk"
    layers, forms = [], []
    for side in sides:
        logits, *form = _before_the_cap(side)
        if logits.target is not aten.linear.default or len(logits.users) > 1:
            reason = (
                f"the logits come from {op_name(logits)} at {where(logits)}, "
                "not from a linear layer with at most a scale and a soft cap, which nothing else reads"
            )
            if asked and num_chunks > 1:
                raise InputError(f"loss.chunk_mb={asked:g} can't be kept: {reason}. Use loss.chunk_mb=null.")
            return f"not chunked: {reason}"
        layers.append(logits)
        forms += form
    # The loss may have been asked for after a later call of the model.
    at, operands = label(layers[0]) if label(layers[0]).unit == label(loss).unit else label(loss), []
    for layer in layers:
        hidden, weight, bias = (*layer.args, None)[:3]
        if needs_padding:
            weight, bias, columns = _padded(step, loss, (weight, bias, call["columns"]), at)
        operands.append([hidden, weight, bias])
    if loss.target is ops.cross_entropy:
        rest = call["labels"], columns, call["share"], num_chunks, forms[0], forms[1] or None
        fused = step.insert(loss, ops.chunked_cross_entropy, *operands[0], *rest, at=at)
    else:
        own, teacher, *_ = ([x for x in each if x is not None] for each in (*operands, []))
        options = call["labels"], columns, call["kinds"], call["temperature"], forms, num_chunks
        fused = step.insert(loss, ops.token_scores, own, teacher, *options, at=at)
    loss.replace_all_uses_with(fused)
    return f"{size_mb:.0f} MiB of logits in {num_chunks} chunks"


def _needs_padding(logits: Node, columns: Node | None, target: CompileSpec) -> bool:
    # Naming the columns says that the ranks along tp share them out, which must then be so.
    may_name_columns = columns is not None or target.mesh.tp == 1
    is_unaligned = value(logits).shape[-1] % _ALIGNMENT > 0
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


def _before_the_cap(logits: Node) -> tuple[Node, float, float, float]:
    """x, gain, cap and offset: the logits are `cap * tanh(gain * x) + offset`, or `gain * x` for cap 0."""
    gain, cap, offset = 1.0, 0.0, 0.0
    while len(logits.users) == 1:
        name, number = op_name(logits), logits.args[-1] if logits.args else None
        takes_a_number = len(logits.args) == 2 and isinstance(number, int | float) and not logits.kwargs
        if name in ("mul", "div") and takes_a_number and number:
            gain *= cast(float, number) ** (1 if name == "mul" else -1)
        elif name in ("tanh", "sigmoid") and not cap:
            half = 0.5 if name == "sigmoid" else 1.0  # sigmoid(x) = tanh(x / 2) / 2 + 1 / 2
            cap, gain, offset = gain * half, half, gain * (1 - half)
        elif not _keeps_values(logits):
            break
        logits = first_input(logits)
    return logits, gain, cap, offset


def _keeps_values(node: Node) -> bool:
    """A cast that loses nothing, or a reshape to the same shape."""
    if op_name(node) not in ("to", "reshape", "contiguous", "alias") or len(node.users) > 1:
        return False
    before, after = value(first_input(node)), value(node)
    return before.shape == after.shape and after.dtype in (before.dtype, torch.float32)
