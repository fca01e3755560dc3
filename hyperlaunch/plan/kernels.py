"""The time and the passing memory of one op, or of a region once Inductor has fused it.

In a region, a pointwise result exists only if it leaves the region or a library kernel reads it. The others
are computed again inside each kernel that needs them.
"""

import math
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch.fx import Node, map_arg

from hyperlaunch.graph.analysis.cost import arithmetic_seconds, product_seconds
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.ir.effects import Effect, base, effect, op_name
from hyperlaunch.graph.ir.op_table import Kernel, flops, is_attention, is_compute_bound, is_pointwise, rule_of
from hyperlaunch.graph.ir.regions import Region
from hyperlaunch.graph.ir.step import CompileSpec, named_arguments, num_bytes, tensors, value
from hyperlaunch.graph.lowering.attention import cudnn
from hyperlaunch.graph.lowering.attention.flash import packed_attention_backward
from hyperlaunch.graph.lowering.attention.formula_ops import BANDED, FLEX, merge_pieces
from hyperlaunch.graph.lowering.experts import kernel_ops as experts
from hyperlaunch.graph.lowering.low_precision import expand_weight
from hyperlaunch.graph.lowering.recurrent.costs import ScanCost
from hyperlaunch.graph.lowering.recurrent.kernels import scan, scan_backward
from hyperlaunch.nn.quantized import ELEMENTS_AT_ONCE

_FUSED = (Kernel.POINTWISE, Kernel.LOOKUP, Kernel.FILL)
_SPARE_ROWS = 128  # that flash attention adds to the queries' gradient, for each segment of variable length


@dataclass(frozen=True)
class Work:
    seconds: float
    passing_bytes: int = 0  # the most that exists meanwhile, beyond the inputs and the results
    # In order, each block that is taken, and with a size of 0 given back. Blocks from 0 up are the results.
    requests: tuple[tuple[int, int], ...] = ()


