"""Split each layer's experts over `ep`, and write out how the tokens reach them.

    routed_experts(x, indices, w)          reduce_scatter(experts(all_gather(x), this rank's part of w))

The ranks along `ep` are data ranks for everything else, so no other op changes.
"""

import math
from collections import Counter
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from hyperlaunch.compat import tree_leaves
from hyperlaunch.config.schema.layout import check_experts
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input
from hyperlaunch.graph.ir.folded import num_alike
from hyperlaunch.graph.ir.op_table import Sharding, rule_of
from hyperlaunch.graph.ir.recorder import NodeExpander
from hyperlaunch.graph.ir.step import ExpertLayers, Split, StepGraph, state_name, value, where
from hyperlaunch.graph.lowering.experts.dispatch import Dispatch
from hyperlaunch.graph.lowering.experts.layer import Layer
from hyperlaunch.passes.base import GraphPass


class LowerExperts(GraphPass):
    name = "lower_experts"

    def run(self, step: StepGraph) -> str:
        target, mixtures = step.target, step.graph.find_nodes(op="call_function", target=ops.routed_experts)
        counts = [len(value(node.args[4][0])) for node in mixtures]
        check_experts(target.config, math.gcd(*counts), target.mesh.world_size)
        if not mixtures:
            return "the model has no routed experts"
        _split_weights(step, mixtures)
        expander, found = NodeExpander(step), Counter[ExpertLayers]()

        def lower(node: Node, x: Tensor, indices: Tensor, weights: Tensor, *rest: Any) -> Tensor:
            layer = Layer(len(indices), indices.shape[1], ops.experts_of(*rest), target)
            mode = layer.mode()
            layer.refuse_waits_in_a_cuda_graph(mode)
            schedule = layer.schedule(mode)
            kernel = "grouped" if schedule.is_grouped else "looped"
            found[
                ExpertLayers(
                    mode, kernel, layer.num_local, schedule.usual, schedule.most, layer.most_bytes(mode)
                )
            ] += num_alike(step, node)
            return Dispatch(expander, layer, mode, rest[-1])(x, indices, weights)

        for node in mixtures:
            expander.expand(node, partial(lower, node))
        step.expert_layers = dict(found)
        return ", ".join(f"{count} x {each.mode} with {each.kernel} matmuls" for each, count in found.items())


def _split_weights(step: StepGraph, mixtures: list[Node]) -> None:
    """Each rank along `ep` gets a run of whole experts."""
    size, paths = step.target.mesh.ep, {}
    for mixture in mixtures:
        for operand in filter(None, tree_leaves(mixture.args[3:6])):
            paths[operand] = mixture, _path_from_parameter(step, operand)
    readers = {*mixtures, *(node for _, path in paths.values() for node in path)}
    is_plain = partial(_is_read_only_by, readers)
    for mixture, path in paths.values():
        if size > 1 and not is_plain(path):
            raise InputError(
                f"{where(mixture)}: ep.size={size} splits the experts' parameters, so routed_experts must "
                "get them as they are, or transposed, and nothing else may read them. Do that, or use "
                "ep.size=1."
            )
    for node in dict.fromkeys(node for _, path in paths.values() if is_plain(path) for node in path):
        if name := state_name(node):
            spec = step.state[name]
            spec.splits, spec.of_experts = (Split(0, ("ep",)),), True
            node.meta["val"] = step.fake(spec.local_shape(step.target.mesh), value(node).dtype)
        else:
            node.meta["val"] = step.infer(node)
    for mixture in mixtures:
        _note_gate_and_up(step, mixture, paths)


def _note_gate_and_up(step: StepGraph, mixture: Node, paths: dict[Node, tuple[Node, list[Node]]]) -> None:
    """They are two matrices, unless their rows alternate or there is no gate."""
    arguments: Any = mixture.args[3:]
    path, activation = paths[arguments[0][0]][1], ops.experts_of(*arguments).activation
    if path and activation.has_gate and not activation.is_interleaved:
        half, is_turned = value(path[-1]).shape[1] // 2, not value(path[-1]).is_contiguous()
        step.state[path[0].meta["input"].name].sections = 2 if is_turned else 1, (half, half)


def _path_from_parameter(step: StepGraph, node: Node) -> list[Node]:
    """The parameter, and its casts and transposes of each expert up to `node`. Empty if there is none."""
    if name := state_name(node):
        return [node] if step.state[name].is_parameter and not step.state[name].splits else []
    if rule_of(node.target).sharding not in (Sharding.TRANSPOSE, Sharding.KEEP_DIMS):
        return []
    source = first_input(node)
    keeps_experts = value(node).stride(0) == value(source).stride(0) and len(value(node)) == len(
        value(source)
    )
    earlier = _path_from_parameter(step, source) if keeps_experts else []
    return earlier and [*earlier, node]


def _is_read_only_by(readers: set[Node], path: list[Node]) -> bool:
    return bool(path) and all(readers.issuperset(node.users) for node in path)
