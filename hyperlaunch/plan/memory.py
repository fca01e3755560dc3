"""A rank's tensor memory, by replaying its program as the executor and the transports would run it."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import getitem
from typing import Any, NamedTuple, cast

import numpy as np
from torch.fx import Node

from hyperlaunch.config.collectives import ToHost
from hyperlaunch.graph.analysis.saved import is_weight
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, first_input
from hyperlaunch.graph.ir.program import Turn, donated, lasts_the_step
from hyperlaunch.graph.ir.step import StateSpec, StepGraph, tensors, value
from hyperlaunch.optim.footprint import Footprint
from hyperlaunch.plan.allocator import Request, pool_bytes, reserved_bytes
from hyperlaunch.plan.kernels import Kernels, Work

KINDS = ("weights", "optimizer", "gradients", "gathered", "activations", "checkpoint")
_HOST = "host"


@dataclass(slots=True, eq=False)
class _Buffer:
    size: int
    kind: str  # may change: a result is known for a gradient once it is summed or reduced
    born: int
    died: int | None = None
    num_holders: int = 0
    pool: object = None  # the communicator whose symmetric memory it lies in


Buffers = Sequence[_Buffer]


class _Exchange(NamedTuple):
    """What a launch reads, and the memory that its results take."""

    inputs: list[Node]
    reads_gradients: bool
    sizes: list[int]
    kind: str
    overwrites: list[bool]
    pool: object


class Memory(NamedTuple):
    by_kind: np.ndarray  # bytes of each of KINDS, at the height of each instruction and then of the update
    reserved_bytes: int | None  # what a GPU's allocator takes for them
    host_bytes: int  # what the keys of `offload` pin


def memory_over_step(
    step: StepGraph, stage: int, turns: Sequence[Turn], kernels: Kernels, update: Footprint, keeps_copy: bool
) -> Memory:
    replay = _Replay(step, stage, kernels, 1 + max(turn.action.micro_batch for turn in turns))
    for turn in turns:
        replay.run(turn)
    replay.release(replay.sending)
    replay.release(replay.hold([replay.new(update.scratch, "optimizer")]))
    changes = np.zeros((replay.now + 2, len(KINDS) + 1), dtype=np.int64)
    column_of = {kind: column for column, kind in enumerate((*KINDS, _HOST))}
    columns, taken = [column_of[x.kind] for x in replay.buffers], [x.size for x in replay.buffers]
    np.add.at(changes, ([x.born for x in replay.buffers], columns), taken)
    np.subtract.at(changes, ([-1 if x.died is None else x.died + 1 for x in replay.buffers], columns), taken)
    batch, on_host = step.target.batch, step.target.config.offload.weights
    row_bytes = sum(row.dtype.itemsize * math.prod(row.shape) for row in step.inputs.values())
    constants = sum((c.values[0] if c.axes else c.values).nbytes for c in step.constants.values())
    held = [spec for spec in step.state.values() if stage in spec.stages or not spec.is_parameter]
    weights = sum(shard_bytes(step, spec) for spec in held)
    offloaded = sum(
        shard_bytes(step, spec) for spec in held if spec.on_host or (spec.is_parameter and on_host)
    )
    inputs = row_bytes * len(batch.rows(step.target.mesh, 0)) + constants
    copy = _saved_bytes(step, stage, update) if keeps_copy else 0
    changes[0] += (weights - offloaded, update.device, 0, 0, inputs, copy, offloaded + update.host)
    fixed, sizes = weights - offloaded + update.device + inputs, changes[:-1].cumsum(0)
    reserved = None
    if replay.on_gpu:
        reserved = reserved_bytes(fixed, replay.requests) + sum(map(pool_bytes, replay.pools.values()))
    return Memory(sizes[:, :-1], reserved, int(sizes[:, -1].max()))


def _saved_bytes(step: StepGraph, stage: int, update: Footprint) -> int:
    """Of the ranks that hold the same shard, the first saves it."""
    saved = [spec for spec in step.state.values() if spec.persistent and spec.stages[0] == stage]
    trainable = sum(shard_bytes(step, x) for x in step.state.values() if x.trainable and stage in x.stages)
    moments = update.saved / max(trainable, 1)
    return int(sum(shard_bytes(step, spec) * (1 + moments * spec.trainable) for spec in saved))


def shard_bytes(step: StepGraph, spec: StateSpec) -> int:
    shape, dtype = spec.stored(step.target.mesh)
    return math.prod(shape) * dtype.itemsize


class _Replay:
    def __init__(self, step: StepGraph, stage: int, kernels: Kernels, num_micro_batches: int) -> None:
        self.target, self.kernels, self.num_micro_batches = step.target, kernels, num_micro_batches
        self.on_gpu = step.target.hardware.device == "cuda"
        self.now = 0
        self.buffers: list[_Buffer] = []
        self.requests: list[Request] = []
        self.pools: dict[object, list[Request]] = defaultdict(list)
        self.sending: Buffers = ()
        own = [node for graph in step.graphs[stage :: step.target.mesh.pp] for node in graph.nodes]
        self.lasting = {node for node in own if node.op == "call_function" and lasts_the_step(node)}
        self.shared: dict[Node, Buffers] = {}
        self.batches: dict[int, dict[Node, Buffers]] = defaultdict(dict)
        self.values = self.batches[0]
        self.sums: dict[Node, Buffers] = {}
        self.num_summed: Counter[Node] = Counter()
        self.gradients: set[str] = set()
        self.calls: dict[Node, Callable[[], Buffers]] = {}

    def run(self, turn: Turn) -> None:
        for action, node in turn.posts if self.on_gpu else ():
            self.batches[action.micro_batch][node] = self.hold(self.results_of(node))
        self.values = values = self.batches[turn.action.micro_batch]
        shared, lasting, calls, hold = self.shared, self.lasting, self.calls, self.hold
        for node, frees in turn.instructions:
            if node not in values:
                call = calls.get(node) or calls.setdefault(node, self.call_of(node))
                (shared if node in lasting else values)[node] = hold(call())
            for dead in frees:
                self.release((shared if dead in lasting else values).pop(dead))
            self.now += 1

    def call_of(self, node: Node) -> Callable[[], Buffers]:
        """What the node does in each micro-batch. That gives the memory which the node's value keeps.

        A node that gives several tensors lists theirs first.
        """
        target = node.target
        if (
            effect(node) is Effect.VIEW
            or target is ops.add_rows
            or (target in (ops.add_product, ops.put_product) and node.args[0])
        ):
            return partial(self.read, first_input(node))
        if target is getitem:
            source, index = first_input(node), cast(int, node.args[1])
            return lambda: self.read(source)[index:][:1]
        if target is ops.launch:
            return partial(self.launch, self.exchange_of(node))
        if target is ops.wait:
            return partial(self.wait, first_input(node), self.exchange_of(first_input(node)))
        if target is ops.send:
            return partial(self.send, ops.launched(node)[1])
        if target is ops.set_gradient:
            return partial(self.set_gradient, first_input(node), str(node.args[1]))
        if target in (ops.accumulate, ops.accumulate_product):
            return partial(self.accumulate, node)
        kind = "gradients" if target is ops.add_product else "activations"
        kind = "gathered" if target is not ops.region and is_weight(node) else kind
        return partial(self.compute, self.kernels.work(node), _sizes_of(node), kind, target is ops.region)

    def compute(self, work: Work, sizes: list[int], kind: str, is_region: bool) -> Buffers:
        if work.passing_bytes:
            self.buffers.append(_Buffer(work.passing_bytes, "activations", self.now, self.now))
        if is_region:  # It takes its results' memory in between that of its own values.
            results = [_Buffer(size, kind, self.now) for size in sizes]
            self.buffers += results
        else:
            results = [self.new(size, kind) for size in sizes]
        if work.requests:
            self.requests += [(block if block < 0 else results[block], size) for block, size in work.requests]
        return results

    def launch(self, exchange: _Exchange) -> Buffers:
        inputs = self.held(exchange.inputs)
        if exchange.reads_gradients:
            _as_gradients(inputs)
        return [*self.exchanged(exchange, inputs), *inputs] if self.on_gpu else inputs

    def wait(self, launch: Node, exchange: _Exchange) -> Buffers:
        held = self.read(launch)
        return held[: len(exchange.sizes)] if self.on_gpu else self.exchanged(exchange, held)

    def send(self, inputs: list[Node]) -> Buffers:
        if self.on_gpu:  # NCCL's tensors are let go when a later send finds them delivered
            earlier, self.sending = self.sending, self.hold(self.held(inputs))
            self.release(earlier)
        return ()

    def set_gradient(self, source: Node, name: str) -> Buffers:
        gradient = _as_gradients(self.read(source))
        self.hold(() if name in self.gradients else gradient)
        self.gradients.add(name)
        return ()

    def accumulate(self, node: Node) -> Buffers:
        term = _as_gradients(self.read(first_input(node))) if node.target is ops.accumulate else None
        if node not in self.sums:
            self.sums[node] = self.hold(self.results_of(node, "gradients") if term is None else term)
        self.num_summed[node] += 1
        if self.num_summed[node] == self.num_micro_batches:
            for buffer in self.sums[node]:
                buffer.num_holders -= 1  # the node's value is about to hold it
        return self.sums[node]

    def held(self, inputs: list[Node]) -> Buffers:
        """One buffer for each tensor. A parameter's is counted already, so it gets an empty one."""
        return [(self.read(x) or [self.new(0, "weights")])[0] for x in inputs]

    def exchange_of(self, launch: Node) -> _Exchange:
        collective, inputs = ops.launched(launch)
        kind = "gathered" if collective.is_gather else "gradients"
        kind = kind if collective.of_state else "activations"
        may_overwrite = collective.works_in_place and (
            self.on_gpu or self.target.mesh.size(collective.axes) == 2
        )
        is_symmetric = self.target.config.fsdp.symmetric_memory and collective.gathers_weights
        return _Exchange(
            inputs,
            reads_gradients=kind == "gradients",
            sizes=_sizes_of(launch),
            kind=_HOST if isinstance(collective, ToHost) else kind,
            overwrites=donated(inputs) if may_overwrite else [False] * len(inputs),
            pool=collective.communicator if is_symmetric else None,
        )

    def exchanged(self, exchange: _Exchange, held: Buffers) -> Buffers:
        return [
            buffer if overwrites else self.new(size, exchange.kind, exchange.pool)
            for overwrites, buffer, size in zip(exchange.overwrites, held, exchange.sizes, strict=True)
        ]

    def read(self, node: Node) -> Buffers:
        return self.values.get(node) or self.shared.get(node, ())

    def results_of(self, node: Node, kind: str = "activations") -> Buffers:
        return [self.new(size, kind) for size in _sizes_of(node)]

    def new(self, size: int, kind: str, pool: object = None) -> _Buffer:
        buffer = _Buffer(size, kind, self.now, None, 0, pool)
        self.buffers.append(buffer)
        if kind != _HOST:
            (self.requests if pool is None else self.pools[pool]).append((buffer, size))
        return buffer

    def hold(self, buffers: Buffers) -> Buffers:
        for buffer in buffers:
            buffer.num_holders += 1
            buffer.died = None
        return buffers

    def release(self, buffers: Buffers) -> None:
        for buffer in buffers:
            buffer.num_holders -= 1
            if not buffer.num_holders:
                buffer.died = self.now
                (self.requests if buffer.pool is None else self.pools[buffer.pool]).append((buffer, 0))


def _sizes_of(node: Node) -> list[int]:
    result: Any = value(node)
    parts = result if isinstance(result, tuple | list) else [result]
    return [sum(x.numel() * x.itemsize for x in tensors(part)) for part in parts]


def _as_gradients(buffers: Iterable[_Buffer]) -> Buffers:
    for buffer in (buffers := list(buffers)):
        buffer.kind = "gradients"
    return buffers
