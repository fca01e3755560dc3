"""The training step as passes see it: FX graphs, and what their nodes mean."""

import copy
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import StrEnum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hyperlaunch.compat import FakeTensorMode, QuickGraph, schema, tree_leaves
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.layout import BatchShape, Mesh, check_batch
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.fake_calls import FakeCalls
from hyperlaunch.nn.quantized import Packing
from hyperlaunch.objectives.next_token import NEXT_TOKEN
from hyperlaunch.objectives.pictures import PICTURES, is_features, is_of_pictures
from hyperlaunch.objectives.terms import Objective, Row, first_count

OBJECTIVE = "the objective"  # in a label, in place of a module
LOSS_SCALE = "the loss scale"  # the name of its feed
PLACES = "the place of each row"  # a feed: where a micro-batch's rows stand in the global batch
PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class _Word(StrEnum):
    """Equal to its text and printed as it, so that a pass may also write `label.phase == "forward"`."""

    def __repr__(self) -> str:
        return repr(self.value)


class Phase(_Word):
    FORWARD = auto()
    BACKWARD = auto()
    WEIGHTS = auto()  # the weights' gradients, where a schedule defers them


class When(_Word):
    """The micro-batches of a step in which a node runs."""

    FIRST = auto()
    EVERY = auto()
    LAST = auto()


class InputKind(_Word):
    STATE = auto()  # a parameter or buffer
    CONSTANT = auto()
    FEED = auto()  # comes with each micro-batch


@dataclass(frozen=True)
class Label:
    """Where a node comes from and when it runs. A backward node has the place of its forward node."""

    unit: int = 0  # counts the repeated blocks, and the stretches around them, in forward order
    block: str = ""
    module: str = ""
    source: str = ""
    virtual_stage: int = 0  # a pipeline's run of blocks; virtual stage i lies on stage i % pp.stages
    phase: Phase = Phase.FORWARD
    when: When = When.EVERY
    recompute: bool = False  # backward computes this again rather than keep it
    of_state: bool = False  # moves a parameter or its gradient

    def __post_init__(self) -> None:
        # A user's pass may give text.
        object.__setattr__(self, "phase", Phase(self.phase))
        object.__setattr__(self, "when", When(self.when))


@dataclass(frozen=True)
class Input:
    """What a placeholder reads."""

    kind: InputKind
    name: str
    followers: tuple[str, ...] = ()  # parameters whose rows follow this one's, in the value and in memory

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.followers


class Split(NamedTuple):
    """A dim of a stored tensor is cut into equal parts, one for each rank along `axes`."""

    dim: int
    axes: tuple[str, ...]
    sections: tuple[int, ...] = ()  # the dim is these laid end to end, and a rank gets its part of each
    # Two dims may share the axes. This one then has `num_parts`, and `stride` ranks in a row hold the same.
    num_parts: int | None = None
    stride: int = 1

    def count(self, mesh: Mesh) -> int:  # type: ignore[override]
        return self.num_parts or mesh.size(self.axes)

    def part_of(self, mesh: Mesh, rank: int) -> int:
        return mesh.index(rank, self.axes) // self.stride % self.count(mesh)


@dataclass
class StateSpec:
    """A parameter or buffer."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # as stored
    trainable: bool
    is_parameter: bool = True
    persistent: bool = True
    splits: tuple[Split, ...] = ()  # each cuts the part that those before it have left
    stages: tuple[int, ...] = (0,)  # those that hold it
    of_experts: bool = False  # dim 0 counts the experts of a layer
    quantize: str | None = None
    on_host: bool = False  # it lies in the host's memory, and is read there
    sections: tuple[int, tuple[int, ...]] | None = None  # a dim, and the sizes of the matrices fused along it

    @property
    def split_axes(self) -> tuple[str, ...]:
        return tuple(axis for split in self.splits for axis in split.axes)

    def split_over(self, axis: str) -> Split | None:
        return next((split for split in self.splits if axis in split.axes), None)

    def local_shape(self, mesh: Mesh) -> tuple[int, ...]:
        """The same on every rank: shards are padded, so that all ranks of a stage run one graph."""
        shape = list(self.shape)
        for split in self.splits:
            shape[split.dim] = -(-shape[split.dim] // split.count(mesh))
        return tuple(shape)

    def widths(self, mesh: Mesh) -> list[int]:
        """Those of the stretches of the last dim that a shard has."""
        fused = next((x for x in self.splits if x.dim == len(self.shape) - 1 and x.sections), None)
        return (
            [size // fused.count(mesh) for size in fused.sections] if fused else [self.local_shape(mesh)[-1]]
        )

    def packing(self, mesh: Mesh) -> Packing | None:
        if not self.quantize:
            return None
        return Packing.of(self.quantize, self.shape[-1], self.widths(mesh), self.dtype)

    def stored(self, mesh: Mesh) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and the type of a shard in memory."""
        shape, packing = self.local_shape(mesh), self.packing(mesh)
        return ((*shape[:-1], packing.num_words), torch.int32) if packing else (shape, self.dtype)


