"""What an objective gets and what it returns."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.data.samples import SUBTREE_ENDS
from hyperlaunch.errors import CannotCapture, InputError
from hyperlaunch.nn.experts.stacked import as_routed_experts
from hyperlaunch.nn.lengths import running_on
from hyperlaunch.objectives.pictures import PICTURES, TowerSpec

Batch = Mapping[str, Tensor]
Function = TypeVar("Function", bound=Callable[..., Any])
IS_SAMPLE = "is_sample"  # for each row: false where it only fills the last batch of an epoch
TEACHER = "objective.teacher"  # the teacher's place among the model's modules
_LENGTH = "seq_len"
# A term is a field of a row of metrics, and with eval_ ahead of it of an evaluation's.
FIELDS_OF_A_ROW = {"step", "epoch", "grad_norm", "lr", "tokens_per_s", "step_s", "peak_memory_bytes", "mfu"}
FIELDS_OF_A_ROW |= {"counted_tokens", "loss_scale", "tokens", "perplexity", "data_id"}
FIELDS_OF_A_ROW |= {"real_tokens", "real_tokens_per_s"}


@dataclass(frozen=True)
class Term:
    """The sum of `values` over the global batch, divided by a count. `values` has the batch's rows first.

    `count` names a tensor of the batch, whose sum is the count. For `labels`, it is the number of those that
    are not negative. Without it, each element of `values` counts once.

    The loss is the sum of all terms, each times its `weight`. One of weight 0 is only reported.
    """

    values: Tensor
    count: str | None = None
    weight: float = 1.0


class CrossEntropy(NamedTuple):
    """A term of weight 1 over the counted tokens. Its gradient is known, so one pass over the logits does."""

    logits: Tensor
    labels: Tensor


class PerRow(NamedTuple):
    """No term: values that evaluation gives back for each row."""

    values: Tensor


class Row(NamedTuple):
    """One row of a tensor of the batch."""

    dtype: torch.dtype
    shape: tuple[int, ...] = ()

    def fits(self, array: np.ndarray) -> bool:
        return array.shape == self.shape and array.dtype.kind in (
            "biuf" if self.dtype.is_floating_point else "biu"
        )


def takes(**tensors: Any) -> Callable[[Function], Function]:
    """Declare an objective's batch: for each tensor its type and the shape of one row, which may be empty.

    @takes(images=(torch.float32, 3, 32, 32), labels=torch.int64, tokens=(torch.int64, "seq_len"))
    """
    declared = {name: row if isinstance(row, tuple) else (row,) for name, row in tensors.items()}
    for name, row in declared.items():
        are_sizes = all(size == _LENGTH or (isinstance(size, int) and size > 0) for size in row[1:])
        if not row or not isinstance(row[0], torch.dtype) or not are_sizes:
            raise InputError(
                f"takes({name}={tensors[name]}) needs a type and then sizes, as in (torch.float32, 3, 32) or "
                f'(torch.int64, "{_LENGTH}").'
            )
    if not declared or IS_SAMPLE in declared:
        raise InputError(f"takes() needs the names of some tensors, and {IS_SAMPLE} is taken. Rename it.")

    def declare(function: Function) -> Function:
        function.batch = declared  # type: ignore[attr-defined]
        return function

    return declare


@dataclass(frozen=True)
class Objective:
    function: Callable[[nn.Module, Batch], Any]
    declared: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # as `takes` has them
    takes_tokens: bool = True  # beside the declared tensors: tokens, labels and, if packed, positions
    is_custom: bool = False  # the user has written it
    is_plain: bool = False  # it is the cross entropy alone
    reads: Mapping[str, float | None] = field(default_factory=dict)  # the model's losses, with their weights
    teacher: nn.Module | None = None
    tower: TowerSpec | None = None  # the model's, if batches have pictures
    has_trees: bool = False  # the documents of a packed batch branch, and it has `SUBTREE_ENDS`

    def inputs(self, batch: BatchShape) -> dict[str, Row]:
        return self.rows(batch.seq_len, batch.packed)

    def rows(self, seq_len: int, packed: bool = False) -> dict[str, Row]:
        names = ("tokens", "labels", *["positions"] * packed) if self.takes_tokens else ()
        names += (SUBTREE_ENDS,) if self.has_trees and packed else ()
        names += (PICTURES,) if self.tower else ()
        rows = dict.fromkeys(names, Row(torch.int64, (seq_len,)))
        for name, (dtype, *shape) in self.declared.items():
            rows[name] = Row(dtype, tuple(seq_len if size == _LENGTH else size for size in shape))
        return rows if self.is_plain else rows | {IS_SAMPLE: Row(torch.bool)}

    @property
    def may_count_padding(self) -> bool:
        """A term that the user or the model computes may be a mean over all tokens of a row."""
        return self.is_custom or any(weight is not None for weight in self.reads.values())

    @property
    def has_sequences(self) -> bool:
        return self.takes_tokens or any(_LENGTH in row for row in self.declared.values())

    def beside(self, model: nn.Module) -> "ModelWithLoss":
        return ModelWithLoss(model, self)


class ModelWithLoss(nn.Module):
    """A model with its objective, so that one `functional_call` reaches its state and the teacher's."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model, self.teacher, self._function = model, objective.teacher, objective.function

    def forward(self, batch: Batch) -> Any:
        with running_on(batch):
            return self._function(self.model, batch)

    def by_prefix(self) -> dict[str, nn.Module]:
        """The models, by what stands ahead of their own names in a step's."""
        return {"": self.model} | ({} if self.teacher is None else {TEACHER: self.teacher})

    def module_at(self, path: str) -> nn.Module:
        """By its path in a step."""
        return self.get_submodule(_own_path(path))

    def named_state(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for prefix, module in self.by_prefix().items()
            for name, tensor in (*module.named_parameters(prefix), *module.named_buffers(prefix))
        }

    def call(self, state: Mapping[str, Tensor], batch: Batch, may_assign: bool = False) -> Any:
        """What the objective returns for `state`, which has the names of `named_state`."""
        paths = {name: _own_path(name) for name in state}
        given = {paths[name]: tensor for name, tensor in state.items()}
        with as_routed_experts(self):
            results = torch.func.functional_call(self, given, (batch,))
        for name, tensor in state.items():
            if given[paths[name]] is not tensor and not may_assign:
                raise CannotCapture(
                    f"{type(self.model).__name__}.forward assigns to {name}. State that changes in forward "
                    "would differ from layout to layout. Leave it constant."
                )
        return results


