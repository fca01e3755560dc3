"""The kinds of collective: what is exchanged and among whom, but never how.

Each kind is one class, which says all that the passes and `plan` need to know. `graph/ir/ops.py` makes a
graph op of each, and the two transports run it. Nothing here needs torch, so a recipe can be checked against
the kinds at once.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Protocol


class RankGrid(Protocol):
    """What a collective asks of the mesh."""

    def size(self, axes: Sequence[str]) -> int: ...

    def index(self, rank: int, axes: Sequence[str]) -> int: ...

    def members(self, rank: int, axes: Sequence[str]) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class Collective(ABC):
    """An exchange of a list of tensors among the ranks that differ only along `axes`."""

    kind: ClassVar[str]  # its name in graphs, plans and `audit.allow`
    arguments: ClassVar[tuple[str, ...]] = ()  # the subclass's own fields, as an op's schema spells them
    moves_rows: ClassVar[bool] = True  # it splits or joins its tensors along dim 0
    is_gather: ClassVar[bool] = False  # it only fetches values, so repeating it repeats no arithmetic
    is_ring: ClassVar[bool] = True  # else each rank sends straight to the others
    works_in_place: ClassVar[bool] = False  # its result may take the memory of its input
    state_axis: ClassVar[str] = "fsdp"  # the axis that it counts under when it moves parameters

    axes: tuple[str, ...]
    _: KW_ONLY
    stages: tuple[int, ...] = ()  # along pp, only these take part
    of_state: bool = False  # it moves parameters or their gradients

    @abstractmethod
    def adjoint(self) -> "Collective":
        """The collective that turns the gradient of the result into that of the input."""

    @abstractmethod
    def differing_axes(self, of_input: frozenset[str]) -> frozenset[str]:
        """The axes along which ranks may get different results, given those of the input."""

    def result_shape(self, shape: Sequence[int], num_ranks: int) -> tuple[int, ...]:
        return tuple(shape)

    def result_dtype(self, dtype: Any) -> Any:
        """The type of the result, which is also the type on the wire."""
        return dtype

    def num_bytes(self, mesh: RankGrid, inputs: Sequence[Any]) -> int:
        """The size of the whole tensors, which are the inputs or the results, whichever are larger."""
        total, num_ranks = 0, mesh.size(self.axes)
        for x in inputs:
            num_elements = max(x.numel(), math.prod(self.result_shape(x.shape, num_ranks)))
            total += num_elements * self.result_dtype(x.dtype).itemsize
        return total

    def share_sent(self, num_ranks: int) -> float:
        """How much of `num_bytes` each rank sends."""
        return (num_ranks - 1) / num_ranks

    def share_leaving(self, num_ranks: int, num_nodes: int) -> float:
        """How much of `num_bytes` goes through the busiest network card, if the ranks span several nodes.

        A ring leaves each node once, and spreads that over the cards of all its ranks there.
        """
        return self.share_sent(num_ranks) * num_nodes / num_ranks if self.is_ring else 1 - 1 / num_nodes

    def latency_factor(self, num_ranks: int) -> float:
        """Its latency, as a multiple of that among 8 ranks. A larger ring has more hops."""
        return max(num_ranks / 8, 1)

    @property
    def axis(self) -> str:
        """Its axis in reports and budgets. Beside fsdp, and for parameters, ep only adds data ranks.

        So does cp, for parameters.
        """
        merged = ("ep", "cp") if self.of_state else ("ep",) if "fsdp" in self.axes else ()
        return "+".join(axis for axis in self.axes if axis not in merged) or self.state_axis

    @property
    def communicator(self) -> tuple[object, ...]:
        """Collectives that agree in this share one. Gathers have their own, so they overlap reductions."""
        return (self.axes, self.stages, self.is_gather)

    @property
    def gathers_weights(self) -> bool:
        return self.of_state and isinstance(self, AllGather)

    def members(self, mesh: RankGrid, rank: int) -> tuple[int, ...]:
        ranks = mesh.members(rank, self.axes)
        return tuple(r for r in ranks if mesh.index(r, ["pp"]) in self.stages) if self.stages else ranks

    def __repr__(self) -> str:
        return f"{self.kind}[{'+'.join(self.axes)}]"


# For each tensor, the rows of the shards that lie end to end in it. Each is exchanged as a tensor of its own.
# A graph's op has one tensor, and takes its rows alone. Only `fsdp` gives any, and that follows autograd.
Sections = Sequence[Sequence[int]]


@dataclass(frozen=True, repr=False)
class AllGather(Collective):
    """Every rank gets all ranks' tensors, joined along dim 0. With `dtype`, they are cast before they go."""

    kind = "all_gather"
    arguments = ("ScalarType? dtype=None", "int[] sections=[]")
    is_gather = True

    dtype: Any = None
    sections: Sections = field(default=(), compare=False)

    def adjoint(self) -> Collective:
        return ReduceScatter(self.axes)

    def differing_axes(self, of_input: frozenset[str]) -> frozenset[str]:
        return of_input - set(self.axes)

    def result_shape(self, shape: Sequence[int], num_ranks: int) -> tuple[int, ...]:
        return (shape[0] * num_ranks, *shape[1:])

    def result_dtype(self, dtype: Any) -> Any:
        return self.dtype or dtype


@dataclass(frozen=True, repr=False)
class ReduceScatter(Collective):
    """Rank i gets part i, along dim 0, of the sum of all ranks' tensors."""

    kind = "reduce_scatter"
    arguments = ("int[] sections=[]",)

    sections: Sections = field(default=(), compare=False)

    def adjoint(self) -> Collective:
        return AllGather(self.axes)

    def differing_axes(self, of_input: frozenset[str]) -> frozenset[str]:
        return of_input | set(self.axes)

    def result_shape(self, shape: Sequence[int], num_ranks: int) -> tuple[int, ...]:
        return (_rows_for_each(self, shape, num_ranks), *shape[1:])