@dataclass(frozen=True)
class Constant:
    """With `axes`, dim 0 of `values` holds one entry for each rank along them."""

    values: Tensor
    axes: tuple[str, ...] = ()


@dataclass(frozen=True)
class TermSpec:
    """A named term of the objective. The loss has `weight` times its sum, over the count that it names."""

    count: str
    weight: float
    shape: tuple[int, ...] = ()
    num_layers: int = 1  # that each add to the sum, which is divided by this too


class ExpertLayers(NamedTuple):
    """How some layers of experts run on a rank. A row is one choice of one token."""

    mode: str
    kernel: str
    num_experts: int
    usual_rows: int
    most_rows: int
    most_bytes: int  # of the tokens that arrive, their results, and the rows that are kept or worked on


class SavedActivations(NamedTuple):
    """What a stage holds from forward to backward, where that is chosen by memory."""

    num_bytes: float
    choices: str


def compute_dtype(config: PassConfig, hardware: Hardware) -> torch.dtype:
    if config.precision != "auto":
        return {"fp32": torch.float32, "fp16": torch.float16}.get(config.precision, torch.bfloat16)
    if hardware.device != "cuda":
        return torch.float32
    return torch.bfloat16 if hardware.has("bf16") else torch.float16


@dataclass(frozen=True)
class CompileSpec:
    """What a step is built for. `hardware.device` picks kernels; `device` is where tensors claim to be."""

    config: PassConfig
    mesh: Mesh
    batch: BatchShape
    hardware: Hardware
    dtype: torch.dtype
    device: torch.device
    training: bool = True
    cuts: tuple[int, ...] = ()  # those of the training step, which evaluation has to keep
    budgets: tuple[float, ...] = ()  # the bytes that a choice by memory may keep on each stage

    @classmethod
    def of(
        cls,
        config: PassConfig,
        batch: BatchShape,
        world_size: int,
        hardware: Hardware,
        device: torch.device,
    ) -> "CompileSpec":
        mesh = Mesh.of(config, world_size)
        batch = batch.fitted_to(mesh)
        check_batch(batch, config, mesh)
        if config.fsdp.symmetric_memory and hardware.device != "cuda":
            raise InputError("fsdp.symmetric_memory=true needs GPUs, and these ranks are on CPUs. Use false.")
        if (
            config.precision in ("bf16", "fp8")
            and hardware.device == "cuda"
            and not hardware.has(config.precision)
        ):
            raise InputError(
                f"precision={config.precision} needs a GPU that has it, such as an L4 or an H100, and "
                f"{hardware.name} does not. Use precision=auto."
            )
        return cls(config, mesh, batch, hardware, compute_dtype(config, hardware), device)

    @property
    def scales_loss(self) -> bool:
        return self.training and self.dtype == torch.float16

    @property
    def unscales_in_the_graph(self) -> bool:
        """A user's pass counts on true gradients. Without one, the runtime unscales once, after the step."""
        return self.scales_loss and bool(self.config.passes.extra)

    @property
    def num_micro_batches(self) -> int:
        return self.batch.num_micro_batches(self.mesh)

    def once(self, when: When) -> When:
        """`first` or `last`, which mean `every` in a step of one micro-batch."""
        return when if self.num_micro_batches > 1 else When.EVERY


