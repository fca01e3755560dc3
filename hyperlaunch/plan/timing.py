"""When each instruction runs, on one rank of every stage, and what the ranks exchange.

On GPUs a collective runs beside compute, in order within its communicator, and shares the wire with the
others under way. Within a node of CPUs the core itself copies and adds, so nothing hides that time.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from hyperlaunch.config.collectives import Collective, HostCopy, ToDevice, ToHost
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.graph.analysis.cost import (
    collective_seconds,
    exchange_seconds,
    link_bytes_per_second,
    product_seconds,
    route,
)
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.messages import Message
from hyperlaunch.graph.ir.program import TOTALS, Turn, size_of_totals, tied_sums
from hyperlaunch.graph.ir.step import StepGraph, num_bytes, value
from hyperlaunch.optim.footprint import Footprint
from hyperlaunch.optim.muon_rounds import as_worked_on, flops_of, working_dtype
from hyperlaunch.plan.kernels import Kernels
from hyperlaunch.plan.memory import shard_bytes


@dataclass(slots=True)
class Span:
    kind: str  # a phase, `update`, `exposed`, or a kind of communication
    start: float
    end: float
    note: str = ""  # the micro-batch, or the axis


class _Transfer(NamedTuple):
    kind: str
    axis: str
    size: int
    seconds: float
    communicator: Any
    wire: bool | str  # whether it leaves the node, or a way to the host


@dataclass
class RankTimes:
    """One rank's step. Its seconds are compute, exposed communication, or the bubble's idle time."""

    now: float = 0.0
    compute_s: float = 0.0
    exposed_s: float = 0.0
    starts: list[float] = field(default_factory=list)  # of each instruction, and of the update
    spans: list[Span] = field(default_factory=list)
    transfers: list[Span] = field(default_factory=list)
    traffic: dict[tuple[str, str], list[int]] = field(default_factory=dict)  # kind and axis: count and bytes

    def spend(self, seconds: float, kind: str, note: str = "") -> None:
        last = self.spans[-1] if self.spans else None
        if last and last.end == self.now and last.kind == kind and last.note == note:
            last.end += seconds
        elif seconds:
            self.spans.append(Span(kind, self.now, self.now + seconds, note))
        self.now += seconds
        if kind == "exposed":
            self.exposed_s += seconds
        else:
            self.compute_s += seconds

    def count(self, kind: str, axis: str, size: int) -> None:
        tally = self.traffic.setdefault((kind, axis), [0, 0])
        tally[0] += 1
        tally[1] += size

    def extend(self, shorter: "RankTimes", count: int, per: int) -> None:
        """Add `count` micro-batches to the totals. `shorter` has `per` fewer. The spans stay as they are."""
        self.now += (self.now - shorter.now) * count / per
        self.compute_s += (self.compute_s - shorter.compute_s) * count / per
        self.exposed_s += (self.exposed_s - shorter.exposed_s) * count / per
        for key, tally in self.traffic.items():
            tally[:] = [x + (x - y) * count // per for x, y in zip(tally, shorter.traffic[key], strict=True)]


def time_step(
    step: StepGraph,
    programs: Sequence[Sequence[Turn]],
    kernels: Kernels,
    updates: Sequence[Footprint],
    slowdown: float,
) -> list[RankTimes]:
    messages: dict[Message, deque[Span]] = defaultdict(deque)
    ranks = [_Rank(step, kernels, messages, slowdown) for _ in programs]
    running = [rank.run(program) for rank, program in zip(ranks, programs, strict=True)]
    while running:
        done = sum(len(rank.clock.starts) for rank in ranks)
        running = [program for program in running if next(program, False)]
        if running and done == sum(len(rank.clock.starts) for rank in ranks):
            raise HyperlaunchError(
                "The step would hang: its stages wait for each other. The audit pass says where."
            )
    for collective, names in tied_sums(step).items():
        specs = [step.state[name] for name in names]
        shards = [step.fake(spec.local_shape(step.target.mesh), spec.dtype) for spec in specs]
        _meet([ranks[stage] for stage in collective.stages], collective, shards)
    for stage, rank in enumerate(ranks):
        size = sum(shard_bytes(step, x) for x in step.state.values() if x.trainable and stage in x.stages)
        rank.clock.starts.append(rank.clock.now)
        traffic = 3 * size if step.target.scales_loss else size  # for the norm, and to take the scale out
        rank.clock.spend(slowdown * kernels.seconds(0, traffic, 30 + len(step.state)), "update")
    if step.target.mesh.world_size > 1:
        _meet(ranks, TOTALS, [torch.empty(size_of_totals(step), dtype=torch.float64)])
    for rank, update in zip(ranks, updates, strict=True):
        rank.update(update, step)
    return [rank.clock for rank in ranks]


def _meet(ranks: Sequence["_Rank"], collective: Collective, inputs: Sequence[Tensor]) -> None:
    last = max(rank.clock.now for rank in ranks)
    for rank in ranks:
        rank.clock.now = last
        rank.wait(rank.launch(rank.price(collective, inputs)))


class _Rank:
    def __init__(
        self, step: StepGraph, kernels: Kernels, messages: dict[Message, deque[Span]], slowdown: float
    ) -> None:
        self.target, self.kernels, self.messages, self.slowdown = step.target, kernels, messages, slowdown
        self.on_gpu = step.target.hardware.device == "cuda"
        self.clock = RankTimes()
        self.prices: dict[Node, tuple[Any, Any]] = {}
        # Each communicator's latest transfer, by its wire.
        self.latest: dict[bool | str, dict[object, Span]] = defaultdict(dict)

    def run(self, program: Sequence[Turn]) -> Iterator[bool]:
        """Yields while it waits for a message that its sender's clock has not reached."""
        clock, prices, starts = self.clock, self.prices, self.clock.starts
        under_way: dict[tuple[Node, int], Span] = {}
        for turn in program:
            phase, virtual_stage, micro_batch = turn.action
            note = f"micro-batch {micro_batch}, virtual stage {virtual_stage}"
            for node, _ in turn.instructions:
                target, price = prices.get(node) or prices.setdefault(
                    node, (node.target, self.price_of(node))
                )
                while target is ops.receive and not self.messages[price]:
                    yield True
                starts.append(clock.now)
                if target is ops.launch:
                    under_way[node, micro_batch] = self.launch(price)
                elif target is ops.wait:
                    self.wait(under_way.pop((price, micro_batch)))
                elif target is ops.send:
                    self.messages[price.communicator].append(self.launch(price))
                elif target is ops.receive:
                    transfer = self.messages[price].popleft()
                    clock.count("recv", "pp", num_bytes(node))
                    clock.now = max(clock.now, transfer.start)
                    self.wait(transfer)
                elif price:
                    clock.spend(price, phase, note)

    def price_of(self, node: Node) -> Any:
        """What `run` needs of a node in each micro-batch: its transfer, what it waits for, or its seconds."""
        what: Any = node.args[0] if node.args else None
        if node.target is ops.launch:
            return self.price(what, [value(x) for x in ops.launched(node)[1]])
        if node.target is ops.send:
            return self.price_message(what, sum(map(num_bytes, ops.launched(node)[1])))
        if node.target in (ops.wait, ops.receive):
            return what
        return self.slowdown * self.kernels.work(node).seconds

    def update(self, update: Footprint, step: StepGraph) -> None:
        """Chunks come from the host and go back while others are updated. Muon's rounds follow each other."""
        mesh, dtype = self.target.mesh, working_dtype(self.target)
        copies = [
            self.launch(self.routed(kind, size, exchange_seconds(kind, size, self.target)))
            for size in update.copies
            for kind in (ToDevice(), ToHost())
        ]
        self.clock.spend(self.slowdown * self.kernels.seconds(0, update.traffic, update.num_calls), "update")
        for copy in copies[-2:]:
            self.wait(copy)
        for each in update.rounds:
            exchange, tell = each.collectives(mesh)
            shards = [step.fake((mesh.size(each.shard_axes), each.size), dtype)]
            for collective in filter(None, (exchange, exchange, tell)):
                self.wait(self.launch(self.price(collective, shards)))
            work = max(
                sum(flops_of(as_worked_on(step.state[name], mesh)) for name, _ in slot) for slot in each.slots
            )
            arithmetic_s, num_calls = (
                product_seconds(work, dtype, False, self.target),
                30 + 8 * sum(map(len, each.slots)),
            )
            self.clock.spend(
                self.slowdown * self.kernels.seconds(arithmetic_s, 30 * shards[0].nbytes, num_calls), "update"
            )

    def price(self, collective: Collective, inputs: Sequence[Tensor]) -> _Transfer:
        """A core also makes a few calls for each tensor of a bucket."""
        calls_s = 0.0 if self.on_gpu else self.kernels.seconds(0, 0, 4 * len(inputs))
        seconds = collective_seconds(collective, inputs, self.target) + calls_s
        return self.routed(collective, collective.num_bytes(self.target.mesh, inputs), seconds)

    def routed(self, collective: Collective, size: int, seconds: float) -> _Transfer:
        leaves_node = route(collective, self.target)[1] > 1
        wire = collective.kind if isinstance(collective, HostCopy) else leaves_node
        return _Transfer(collective.kind, collective.axis, size, seconds, collective.communicator, wire)

    def price_message(self, message: Message, size: int) -> _Transfer:
        hardware, pair = self.target.hardware, message.ranks(self.target.mesh, 0)
        seconds = 1e-6 * hardware.latency_us + size / link_bytes_per_second(pair, self.target)
        leaves_node = len({rank // hardware.devices_per_node for rank in pair}) > 1
        return _Transfer("send", "pp", size, seconds, message, leaves_node)

    def launch(self, transfer: _Transfer) -> Span:
        kind, axis, size, seconds, communicator, wire = transfer
        clock, latest = self.clock, self.latest[wire]
        clock.count(kind, axis, size)
        if not self.on_gpu and wire is not True:
            span = Span(kind, clock.now, clock.now + self.slowdown * seconds, axis)
            self.wait(span)
        else:
            start = max(clock.now, latest[communicator].end if communicator in latest else 0.0)
            span = Span(kind, start, start + seconds, axis)
            # Two transfers that share the wire each take longer by the time that the shorter one needs.
            for other in latest.values():
                shared = min(seconds, other.end - max(start, other.start)) if other.start < span.end else 0.0
                if shared > 0:
                    other.end, span.end = other.end + shared, span.end + shared
            latest[communicator] = span
        clock.transfers.append(span)
        return span

    def wait(self, transfer: Span) -> None:
        if transfer.end > self.clock.now:
            self.clock.spend(transfer.end - self.clock.now, "exposed", transfer.note)
