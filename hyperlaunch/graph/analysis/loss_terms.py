"""The terms of the loss in the forward graph: the cross entropy, and those that passes add."""

from torch.fx import Graph, Node

from hyperlaunch.graph.analysis.saved import trace_back
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input

CROSS_ENTROPIES = (ops.cross_entropy, ops.chunked_cross_entropy)


def is_whole_term(node: Node) -> bool:
    """A cross entropy that is only added to the loss. Its gradient is known without running backward."""
    return node.target in CROSS_ENTROPIES and [user.target for user in node.users] == [ops.add_loss]


def added_terms(graph: Graph) -> list[Node]:
    """The `add_loss` nodes of everything else."""
    sinks = graph.find_nodes(op="call_function", target=ops.add_loss)
    return [sink for sink in sinks if not is_whole_term(first_input(sink))]


def only_for_added_terms(graph: Graph) -> set[Node]:
    """The nodes that an added term needs, and no cross entropy does."""
    terms = added_terms(graph)
    if not terms:
        return set()
    model, _ = trace_back((node for node in graph.nodes if node.target in CROSS_ENTROPIES), lambda _: True)
    return set(trace_back(terms, lambda _: True)[0]) - set(model)


def without_gradient(graph: Graph) -> set[Node]:
    """Once the loss is lowered, the nodes that only its reported value needs. Backward never sees them."""
    losses = graph.find_nodes(op="call_function", target=ops.add_loss)
    seeds = graph.find_nodes(op="call_function", target=ops.backward_from)
    return set(trace_back(losses, lambda _: True)[0]) - set(trace_back(seeds, lambda _: True)[0])
