"""The one description of attention. Capture makes it, and sharding, costs and the choice of kernel read it.

Which keys a query sees is known by structure (causal, window, chunks, documents), and by a formula for the
rest. Formulas work on each score alone, as FlexAttention's do (Dong et al., 2024, arXiv:2412.05496). They
read *operands*, which broadcast against [batch, heads, queries, keys] and lack the queries or the keys. A
*table* is an operand of any shape that a formula indexes. So nothing has to hold a value for each score.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from hyperlaunch.compat import tree_leaves


@dataclass(frozen=True)
class Slot:
    """A value that a formula reads: the `score`, an `operand`, or the result of an earlier `step`."""

    kind: str
    index: int = 0


@dataclass(frozen=True)
class Formula:
    steps: tuple[tuple[Any, Any, Any], ...]  # each an op with its arguments and keywords
    result: Slot

    def __call__(self, operands: Sequence[Tensor], score: Tensor | None = None) -> Tensor:
        values: dict[str, Any] = {"score": [score], "operand": operands, "step": []}

        def read(x: Any) -> Any:
            return values[x.kind][x.index] if isinstance(x, Slot) else x

        for op, args, kwargs in self.steps:
            values["step"].append(op(*map_aggregate(args, read), **map_aggregate(kwargs, read)))
        return read(self.result)

    @property
    def slots(self) -> list[Slot]:
        return [leaf for leaf in tree_leaves((self.steps, self.result)) if isinstance(leaf, Slot)]

    def reads(self, operand: int) -> bool:
        return Slot("operand", operand) in self.slots


@dataclass(frozen=True)
class Attention:
    length: int  # of the keys, over all ranks
    scale: float
    causal: bool = False
    window: int | None = None  # a causal query sees this many keys, with its own
    chunk: int | None = None  # a causal query sees back to the start of its chunk of this many
    mask: Formula | None = None  # whether a key is visible, where the above allow it
    score: Formula | None = None  # what softmax gets for a scaled score, as with a soft cap or a bias
    kept: Formula | None = None  # whether dropout keeps a weight
    tables: tuple[int, ...] = ()  # the places of the tables among the operands
    is_split: bool = False  # queries, keys and values are a rank's part of the sequence; operands are whole

    @property
    def has_formulas(self) -> bool:
        return any((self.mask, self.score, self.kept))

    @property
    def mean_keys(self) -> float:
        """How many keys a query sees. Documents and formulas may hide more of them."""
        if not self.causal:
            return self.length
        reach = self.chunk or self.length
        window = min(self.window or reach, reach)
        return window - window**2 / (2 * reach)

    @property
    def name(self) -> str:
        """The text that stands for this description in a graph. `named` gives the description back."""
        words = ["causal" if self.causal else "full"]
        words += [f"{field} {size}" for field in ("window", "chunk") if (size := getattr(self, field))]
        words += [field for field in ("mask", "score", "kept") if getattr(self, field)]
        name = f"{', '.join(words)} ({hashlib.sha256(repr(self).encode()).hexdigest()[:12]})"
        _BY_NAME[name] = self
        return name

    @staticmethod
    def named(name: str) -> "Attention":
        return _BY_NAME[name]

    @staticmethod
    def of(node: Node) -> "Attention":
        """That of a call of `ops.attend`."""
        return _BY_NAME[str(node.args[3])]


_BY_NAME: dict[str, Attention] = {}


def attentions_named(arguments: Sequence[Any]) -> dict[str, Attention]:
    """Those that a node's arguments name. Another process has to `learn` them before it runs the node."""
    return {x: _BY_NAME[x] for x in arguments if isinstance(x, str) and x in _BY_NAME}


def learn(attentions: dict[str, Attention]) -> None:
    _BY_NAME.update(attentions)


@dataclass(frozen=True)
class LookUp:
    """The op of a formula that indexes a table. FlexAttention can differentiate only this spelling of it."""

    def __call__(self, table: Tensor, *indices: Tensor) -> Tensor:
        return table[indices]
