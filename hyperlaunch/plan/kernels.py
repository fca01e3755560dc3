"""The time and the passing memory of one op, or of a region once Inductor has fused it.

In a region, a pointwise result exists only if it leaves the region or a library kernel reads it. The others
are computed again inside each kernel that needs them.
"""

import math
from dataclasses import dataclass
from operator import getitem

from torch.fx import Node

from hyperlaunch.graph import ops
from hyperlaunch.graph.cost import arithmetic_seconds
from hyperlaunch.graph.effects import Effect, base, effect, is_attention, is_heavy, is_pointwise, op_name
from hyperlaunch.graph.regions import Region
from hyperlaunch.graph.step import Target, named_arguments, num_bytes, tensors, value

_LOOKUPS = {"embedding", "index_select", "gather", "index", "take_rows", "own_rows"}
_FACTORIES = {"arange", "full", "zeros", "ones", "scalar_tensor", "new_zeros", "zeros_like", "ones_like"}
_FUSED = {*_LOOKUPS, *_FACTORIES, "constant_pad_nd", "slice_backward", "select_backward", "silu_backward"}
_SPARE_ROWS = 128  # that flash attention adds to the queries' gradient, for each segment of variable length


@dataclass(frozen=True)
class Work:
    seconds: float
    passing_bytes: int = 0  # the most that exists meanwhile, beyond the inputs and the results


class Kernels:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._on_gpu = target.hardware.device == "cuda"
        self._op_s = 0.0 if target.config.inductor.cuda_graphs else 1e-6 * target.hardware.op_us
        self._known: dict[Node | Region, Work] = {}

    def work(self, node: Node) -> Work:
        key = node.args[0] if node.target is ops.region else node
        assert isinstance(key, Node | Region)
        if key not in self._known:
            self._known[key] = self._region(key) if isinstance(key, Region) else self._eager(node)
        return self._known[key]

    def seconds(self, arithmetic_s: float, traffic: float, num_calls: int = 1) -> float:
        """A GPU computes, moves memory and takes its next order at once. A core does one after the other."""
        times = (
            arithmetic_s,
            traffic / (1e9 * self._target.hardware.memory_gb_per_s),
            num_calls * self._op_s,
        )
        return max(times) if self._on_gpu else sum(times)

    def _eager(self, node: Node) -> Work:
        if effect(node) not in (Effect.PURE, Effect.RANDOM, Effect.ACCUMULATE) or node.target is getitem:
            return Work(0.0 if self._on_gpu else self._op_s / 2)
        traffic, passing = num_bytes(node) + sum(map(_read_bytes, node.all_input_nodes)), self._scratch(node)
        if op_name(node) in _LOOKUPS:
            traffic = 2 * num_bytes(node)
        elif node.target is ops.add_rows:
            traffic = 3 * num_bytes(node.all_input_nodes[-1])
        elif node.target is ops.accumulate:  # the first micro-batch adds nothing
            traffic = int(3 * num_bytes(node) * (1 - 1 / self._target.num_micro_batches))
        elif op_name(node) == "logsumexp":
            passing = num_bytes(node.all_input_nodes[0])
            traffic += 6 * passing
        return Work(self.seconds(arithmetic_seconds(node, self._target), traffic), passing)

    def _scratch(self, node: Node) -> int:
        """Flash attention's backward sums the queries' gradient in fp32, and the keys' for every head."""
        if self._on_gpu and is_attention(node) and "backward" in op_name(node):
            queries = value(node.all_input_nodes[0])
            ends = named_arguments(node.target, node.args, node.kwargs).get("cum_seq_q")
            num_spare = 0 if ends is None else _SPARE_ROWS * (len(value(ends)) - 1)
            return queries.numel() * (4 + 2 * queries.itemsize) + 4 * num_spare * math.prod(queries.shape[1:])
        return 0

    def _region(self, region: Region) -> Work:
        results = {base(node) for node in region.graph.output_node().all_input_nodes}
        kernels = _fuse(region, results)
        last_reader = {source: node for node, reads in kernels.items() for source in (node, *reads)}
        seconds = self.seconds(0, 0, 4 + len(region.graph.find_nodes(op="placeholder")) // 4)
        held = most = 0
        for node, reads in kernels.items():
            dead = [x for x in (*reads, node) if last_reader[x] is node and x in kernels and x not in results]
            if node.target is getitem:  # it takes over a part of what its kernel wrote
                held -= sum(_unused_bytes(x) for x in dead if x is not node) + num_bytes(node) * (
                    node in dead
                )
                continue
            size = num_bytes(node)
            in_place = is_pointwise(node) and any(x is not node and _are_alike(x, node) for x in dead)
            most = max(most, held + size * (not in_place) + self._scratch(node))
            held += size - sum(map(num_bytes, dead))
            seconds += self.seconds(arithmetic_seconds(node, self._target), size + sum(reads.values()))
        return Work(seconds, max(most - sum(map(num_bytes, results)), 0))


def _fuse(region: Region, results: set[Node]) -> dict[Node, dict[Node, int]]:
    """The values that get memory, in order, each with the bytes that its kernel reads from earlier ones."""
    needed = results | {
        base(x) for node in region.graph.nodes if is_heavy(node) for x in node.all_input_nodes
    }
    kernels: dict[Node, dict[Node, int]] = {}
    reads_of: dict[Node, dict[Node, int]] = {}  # what reading this value would read
    for node in region.graph.nodes:
        if node.op == "output":
            continue
        reads: dict[Node, int] = {}
        for source in node.all_input_nodes:
            reads |= {x: max(size, reads.get(x, 0)) for x, size in reads_of[source].items()}
        if effect(node) is Effect.VIEW or op_name(node) in _LOOKUPS:
            reads = {x: min(size, 2 * num_bytes(node)) for x, size in reads.items()}
        is_fused = effect(node) is Effect.VIEW or (
            node not in needed and (is_pointwise(node) or op_name(node) in _FUSED)
        )
        if node.op != "placeholder" and not is_fused:
            kernels[node] = reads
        reads_of[node] = reads if is_fused else {node: num_bytes(node)}
    return kernels


def _read_bytes(node: Node) -> int:
    """An expanded view is read once."""
    return min(num_bytes(node), num_bytes(base(node)))


def _unused_bytes(several: Node) -> int:
    return num_bytes(several) - sum(map(num_bytes, several.users))


def _are_alike(a: Node, b: Node) -> bool:
    return [(x.numel(), x.dtype) for x in tensors(value(a))] == [
        (x.numel(), x.dtype) for x in tensors(value(b))
    ]
