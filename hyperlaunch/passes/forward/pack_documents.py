"""Keep attention and recurrent layers inside each packed document (Krell et al., 2021, arXiv:2107.02027).

    attend(q, k, v)          attend(q, k, v, positions)
    ssd_scan(x, ...)         ssd_scan(x, ..., positions)

Every other op must treat each position alone. A model that takes the positions may have one that does not,
such as a convolution that it masks by them. It is run on made-up weights, and passes if no value crosses
documents.
"""

from dataclasses import replace

from torch.fx import Node

from hyperlaunch.data.samples import SUBTREE_ENDS
from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis.document_leaks import (
    CannotPack,
    NotShown,
    ReadBuffer,
    affordable_length,
    check_stands_for,
    leaks,
)
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import op_name
from hyperlaunch.graph.ir.recurrent_ops import RECURRENT
from hyperlaunch.graph.ir.step import StepGraph, label, where
from hyperlaunch.graph.sharding.mixing import confine_to_documents
from hyperlaunch.passes.base import GraphPass


class CannotBranch(InputError):
    """Unless the recipe asks for trees, the launcher does without them for this `reason`."""

    def __init__(self, op: str, is_for_pairs: bool) -> None:
        self.reason = f"{op} may carry values from one branch of a tree to another."
        way_out = "Or use data.share_prefixes=false."
        if is_for_pairs:
            self.reason = (
                f"{op} may carry values from one answer of a pair to the other, which objective=dpo puts "
                "into one sequence."
            )
            way_out = "Or use engine=eager, which runs each answer by itself."
        super().__init__(
            f"{self.reason} Use a model that mixes tokens only by causal attention and hyperlaunch's "
            f"recurrent layers, and whose masks and biases follow from positions that it counts itself. "
            f"{way_out}"
        )


class PackDocuments(GraphPass):
    name = "pack_documents"

    def __init__(self, fill: ReadBuffer | None = None) -> None:
        self._fill = fill

    def run(self, step: StepGraph) -> str:
        if not step.target.batch.packed:
            return "each sequence is one document"
        suspects = confine_to_documents(step)
        count = sum(node.target is ops.attend for node in step.nodes())
        num_recurrent = sum(node.target in RECURRENT for node in step.nodes())
        recurrent = f" and {num_recurrent} ops of recurrent layers" if num_recurrent else ""
        effect = f"{count} attention ops{recurrent} stop at document boundaries"
        if not suspects:
            return effect
        self._refuse_leaks(step, suspects)
        return f"{effect}; a test run shows that {len(suspects)} other ops do too"

    def _refuse_leaks(self, step: StepGraph, suspects: list[Node]) -> None:
        first = f"{where(suspects[0])}: {op_name(suspects[0])}"
        if SUBTREE_ENDS in step.inputs:
            raise CannotBranch(first, is_for_pairs="pairs" in step.inputs)
        if not step.takes_positions:
            raise CannotPack(
                f"{first} may mix packed documents, and the model takes no `positions` by which to start "
                "anew in each. In a model of your own, add that argument and mask the op by it, or call "
                "hyperlaunch's recurrent layers."
            )
        try:
            if not leaks(_for_a_test_run(step), self._fill):
                return
        except NotShown as reason:
            raise CannotPack(
                f"{first} may mix packed documents, and a test run can't show that it does not: {reason}."
            ) from reason
        other_lines = list(dict.fromkeys(label(node).source for node in suspects))[1:]
        others = f", or an op at {' or '.join(other_lines[:4])} would" if other_lines else ""
        raise CannotPack(
            f"{first} would mix packed documents{others}. Mask it by the positions, which restart at 0 in "
            "each document."
        )


def _for_a_test_run(step: StepGraph) -> StepGraph:
    """The step itself, or where that is too large to run, the same model on a shorter sequence."""
    target, length = step.target, affordable_length(step)
    if length == target.batch.seq_len or step.capture_again is None:
        return step
    try:
        short = step.capture_again(replace(target, batch=replace(target.batch, seq_len=length)))
        confine_to_documents(short)
    except InputError as error:
        raise NotShown(f"the model is too large to run as it is, and fails on {length} tokens") from error
    check_stands_for(short, step)
    return short