class Kernels:
    def __init__(self, target: CompileSpec) -> None:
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
        traffic, scratch = num_bytes(node) + sum(map(_read_bytes, node.all_input_nodes)), self._scratch(node)
        rule, num_calls, arithmetic_s = rule_of(node.target), 1, arithmetic_seconds(node, self._target)
        if node.target is ops.add_rows:
            traffic = 3 * num_bytes(node.all_input_nodes[-1])
        elif node.target in (ops.put_product, ops.product_for):  # They touch one rank's part of the tokens.
            rows, matrix = map(num_bytes, node.all_input_nodes[-2:])
            parts = (num_bytes(node), rows) if node.target is ops.put_product else (rows, num_bytes(node))
            traffic = parts[0] // self._target.mesh.tp + parts[1] + matrix
        elif rule.kernel is Kernel.LOOKUP:
            traffic = 2 * num_bytes(node)
        elif node.target is ops.accumulate:  # the first micro-batch adds nothing
            traffic = int(3 * num_bytes(node) * (1 - 1 / self._target.num_micro_batches))
        elif node.target in experts.KERNELS:
            traffic, num_calls = experts.traffic_and_calls(node.target, _arguments(node))
        elif node.target in (scan, scan_backward):
            cost = ScanCost(_arguments(node))
            traffic, num_calls, scratch = cost.traffic(), cost.num_launches(), cost.scratch_bytes()
            if cost.is_chunked:  # It multiplies in fp32, whatever it is given.
                arithmetic_s = product_seconds(flops(node), torch.float32, True, self._target)
        elif rule.copies_input:
            scratch = [num_bytes(node.all_input_nodes[0])]
            traffic += 6 * scratch[0]
        taken = [(-1 - index, size) for index, size in enumerate(scratch)]
        requests = (*taken, *((block, 0) for block, _ in taken))
        seconds = self.seconds(arithmetic_s, traffic, num_calls)
        if self._on_gpu and node.target in experts.KERNELS:  # its matmuls and its other kernels take turns
            seconds = max(seconds, arithmetic_s + self.seconds(0, traffic))
        return Work(seconds, sum(scratch), requests)

    def _scratch(self, node: Node) -> list[int]:
        """The blocks that an op takes and gives back before it ends."""
        if node.target is merge_pieces:  # it sums in fp32
            output = value(node)[0]
            return [4 * output.numel()] * (output.dtype != torch.float32)
        if node.target in experts.KERNELS:
            return experts.scratch_bytes(node.target, _arguments(node))
        if node.target is expand_weight and not self._target.config.has_regions:  # three steps of a part
            return [4 * min(value(node).numel(), ELEMENTS_AT_ONCE[self._target.hardware.device])] * 3
        if not is_attention(node) or "backward" not in op_name(node):
            return []
        call = _arguments(node)
        queries, keys = call["query"], call["key"]
        if node.target in (BANDED[1], FLEX[1]):
            attention = Attention.named(call["attention"])
            # A band's gradients of the keys and values, or Flex's second set for dropout.
            has_more = not attention.window if node.target is BANDED[1] else bool(attention.kept)
            return [keys.nbytes, call["value"].nbytes] * has_more
        if not self._on_gpu:
            return []
        # Flash attention sums the queries' gradient in fp32, and has the keys' for every head.
        heads = 2 if node.target is packed_attention_backward else 1
        group_size = queries.shape[heads] // keys.shape[heads]
        segments = call.get("cum_seq_q", call.get("calls"))
        num_spare = 0 if segments is None else _SPARE_ROWS * len(segments) * math.prod(queries.shape[heads:])
        blocks = [4 * (queries.numel() + num_spare), *[keys.nbytes * group_size] * 2 * (group_size > 1)]
        has_tiles = self._target.hardware.has("cudnn_attention") and queries.shape[1] >= cudnn.LEAST_TILE
        if node.target is packed_attention_backward and (
            has_tiles or Attention.named(call["attention"]).is_split
        ):
            blocks += [queries.nbytes, keys.nbytes, keys.nbytes]  # a call's results, which are then added up
        return blocks

    def _region(self, region: Region) -> Work:
        results = [base(node) for node in region.graph.output_node().all_input_nodes]
        kernels = _fuse(region, set(results))
        last_reader = {source: node for node, reads in kernels.items() for source in (node, *reads)}
        seconds = self.seconds(0, 0, 4 + len(region.graph.find_nodes(op="placeholder")) // 4)
        blocks = _Blocks()
        for node, reads in kernels.items():
            dead = [x for x in (*reads, node) if last_reader[x] is node and x in kernels and x not in results]
            if node.target is not getitem:  # which only names a part of what its kernel wrote
                blocks.write(node, self._overwritten(node, dead, kernels), self._scratch(node))
                traffic = num_bytes(node) + sum(reads.values())
                seconds += self.seconds(arithmetic_seconds(node, self._target), traffic)
            blocks.free(dead)
        return Work(
            seconds, max(blocks.most_bytes - sum(map(num_bytes, results)), 0), blocks.requests(results)
        )

    def _overwritten(self, node: Node, dead: list[Node], kernels: dict[Node, dict[Node, int]]) -> Node | None:
        """The input whose memory a pointwise kernel's result takes over."""
        for x in dead if is_pointwise(node) else ():
            # Triton joins a reduction of x to this kernel, which then goes over x twice.
            reducers = (y for y, reads in kernels.items() if x in reads and _is_reduction(y))
            if x is not node and _are_alike(x, node) and not (self._on_gpu and any(reducers)):
                return x
        return None


class _Blocks:
    """The memory that a region takes and gives back."""

    def __init__(self) -> None:
        self.most_bytes = self._held_bytes = 0
        self._sizes: list[int] = []
        self._order: list[tuple[int, int]] = []
        self._block_of: dict[Node, int] = {}

    def write(self, node: Node, overwritten: Node | None, scratch: list[int]) -> None:
        if overwritten in self._block_of:
            self._block_of[node] = self._block_of.pop(overwritten)
            return
        parts = [user for user in node.users if user.target is getitem] or [node]
        self._block_of |= {part: self._take(num_bytes(part)) for part in parts}
        unused = num_bytes(node) - sum(map(num_bytes, parts))
        for block in [self._take(size) for size in (unused, *scratch) if size]:
            self._give_back(block)

    def free(self, dead: list[Node]) -> None:
        for node in dead:
            if node in self._block_of:
                self._give_back(self._block_of.pop(node))

    def requests(self, results: list[Node]) -> tuple[tuple[int, int], ...]:
        numbers = {
            self._block_of[node]: index for index, node in enumerate(results) if node in self._block_of
        }
        return tuple((numbers.get(block, -1 - block), size) for block, size in self._order)

    def _take(self, size: int) -> int:
        self._order.append((len(self._sizes), size))
        self._sizes.append(size)
        self._held_bytes += size
        self.most_bytes = max(self.most_bytes, self._held_bytes)
        return len(self._sizes) - 1

    def _give_back(self, block: int) -> None:
        self._order.append((block, 0))
        self._held_bytes -= self._sizes[block]


def _fuse(region: Region, results: set[Node]) -> dict[Node, dict[Node, int]]:
    """The values that get memory, in order, each with the bytes that its kernel reads from earlier ones."""
    needed = results | {
        base(x) for node in region.graph.nodes if is_compute_bound(node) for x in node.all_input_nodes
    }
    kernels: dict[Node, dict[Node, int]] = {}
    reads_of: dict[Node, dict[Node, int]] = {}  # what reading this value would read
    for node in region.graph.nodes:
        if node.op == "output":
            continue
        reads: dict[Node, int] = {}
        for source in node.all_input_nodes:
            reads |= {x: max(size, reads.get(x, 0)) for x, size in reads_of[source].items()}
        kernel = rule_of(node.target).kernel
        if effect(node) is Effect.VIEW or kernel is Kernel.LOOKUP:
            reads = {x: min(size, 2 * num_bytes(node)) for x, size in reads.items()}
        is_fused = effect(node) is Effect.VIEW or (node not in needed and kernel in _FUSED)
        if node.op != "placeholder" and not is_fused:
            kernels[node] = reads
        reads_of[node] = reads if is_fused else {node: num_bytes(node)}
    return kernels


def _arguments(node: Node) -> dict[str, Any]:
    return named_arguments(node.target, map_arg(node.args, value), node.kwargs)


def _read_bytes(node: Node) -> int:
    """An expanded view is read once."""
    return min(num_bytes(node), num_bytes(base(node)))


def _is_reduction(node: Node) -> bool:
    return rule_of(node.target).kernel is Kernel.REDUCTION


def _are_alike(a: Node, b: Node) -> bool:
    return [(x.numel(), x.dtype) for x in tensors(value(a))] == [
        (x.numel(), x.dtype) for x in tensors(value(b))
    ]
