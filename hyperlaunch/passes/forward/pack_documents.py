"""Keep attention inside each document of a packed sequence (Krell et al., 2021, arXiv:2107.02027).

    sdpa(q, k, v, is_causal=True)          attend(q, k, v, positions)
    sdpa(q, k, v, mask)                    sdpa(q, k, v, mask & same_document(positions))

Every other op must treat each position alone. A model that has one which may not, such as a convolution
that it masks by the positions, is run on made-up weights, and passes only if no value crosses documents.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis.document_leaks import (
    NotShown,
    ReadBuffer,
    affordable_length,
    check_stands_for,
    leaks,
)
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import op_name
from hyperlaunch.graph.ir.recorder import Recorder, rewrite
from hyperlaunch.graph.ir.step import StepGraph, label, named_arguments, where
from hyperlaunch.graph.lowering.attention import SDPA, same_document
from hyperlaunch.graph.sharding.mixing import ops_that_may_mix
from hyperlaunch.passes.base import GraphPass


class PackDocuments(GraphPass):
    name = "pack_documents"

    def __init__(self, fill: ReadBuffer | None = None) -> None:
        self._fill = fill

    def run(self, step: StepGraph) -> str:
        if not step.target.batch.packed:
            return "each sequence is one document"
        suspects = ops_that_may_mix(step)
        count = sum(node.target is SDPA for node in step.nodes())
        rewrite(step, _confine)
        effect = f"{count} attention ops stop at document boundaries"
        if not suspects:
            return effect
        self._refuse_leaks(step, suspects)
        return f"{effect}; a test run shows that {len(suspects)} other ops do too"

    def _refuse_leaks(self, step: StepGraph, suspects: list[Node]) -> None:
        first = f"{where(suspects[0])}: {op_name(suspects[0])}"
        try:
            if not leaks(_for_a_test_run(step), self._fill):
                return
        except NotShown as reason:
            raise InputError(
                f"{first} may mix packed documents, and a test run can't show that it does not: {reason}. "
                "Use data.pack=false."
            ) from reason
        other_lines = list(dict.fromkeys(label(node).source for node in suspects))[1:]
        others = f", or an op at {' or '.join(other_lines[:4])} would" if other_lines else ""
        raise InputError(
            f"{first} would mix packed documents{others}. Mask it by the positions, which restart at 0 in "
            "each document, or use data.pack=false."
        )


def _for_a_test_run(step: StepGraph) -> StepGraph:
    """The step itself, or where that is too large to run, the same model on a shorter sequence."""
    target, length = step.target, affordable_length(step)
    if length == target.batch.seq_len or step.capture_again is None:
        return step
    try:
        short = step.capture_again(replace(target, batch=replace(target.batch, seq_len=length)))
        rewrite(short, _confine)
    except InputError as error:
        raise NotShown(f"the model is too large to run as it is, and fails on {length} tokens") from error
    check_stands_for(short, step)
    return short


def _confine(recorder: Recorder, node: Node, args: Any, kwargs: Any) -> Any:
    if node.target is not SDPA:
        return recorder.run(node, args, kwargs)
    call, positions = named_arguments(SDPA, args, kwargs), recorder.feed("positions")
    q, k, v, mask = call["query"], call["key"], call["value"], call["attn_mask"]
    if any(x.dim() != 4 or (x.shape[0], x.shape[2]) != positions.shape for x in (q, k)):
        raise InputError(
            f"{where(node)}: this attention is not over [batch, heads, sequence, width], so packed documents "
            "can't be kept apart in it. Use data.pack=false."
        )
    if call["is_causal"]:
        return ops.attend(q, k, v, positions, None, 1, call["scale"])
    visible = same_document(positions, None)
    if mask is not None:
        visible = mask & visible if mask.dtype == torch.bool else mask.where(visible, -math.inf)
    return F.scaled_dot_product_attention(
        q, k, v, visible, scale=call["scale"], enable_gqa=call["enable_gqa"]
    )