@dataclass(frozen=True)
class AllReduce(Collective):
    """Every rank gets the `sum`, `avg`, `max` or `min` of all ranks' tensors."""

    kind = "all_reduce"
    arguments = ("str op",)
    moves_rows = False
    works_in_place = True
    state_axis = "replica"

    op: str = "sum"

    def adjoint(self) -> Collective:
        if self.op not in ("sum", "avg"):
            raise NotImplementedError(f"all_reduce with {self.op} has no gradient, so detach its input")
        return self

    def differing_axes(self, of_input: frozenset[str]) -> frozenset[str]:
        return of_input - set(self.axes)

    def share_sent(self, num_ranks: int) -> float:
        """A reduce-scatter and then an all-gather."""
        return 2 * super().share_sent(num_ranks)

    def latency_factor(self, num_ranks: int) -> float:
        """The levels of a tree."""
        return max(math.log2(num_ranks) / 3, 1)

    def __repr__(self) -> str:
        return f"{self.kind}[{'+'.join(self.axes)}, {self.op}]"


@dataclass(frozen=True, repr=False)
class AllToAll(Collective):
    """Each rank cuts dim 0 into equal parts. Rank i gets part i of every rank, joined in their order."""

    kind = "all_to_all"
    is_ring = False

    def adjoint(self) -> Collective:
        return self

    def differing_axes(self, of_input: frozenset[str]) -> frozenset[str]:
        return of_input | set(self.axes)

    def result_shape(self, shape: Sequence[int], num_ranks: int) -> tuple[int, ...]:
        return (_rows_for_each(self, shape, num_ranks) * num_ranks, *shape[1:])


@dataclass(frozen=True, repr=False)
class RaggedAllToAll(Collective):
    """An all-to-all whose parts differ in size. They lie end to end, and the rows after them hold anything.

    It is launched with a table on the host: the rows for each rank, and those from each.
    """

    kind = "all_to_all"
    is_ring = False

    usual_rows: int  # that travel, for costs
    input_rows: int
    result_rows: int
    is_return: bool  # the table is that of the way out

    def adjoint(self) -> Collective:
        return RaggedAllToAll(
            self.axes, self.usual_rows, self.result_rows, self.input_rows, not self.is_return
        )

    def differing_axes(self, of_input: frozenset[str]) -> frozenset[str]:
        return of_input | set(self.axes)

    def result_shape(self, shape: Sequence[int], num_ranks: int) -> tuple[int, ...]:
        return (self.result_rows, *shape[1:])

    def num_bytes(self, mesh: RankGrid, inputs: Sequence[Any]) -> int:
        return sum(self.usual_rows * math.prod(x.shape[1:]) * x.dtype.itemsize for x in inputs)

    def sent_and_received(self, table: Any) -> tuple[list[int], list[int]]:
        out, back = table.tolist()
        return (back, out) if self.is_return else (out, back)


@dataclass(frozen=True)
class Permute(Collective):
    """Each rank sends its tensors to the one `shift` places on, around the ring."""

    kind = "permute"
    arguments = ("int shift",)
    moves_rows = False

    shift: int = 1

    def adjoint(self) -> Collective:
        return Permute(self.axes, -self.shift)

    def differing_axes(self, of_input: frozenset[str]) -> frozenset[str]:
        return of_input

    def neighbours(self, members: Sequence[int], place: int) -> tuple[int, int]:
        """The ranks that the member at `place` sends to and receives from."""
        return members[(place + self.shift) % len(members)], members[(place - self.shift) % len(members)]

    def share_sent(self, num_ranks: int) -> float:
        return float(num_ranks > 1)

    def share_leaving(self, num_ranks: int, num_nodes: int) -> float:
        """The rank at a node's edge sends it all through its own card, and the ring waits for that one."""
        return 1.0

    def latency_factor(self, num_ranks: int) -> float:
        """One hop of that ring's seven. In NCCL's model it takes 8.4 + 3.4 of the ring's 32 microseconds."""
        return 0.37

    def __repr__(self) -> str:
        return f"{self.kind}[{'+'.join(self.axes)}, {self.shift:+}]"


@dataclass(frozen=True, repr=False)
class HostCopy(Collective):
    """A copy between a rank's device and its host. It is scheduled as an exchange among no ranks."""

    moves_rows = False

    axes: tuple[str, ...] = ()

    def adjoint(self) -> Collective:
        return ToHost() if self.is_gather else ToDevice()

    def differing_axes(self, of_input: frozenset[str]) -> frozenset[str]:
        return of_input

    @property
    def axis(self) -> str:
        return "host"


class ToHost(HostCopy):
    kind = "to_host"


class ToDevice(HostCopy):
    kind = "to_device"
    is_gather = True


def in_sections(collective: AllGather | ReduceScatter, tensors: Sequence[Any]) -> list[Any]:
    """Views of each section of the tensors, which may be shards or wholes."""
    parts: list[Any] = []
    sections: Sections = collective.sections or ((),) * len(tensors)
    for x, rows in zip(tensors, sections, strict=True):
        parts += x.split([count * len(x) // sum(rows) for count in rows]) if rows else [x]
    return parts


def _rows_for_each(collective: Collective, shape: Sequence[int], num_ranks: int) -> int:
    if not shape or shape[0] % num_ranks:
        raise ValueError(f"{collective} needs a dim 0 that divides by {num_ranks}, and got {list(shape)}")
    return shape[0] // num_ranks


KINDS = (AllGather, ReduceScatter, AllReduce, AllToAll, Permute)