@dataclass
class ModelLayout:
    """A model's parameters and buffers, and how the ranks share them."""

    target: CompileSpec
    _: KW_ONLY
    state: dict[str, StateSpec] = field(default_factory=dict)
    modules: dict[str, dict[str, str]] = field(default_factory=dict)  # path -> attribute -> name in `state`
    # path -> attribute -> the dim of that parameter which runs along the same dim of the module's weight
    shards_with_weight: dict[str, dict[str, int]] = field(default_factory=dict)
    blocks: tuple[str, ...] = ()
    joined: list[tuple[str, ...]] = field(default_factory=list)  # parameters that lie end to end

    @property
    def num_parameters(self) -> int:
        """The model's own, without a teacher's."""
        return sum(math.prod(x.shape) for x in self.state.values() if x.is_parameter and x.persistent)

    def rows_of(self, names: Sequence[str]) -> list[int]:
        """Those of a rank's part of each parameter."""
        return [self.state[name].local_shape(self.target.mesh)[0] for name in names]


@dataclass
class StepGraph(ModelLayout):
    """One micro-batch's work. It is one graph until the pipeline pass leaves one for each virtual stage."""

    graphs: list[Graph] = field(default_factory=list)
    objective: Objective = NEXT_TOKEN
    terms: dict[str, TermSpec] = field(default_factory=dict)  # beside the cross entropy, which has no name
    has_cross_entropy: bool = False
    model_inputs: set[str] = field(default_factory=set)  # the tensors of the batch that the model is given
    constants: dict[str, Constant] = field(default_factory=dict)
    kept: list[SavedActivations] = field(
        default_factory=list
    )  # on each stage, where that is chosen by memory
    cuts: tuple[int, ...] = ()  # how many blocks have run where each later virtual stage begins
    parallel_plan: dict[str, str] = field(default_factory=dict)  # the one that tensor parallelism has used
    cp_modes: str = ""  # how many attention ops run in each mode of context parallelism
    loads: dict[str, str | None] = field(default_factory=dict)  # a term for each mixture -> its router's bias
    expert_layers: dict[ExpertLayers, int] = field(default_factory=dict)  # how many there are of each
    flops: float = 0.0  # of the plain model's forward and backward, over the global batch
    fake_mode: FakeTensorMode = field(default_factory=lambda: FakeTensorMode(allow_non_fake_inputs=True))
    fake_calls: FakeCalls = field(default_factory=FakeCalls)
    gather: Callable[[Any], list[Any]] | None = None  # every rank's value, where ranks are running
    capture_again: "Callable[[CompileSpec], StepGraph] | None" = None  # the same model, for another target
    rank: int = 0  # for `audit` alone: every rank must build the same graphs

    @property
    def graph(self) -> Graph:
        if len(self.graphs) != 1:
            raise ValueError(
                "The pipeline pass has left one graph for each virtual stage. Loop over step.graphs."
            )
        return self.graphs[0]

    @property
    def inputs(self) -> dict[str, Row]:
        """The tensors of a batch. In place of its pictures, there is what the tower makes of them."""
        target, inputs = self.target, self.objective.inputs(self.target.batch)
        if self.objective.tower is None:
            return inputs
        del inputs[PICTURES]
        return inputs | self.objective.tower.feeds(target.batch.seq_len, target.dtype, target.training)

    def learns(self, node: Node) -> bool:
        """Whether it is a trainable parameter, or the features of a tower that trains."""
        if name := state_name(node):
            return self.state[name].trainable
        source, tower = node.meta.get("input"), self.objective.tower
        return source is not None and is_features(source.name) and tower is not None and tower.trains

    @property
    def takes_positions(self) -> bool:
        return "positions" in self.model_inputs

    @property
    def counts(self) -> list[str]:
        """The tensors that the terms are counted by. The first counts the step's tokens, or else its rows."""
        return list(dict.fromkeys([first_count(self.inputs), *(term.count for term in self.terms.values())]))

    def is_model_input(self, node: Node) -> bool:
        """Whether it is the tokens, or whatever else of the batch the model starts from."""
        source = node.meta.get("input")
        is_feed = source is not None and source.kind is InputKind.FEED
        name = node.meta["input"].name if is_feed else ""
        return name in self.model_inputs - {"positions", "labels"} and not is_of_pictures(name)

    def nodes(self) -> Iterator[Node]:
        """All nodes, in order. The graphs may be edited meanwhile."""
        return iter([node for graph in self.graphs for node in graph.nodes])

    def copy(self) -> "StepGraph":
        """One on which passes may run, and leave this one as it is."""
        graphs: list[Graph] = [QuickGraph() for _ in self.graphs]
        for new, old in zip(graphs, self.graphs, strict=True):
            new.graph_copy(old, {})
            new.output(()).meta.update(old.output_node().meta)
        state = {name: replace(spec) for name, spec in self.state.items()}
        growing = {name: copy.copy(getattr(self, name)) for name in ("constants", "joined", "kept", "terms")}
        return replace(self, graphs=graphs, state=state, **growing)

    def insert(self, before: Node, op: Any, *args: Any, at: Label | None = None, **kwargs: Any) -> Node:
        """Add a call in front of `before`, with that node's label unless `at` gives another."""
        with before.graph.inserting_before(before):
            node = before.graph.call_function(op, args, kwargs)
        node.meta.update(val=self.infer(node), label=at or label(before))
        return node

    def infer(self, node: Node) -> Any:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value)
        return self.fake_calls(node.target, args, kwargs, self._run_on_fakes)

    def fake(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        kwargs = {"dtype": dtype, "device": self.target.device}
        return self.fake_calls(torch.ops.aten.empty.memory_format, (shape,), kwargs, self._run_on_fakes)

    def _run_on_fakes(self, func: Any, args: Any, kwargs: Any) -> Any:
        with self.fake_mode, torch.no_grad():
            return func(*args, **kwargs)


def value(node: Any) -> Any:
    """A fake tensor with the shape, strides and type of the node's result, or several."""
    return node.meta["val"]


def label(node: Node) -> Label:
    return node.meta["label"]


def relabel(node: Node, **changes: Any) -> None:
    node.meta["label"] = replace(label(node), **changes)


def state_name(node: Node) -> str | None:
    source = node.meta.get("input")
    return source.name if source and source.kind is InputKind.STATE else None


def tensors(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def num_bytes(node: Node) -> int:
    return sum(x.numel() * x.itemsize for x in tensors(value(node)))


def where(node: Node) -> str:
    """The start of a message about the user's code."""
    place = label(node)
    return f"{place.source or 'the model'}{f' (in {place.module})' if place.module else ''}"


def add_input(graph: Graph, source: Input, fake: Tensor) -> Node:
    with graph.inserting_before(None):
        node = graph.placeholder(re.sub(r"\W", "_", source.name))
    node.meta.update(val=fake, label=Label(), input=source)
    return node


def reorder(graph: Graph, nodes: list[Node]) -> None:
    """Move `nodes`, in this order, to the end of the graph."""
    end = graph.output_node()
    for node in nodes:
        end.prepend(node)


def named_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of a call to `op` by name, defaults included."""
    declared = schema(op).arguments
    named = {argument.name: argument.default_value for argument in declared}
    return {**named, **dict(zip(named, args, strict=False)), **kwargs}


def restore_order(graph: Graph) -> None:
    """Move each node that stands ahead of one of its inputs down to just after it."""
    order: dict[Node, None] = {}
    parked: dict[Node, list[Node]] = {}
    for next_in_line in graph.nodes:
        pending = [next_in_line]
        while pending:
            node = pending.pop()
            missing = next((source for source in node.all_input_nodes if source not in order), None)
            if missing is None:
                order[node] = None
                pending += reversed(parked.pop(node, []))
            else:
                parked.setdefault(missing, []).append(node)
    reorder(graph, [node for node in order if node.op != "output"])


def stretches(graph: Graph) -> list[list[Node]]:
    """The calls, in runs of one unit and phase."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    return [
        list(run) for _, run in itertools.groupby(calls, lambda node: (label(node).unit, label(node).phase))
    ]
