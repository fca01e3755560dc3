"""Run tensor code on fake tensors and keep the graph of what it did.

Passes use this to write a rewrite as the plain tensor code that it stands for.
"""

import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from hyperlaunch.compat import (
    FakeTensor,
    OpOverload,
    QuickGraph,
    TorchDispatchMode,
    below_autograd,
    real_tensors,
)
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.fake_calls import FakeCalls
from hyperlaunch.graph.ir.fp16_range import within_fp16
from hyperlaunch.graph.ir.step import (
    LOSS_SCALE,
    PLACES,
    Constant,
    Input,
    InputKind,
    Label,
    StepGraph,
    add_input,
    label,
    state_name,
    tensors,
    value,
)
from hyperlaunch.objectives.terms import Row

_DEVICE = torch.ops.prim.device.default


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, step: StepGraph) -> None:
        super().__init__()
        self.step = step
        self.graph: Graph = QuickGraph()
        self.label = Label()
        self._nodes: dict[int, Node] = {}  # by id: each node's meta keeps its tensor alive
        self._inputs: dict[Input, Tensor] = {}
        self._paused = False
        self.call = FakeCalls()

    @contextmanager
    def recording(self, *, autograd: bool = False) -> Iterator[None]:
        """Record into a new graph that replaces the step's. With `autograd`, composite ops decompose."""
        with self.step.fake_mode, self, nullcontext() if autograd else below_autograd():
            yield
        self.graph.output(())
        self.graph.output_node().meta.update(val=None, label=self.label)
        self.step.graphs = [self.graph]

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:  # torch asks this several times for each op
            return args[0].device
        kwargs = kwargs or {}
        if self._paused or getattr(func, "namespace", None) == "prim":
            return self.call(func, args, kwargs)
        return self.handle(func, within_fp16(func, args, kwargs), kwargs)

    def handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = self.call(func, args, kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            func = torch.ops.aten.clone.default  # the literal is kept as a constant
        if tensors(result) or func in (ops.add_loss, ops.set_gradient, ops.add_to_feed, ops.backward_from):
            self.emit(func, args, kwargs, result)
        return result

    def emit(self, func: Any, args: Any, kwargs: Any, result: Any) -> Node:
        args, kwargs = map_aggregate((args, kwargs), lambda x: self.node(x) if isinstance(x, Tensor) else x)
        node = self.graph.call_function(func, args, kwargs)
        node.meta.update(val=result, label=self.label)
        if isinstance(result, Tensor):
            self._nodes[id(result)] = node
        elif isinstance(result, tuple | list):
            for index, item in enumerate(result):
                if isinstance(item, Tensor):
                    self.emit(operator.getitem, (node, index), {}, item)
        return node

    def node(self, tensor: Tensor) -> Node:
        if id(tensor) in self._nodes:
            return self._nodes[id(tensor)]
        if isinstance(tensor, FakeTensor) or tensor.is_meta or tensor.requires_grad:
            raise LookupError(
                "it reads a tensor that is no parameter or buffer of the model. Register it as one"
            )
        return self.node(self.constant(tensor, device=tensor.device))

    def input(
        self,
        source: Input,
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        fresh: bool = False,
        device: torch.device | None = None,
    ) -> Tensor:
        if fresh or source not in self._inputs:
            with self.paused():
                fake = torch.empty(shape, dtype=dtype, device=device or self.step.target.device)
            self._nodes[id(fake)] = add_input(self.graph, source, fake)
            self._inputs[source] = fake
        return self._inputs[source]

    def feed(self, name: str) -> Tensor:
        """A tensor of the batch, or else an int64 number, that the runtime supplies with each micro-batch."""
        row = Row(torch.int64) if name == PLACES else self.step.inputs.get(name)
        shape = (self.step.target.batch.micro_batch_size, *row.shape) if row else ()
        return self.input(Input(InputKind.FEED, name), shape, row.dtype if row else torch.int64)

    def loss_scale(self) -> Tensor:
        return self.input(Input(InputKind.FEED, LOSS_SCALE), (), torch.float32)

    def constant(self, values: Any, axes: tuple[str, ...] = (), device: torch.device | None = None) -> Tensor:
        """A real tensor or array as an input. With `axes`, each rank gets its own entry of dim 0."""
        with real_tensors():
            values = torch.as_tensor(values).cpu().contiguous().clone()
            content = values.flatten().view(torch.uint8).numpy().tobytes()
        digest = hashlib.sha256(repr((values.shape, values.dtype, axes, device)).encode() + content)
        name = f"constant_{digest.hexdigest()[:16]}"
        self.step.constants[name] = Constant(values, axes)
        return self.input(
            Input(InputKind.CONSTANT, name),
            values.shape[1:] if axes else values.shape,
            values.dtype,
            device=device,
        )

    def on_host(self, given: Tensor) -> Tensor:
        """The same feed or constant in the host's memory, where reading it does not wait for the device."""
        source, host = self.node(given).meta["input"], torch.device("cpu")
        if source.kind is InputKind.CONSTANT:
            constant = self.step.constants[source.name]
            return self.constant(constant.values, constant.axes, device=host)
        return self.input(Input(InputKind.FEED, f"host_{source.name}"), given.shape, given.dtype, device=host)

    def run(self, node: Node, args: Any, kwargs: Any) -> Any:
        """Record `node` of another graph again, on these arguments."""
        if node.op == "placeholder":
            return self.input(
                node.meta["input"], value(node).shape, value(node).dtype, device=value(node).device
            )
        target: Any = node.target
        if isinstance(target, OpOverload) or target is operator.getitem:
            return target(*args, **kwargs)
        return self.opaque(target, args, kwargs, lambda: target(*args, **kwargs))

    def opaque(self, target: Any, args: Any, kwargs: Any, compute: Callable[[], Any]) -> Any:
        """Record one call to `target`, whatever `compute` does to find its result."""
        with self.paused():
            # A fresh object for each result, which may be one of the arguments.
            result = map_aggregate(compute(), lambda x: x.detach() if isinstance(x, Tensor) else x)
        self.emit(target, args, kwargs, result)
        return result

    def replay(self, graph: Graph, visit: Callable[[Node, Any, Any], Any]) -> None:
        """Call `visit(node, args, kwargs)` on each node, with what it returned for the node's inputs."""
        results: dict[Node, Any] = {}
        for node in graph.nodes:
            if node.op != "output":
                self.label = label(node)
                results[node] = visit(node, *map_arg((node.args, node.kwargs), results.__getitem__))


class NodeExpander(Recorder):
    """Replaces single nodes of the step's graph by what tensor code does, and leaves the rest as it is."""

    def __init__(self, step: StepGraph) -> None:
        super().__init__(step)
        self.graph = step.graph
        self._stand_ins: dict[Node, Tensor] = {}
        self._first_call = next(node for node in self.graph.nodes if node.op != "placeholder")
        for node in self.graph.find_nodes(op="placeholder"):
            if state_name(node) is None:
                self._inputs[node.meta["input"]] = self.tensor(node)

    def expand(self, node: Node, function: Callable[..., Any]) -> None:
        """`function` gets the node's arguments. What it returns, if anything, is the node's new result."""
        args, kwargs = map_arg((node.args, node.kwargs), self.tensor)
        self.label = label(node)
        with self.step.fake_mode, self, below_autograd(), self.graph.inserting_before(node):
            result = function(*args, **kwargs)
        if isinstance(result, tuple):
            for item in list(node.users):
                self._replace(item, result[cast(int, item.args[1])])
        self._replace(node, result if isinstance(result, Tensor) else None)

    @contextmanager
    def at_the_start(self) -> Iterator[None]:
        """What is recorded meanwhile goes ahead of the model's first op. It cannot read an op's result."""
        before, self.label = self.label, label(self._first_call)
        with self.graph.inserting_before(self._first_call):
            yield
        self.label = before

    def _replace(self, node: Node, result: Tensor | None) -> None:
        if result is not None:
            node.replace_all_uses_with(self.node(result))
        self.graph.erase_node(node)

    def tensor(self, node: Any) -> Tensor:
        """A tensor object of the node's own, since two nodes may share their value."""
        if node not in self._stand_ins:
            self._stand_ins[node] = value(node).detach()
            self._nodes[id(self._stand_ins[node])] = node
        return self._stand_ins[node]
