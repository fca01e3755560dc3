"""Shard the plan's matrices over `tp`, and the sequence between them.

    h = linear(norm(x), column)          h = linear(all_gather(norm(x's rows)), column's rows)
    y = x + linear(h, row)               y = x's rows + reduce_scatter(linear(h, row's columns))
    loss(linear(y, vocabulary))          loss over each rank's logits; three numbers a token are reduced

A model that mixes positions between the matrices keeps the sequence whole, and all-reduces instead.

Columns and rows are Megatron's (Shoeybi et al., 2019, arXiv:1909.08053), and the sharded sequence between
them is sequence parallelism (Korthikanti et al., 2022, arXiv:2205.05198).
"""

from collections.abc import Mapping

from hyperlaunch.graph.ir.step import StepGraph
from hyperlaunch.graph.sharding.matrices import MatrixSharder, SequenceNeeded
from hyperlaunch.graph.sharding.parallel_plan import apply_plan
from hyperlaunch.passes.base import GraphPass


class TensorParallel(GraphPass):
    name = "tensor_parallel"

    def __init__(self, plan: Mapping[str, str]) -> None:
        self.plan = plan

    def run(self, step: StepGraph) -> str:
        apply_plan(step, self.plan)
        graph = step.graph
        sharder = MatrixSharder(step, split_sequence=True)
        try:
            sharder.run()
            between = "the sequence is sharded between them"
        except SequenceNeeded as reason:
            step.graphs = [graph]
            sharder = MatrixSharder(step, split_sequence=False)
            sharder.run()
            between = f"the sequence stays whole, since {reason}"
        count = sum("tp" in spec.split_axes for spec in step.state.values())
        return "; ".join([f"{count} parameters sharded", between, *sharder.gathered_for])
