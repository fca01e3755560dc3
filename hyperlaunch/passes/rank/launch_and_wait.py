"""Split each collective into its start and its end, which later passes move apart.

y = all_gather(x)          h = launch(all_gather, [x]); y = wait(h)[0]
"""

from dataclasses import replace
from operator import getitem

from torch.fx import Node

from hyperlaunch.config.collectives import AllGather, Collective
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input
from hyperlaunch.graph.ir.step import Label, StepGraph, label, value
from hyperlaunch.passes.base import GraphPass


class LaunchAndWait(GraphPass):
    name = "launch_and_wait"
    requires = ("fsdp",)

    def run(self, step: StepGraph) -> str:
        collectives = [node for node in step.nodes() if node.target in ops.COLLECTIVES]
        for node in collectives:
            collective = replace(ops.collective_of(node), of_state=label(node).of_state)
            if isinstance(collective, AllGather):  # so that gathers with and without a cast share buckets
                collective = replace(collective, dtype=value(node).dtype)
            start(collective, [first_input(node)], [node], node, label(node), *ops.tables_of(node))
        return f"{len(collectives)} collectives"


def start(
    collective: Collective, inputs: list[Node], results: list[Node], before: Node, at: Label, *tables: Node
) -> None:
    """Put a launch and its wait in front of `before`, in place of the nodes `results`."""
    graph, values = before.graph, tuple(map(value, results))
    with graph.inserting_before(before):
        launch = graph.call_function(ops.launch, (collective, inputs, *tables))  # type: ignore[arg-type]
        wait = graph.call_function(ops.wait, (launch,))
        items = [graph.call_function(getitem, (wait, index)) for index in range(len(results))]
    for node in (launch, wait):
        node.meta.update(val=values, label=at)
    for item, result in zip(items, results, strict=True):
        item.meta.update(val=value(result), label=at)
        result.replace_all_uses_with(item)
        graph.erase_node(result)
