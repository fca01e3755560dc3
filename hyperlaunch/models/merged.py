"""A run's whole tensors as those of a plain model, with its adapters and its trained rows added in."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.lora import Adapter, adapters
from hyperlaunch.models.token_rows import rows_of_tables


@dataclass(frozen=True)
class MergedWeights(ABC):
    built: BuiltModel

    @abstractmethod
    def unmerged(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """One tensor of the run. The caller does not write to it."""

    def merged(self, name: str, dtype: torch.dtype) -> Tensor:
        """With its adapter and its trained rows, which are added in fp32."""
        if not self.additions(name):
            return self.unmerged(name, dtype)
        weight = self.unmerged(name).clone()
        if adapter := self._adapters.get(name):
            update = self.unmerged(adapter.b) @ self.unmerged(adapter.a)
            (weight.mT if adapter.is_transposed else weight).add_(update, alpha=adapter.scale)
        if rows := self._rows.get(name):
            weight.index_add_(
                0, torch.tensor(self.built.trained_tokens, device=weight.device), self.unmerged(rows)
            )
        return weight.to(dtype)

    def additions(self, name: str) -> list[str]:
        """The tensors that `merged` adds to this one."""
        adapter, rows = self._adapters.get(name), self._rows.get(name)
        return [*((adapter.a, adapter.b) if adapter else ()), *([rows] if rows else ())]

    @cached_property
    def _adapters(self) -> dict[str, Adapter]:
        return adapters(self.built.module)

    @cached_property
    def _rows(self) -> dict[str, str]:
        return rows_of_tables(self.built.module)
