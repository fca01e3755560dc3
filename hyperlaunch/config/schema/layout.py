"""How ranks form a mesh and share a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from hyperlaunch.config.schema.pass_config import AXES, PassConfig
from hyperlaunch.errors import InputError


@dataclass(frozen=True)
class Mesh:
    """The size of each axis. Ranks count through `tp` fastest, so tensor parallelism stays on a node."""

    batch_axes: ClassVar[tuple[str, ...]] = ("replica", "fsdp", "ep")  # their ranks get different sequences
    token_axes: ClassVar[tuple[str, ...]] = ("cp",)  # their ranks get different tokens of a sequence
    shard_axes: ClassVar[tuple[str, ...]] = (
        "fsdp",
        "ep",
        *token_axes,
    )  # FSDP splits each parameter over these
    expert_shard_axes: ClassVar[tuple[str, ...]] = ("fsdp", *token_axes, "tp")  # and a rank's experts

    pp: int = 1
    replica: int = 1
    fsdp: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, config: PassConfig, world_size: int) -> "Mesh":
        """Data parallelism takes the ranks that the other axes leave."""
        asked = {
            "pp.stages": config.pp.stages,
            "fsdp.replicas": config.fsdp.replicas,
            "ep.size": config.ep.size,
            "cp.size": config.cp.size,
            "tp.size": config.tp.size,
        }
        taken = config.min_world_size
        if world_size % taken:
            factors = " x ".join(f"{name}={size}" for name, size in asked.items() if size > 1)
            raise InputError(
                f"{factors} needs a multiple of {taken} ranks, and there are {world_size}. Use "
                f"{_nearest_multiples(world_size, taken)} ranks (launch.nproc_per_node x launch.nnodes), "
                f"or sizes whose product is one of {divisors(world_size)}."
            )
        left = world_size // taken
        replica, fsdp = (config.fsdp.replicas, left) if config.fsdp.enabled else (left, 1)
        return cls(config.pp.stages, replica, fsdp, config.cp.size, config.tp.size, config.ep.size)

    @property
    def world_size(self) -> int:
        return self.size(AXES)

    @property
    def num_data_ranks(self) -> int:
        return self.size(self.batch_axes)

    def replicated_axes(self, split_axes: Sequence[str]) -> tuple[str, ...]:
        """The axes along which a stage's ranks hold copies of a tensor that is split over `split_axes`."""
        return tuple(axis for axis in AXES if axis != "pp" and axis not in split_axes)

    def describe(self) -> str:
        """The axes of more than one rank, as in `pp=2, fsdp=4`."""
        return ", ".join(f"{axis}={size}" for axis in AXES if (size := self.size([axis])) > 1) or "one rank"

    def size(self, axes: Sequence[str]) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def stride(self, axis: str) -> int:
        return self.size(AXES[AXES.index(axis) + 1 :])

    def index(self, rank: int, axes: Sequence[str]) -> int:
        """The place of `rank` among the ranks that differ from it only along `axes`."""
        index = 0
        for axis in sorted(axes, key=AXES.index):
            index = index * getattr(self, axis) + rank // self.stride(axis) % getattr(self, axis)
        return index

    def members(self, rank: int, axes: Sequence[str]) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, itself included, in rising order."""
        ranks = [rank - sum(self.index(rank, [axis]) * self.stride(axis) for axis in axes)]
        for axis in axes:
            ranks = [first + i * self.stride(axis) for first in ranks for i in range(getattr(self, axis))]
        return tuple(sorted(ranks))


@dataclass(frozen=True)
class BatchShape:
    """What a step consumes. `packed` batches hold several documents in a sequence, and carry positions."""

    global_batch_size: int
    micro_batch_size: int
    seq_len: int
    packed: bool = False
    cut_from: "BatchShape | None" = None  # the run's own shape, if this one leaves out padding
    varies: bool = False  # a step has as many sequences as it needs, and `global_batch_size` is only usual

    @property
    def uncut(self) -> "BatchShape":
        return self.cut_from or self

    @property
    def most_documents(self) -> int:
        """In a sequence. Cutting off its padding leaves them all."""
        return max_documents(self.uncut.seq_len)

    @property
    def num_tokens_of_a_micro_batch(self) -> int:
        return self.micro_batch_size * self.seq_len

    def num_micro_batches(self, mesh: Mesh) -> int:
        return self.global_batch_size // (mesh.num_data_ranks * self.micro_batch_size)

    def fitted_to(self, mesh: Mesh) -> "BatchShape":
        """One that `varies` is rounded up to suit any schedule, and to a program that adds up gradients."""
        if not self.varies:
            return self
        unit = mesh.num_data_ranks * self.micro_batch_size
        count = max(math.ceil(self.global_batch_size / unit), 2)
        return replace(self, global_batch_size=unit * (count + -count % mesh.pp))

    def rows(self, mesh: Mesh, rank: int) -> range:
        """The sequences of the global batch that `rank` works on."""
        share = self.global_batch_size // mesh.num_data_ranks
        first = share * mesh.index(rank, mesh.batch_axes)
        return range(first, first + share)


def max_documents(seq_len: int) -> int:
    """The most documents in a packed sequence, padding included. GPU attention needs a static bound."""
    return min(seq_len, max(32, seq_len // 64))


def max_pairs(seq_len: int) -> int:
    """The most pairs of answers in a sequence. One whose answers share no token is two documents."""
    return max((max_documents(seq_len) - 1) // 2, 1)


def check_batch(batch: BatchShape, config: PassConfig, mesh: Mesh) -> None:
    """Refuse a batch that the data ranks, or the pipeline schedule, cannot share."""
    unit = mesh.num_data_ranks * batch.micro_batch_size
    given = f"train.global_batch_size={batch.global_batch_size}"
    parts = f"{mesh.num_data_ranks} data ranks x micro_batch_size {batch.micro_batch_size}"
    if batch.global_batch_size % unit:
        options = _nearest_multiples(batch.global_batch_size, unit)
        raise InputError(f"{given} does not divide by {unit} ({parts}). Use {options}.")
    count, schedule = batch.num_micro_batches(mesh), config.pp.schedule
    gives = f"{given} gives {count} micro-batches ({parts}), and pp.schedule={schedule} needs"
    if schedule == "interleaved" and count % mesh.pp:
        options = _nearest_multiples(batch.global_batch_size, unit * mesh.pp)
        raise InputError(f"{gives} a multiple of pp.stages={mesh.pp}. Use {options}.")
    if schedule != "gpipe" and count < mesh.pp:
        raise InputError(
            f"{gives} at least pp.stages={mesh.pp}. Use {unit * mesh.pp} or more, or pp.schedule=gpipe."
        )


def check_depth(config: PassConfig, num_layers: int) -> None:
    """Refuse more virtual stages than the model has repeated blocks."""
    pp = config.pp
    if pp.num_virtual_stages > max(num_layers, 1):
        asked = f"pp.stages={pp.stages}" + (f" x pp.chunks={pp.chunks}" if pp.chunks > 1 else "")
        raise InputError(
            f"{asked} needs {pp.num_virtual_stages} layers, and the model has {num_layers}. "
            f"Use {'a product of ' if pp.chunks > 1 else ''}{max(num_layers, 1)} or less."
        )


def check_experts(config: PassConfig, num_experts: int, world_size: int | None) -> None:
    """Refuse an `ep.size` that cannot share out the experts. A dense model has 0 of them."""
    size = config.ep.size
    if not num_experts:
        config.ep.refuse_unused(
            ("size", "mode"), "a model that has no routed experts", "Use ep.size=1 and ep.mode=auto"
        )
        return
    num_ranks, rest = divmod((world_size or 0) * size, config.min_world_size)
    if rest:  # the other axes are at fault, and the mesh says so
        num_ranks = 0
    if num_experts % size or num_ranks % size:
        what = f"{num_experts} experts" if num_experts % size else f"{num_ranks} data ranks"
        in_each = " in each of fsdp.replicas" * (config.fsdp.replicas > 1 and not num_experts % size)
        raise InputError(
            f"ep.size={size} does not divide the {what}{in_each}. Use one of "
            f"{divisors(math.gcd(num_experts, num_ranks))}."
        )


def divisors(number: int) -> str:
    """For a message: the sizes that divide `number`, as far as anyone would use them."""
    return ", ".join(str(n) for n in range(1, min(number, 1024) + 1) if number % n == 0)


def _nearest_multiples(value: int, unit: int) -> str:
    below = value // unit * unit
    return f"{below} or {below + unit}" if below else str(unit)