def _own_path(name: str) -> str:
    """Within a `ModelWithLoss`, from the name in a step."""
    return name.removeprefix("objective.") if name.startswith(f"{TEACHER}.") else f"model.{name}"


def check_terms(terms: Any, inputs: Mapping[str, Row], has_experts: bool) -> None:
    """Refuse what an objective has returned, unless that is named terms."""
    if not isinstance(terms, Mapping) or not terms:
        raise InputError(
            f"The objective returns {'no term' if terms == {} else f'a {type(terms).__name__}'}. Return "
            'named terms, as in {"error": Term(a value for each row)}.'
        )
    counts = [name for name, row in inputs.items() if not row.dtype.is_floating_point]
    for name, term in terms.items():
        if isinstance(term, CrossEntropy | PerRow):
            continue
        if not isinstance(term, Term) or not isinstance(term.values, Tensor):
            raise InputError(
                f"The objective's {name} is no Term of a tensor. Wrap it: hyperlaunch.Term(values)."
            )
        if not isinstance(term.weight, int | float) or not math.isfinite(term.weight):
            raise InputError(
                f"The weight of the objective's {name} is no finite number. Use one such as 0.1."
            )
        others = [getattr(x, "weight", 1) for x in terms.values() if x is not term]
        is_the_loss = term.weight == 1 and not any(others)
        is_taken = name in FIELDS_OF_A_ROW or (has_experts and str(name).startswith("moe_"))
        if not str(name).isidentifier() or is_taken or (name == "loss" and not is_the_loss):
            raise InputError(f"A term cannot be called {name!r} in metrics.jsonl. Use a word such as error.")
        if term.count is not None and (not isinstance(term.count, str) or term.count not in counts):
            raise InputError(
                f"The count of the objective's {name} must be known before the step runs. Name one of the "
                f"batch's tensors of integers ({', '.join(counts)}), or give none."
            )


def without_rows(name: str, values: Tensor) -> str:
    """The message for a term whose values do not have the batch's rows first."""
    return (
        f"the term {name} has shape {list(values.shape)}, and no value for each row. What is reduced over a "
        'micro-batch depends on the layout. Keep the rows as dim 0, as reduction="none" does.'
    )


def first_count(inputs: Mapping[str, Row]) -> str:
    """The tensor that counts a step's tokens, or else its rows."""
    labels = inputs.get("labels")
    return "labels" if labels and not labels.dtype.is_floating_point else IS_SAMPLE


def count_of(name: str, batch: Batch) -> Tensor:
    """The count that a term names, over these rows."""
    counted = batch[name] >= 0 if name == "labels" else batch[name]
    if IS_SAMPLE not in batch:
        return counted.sum()
    return (counted.reshape(len(counted), -1).sum(1) * batch[IS_SAMPLE].to(counted.device)).sum()
