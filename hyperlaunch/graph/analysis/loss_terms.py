"""The terms of the loss in the forward graph: the cross entropy, and all others."""

from typing import Any

from torch.fx import Graph, Node

from hyperlaunch.graph.analysis.saved import trace_back
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input
from hyperlaunch.graph.ir.step import OBJECTIVE, label

CROSS_ENTROPIES = (ops.cross_entropy, ops.chunked_cross_entropy)


def is_whole_term(node: Node) -> bool:
    """A cross entropy that is only added to the loss. Its gradient is known without running backward."""
    return node.target in CROSS_ENTROPIES and [user.target for user in node.users] == [ops.add_loss]


def added_terms(graph: Graph) -> list[Node]:
    """The `add_loss` nodes of everything else."""
    sinks = graph.find_nodes(op="call_function", target=ops.add_loss)
    return [sink for sink in sinks if not is_whole_term(first_input(sink))]


def only_for_added_terms(graph: Graph) -> set[Node]:
    """The nodes that an added term needs, and that are no part of the model."""
    terms = added_terms(graph)
    if not terms:
        return set()
    ends = [node for node in graph.nodes if node.target in (*CROSS_ENTROPIES, ops.token_scores, ops.attend)]
    if any(label(term).module == OBJECTIVE for term in terms):  # its model need not end in logits
        ends += [node for node in graph.nodes if label(node).module != OBJECTIVE]
    model, _ = trace_back(ends, lambda _: True)
    return set(trace_back(terms, lambda _: True)[0]) - set(model)


def logits_of(graph: Graph) -> list[Node]:
    """All that are scored, until `chunk_loss` has fused them. A model's own come ahead of its teacher's."""
    found: list[Any] = []
    for node in graph.nodes:
        if node.target is ops.cross_entropy:
            found.append(node.args[0])
        elif node.target is ops.token_scores:
            found += [*node.args[0], *node.args[1]]
    return found


def without_gradient(graph: Graph) -> set[Node]:
    """Once the loss is lowered, the nodes that only its reported value needs. Backward never sees them."""
    losses = graph.find_nodes(op="call_function", target=ops.add_loss)
    seeds = graph.find_nodes(op="call_function", target=ops.backward_from)
    return set(trace_back(losses, lambda _: True)[0]) - set(trace_back(seeds, lambda _: True)[0])
