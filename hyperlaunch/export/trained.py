"""The weights that a run computed with, as whole tensors."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.lora import Adapter, adapters
from hyperlaunch.models.token_rows import rows_of_tables
from hyperlaunch.nn.quantized import rounded
from hyperlaunch.run_folder.checkpoint.read import Reader


@dataclass(frozen=True)
class TrainedWeights:
    built: BuiltModel
    saved: Reader
    as_quantized: bool = True
    """Whether frozen weights have the values that `model.quantize` gave them, or those of their files."""

    def unmerged(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        if kind := self._quantized.get(name):
            compute_dtype = torch.float32 if self.saved.progress.precision == "fp32" else torch.bfloat16
            return rounded(self.saved.whole(name, torch.float32), kind, compute_dtype).to(dtype)
        return self.saved.whole(name, dtype)

    def merged(self, name: str, dtype: torch.dtype) -> Tensor:
        """With its adapter and its trained rows, which are added in fp32."""
        if name not in self._adapters and name not in self._rows:
            return self.unmerged(name, dtype)
        weight = self.unmerged(name)
        if adapter := self._adapters.get(name):
            update = self.unmerged(adapter.b) @ self.unmerged(adapter.a)
            (weight.mT if adapter.is_transposed else weight).add_(update, alpha=adapter.scale)
        if rows := self._rows.get(name):
            weight.index_add_(0, torch.tensor(self.built.trained_tokens), self.unmerged(rows))
        return weight.to(dtype)

    @cached_property
    def _adapters(self) -> dict[str, Adapter]:
        return adapters(self.built.module)

    @cached_property
    def _rows(self) -> dict[str, str]:
        return rows_of_tables(self.built.module)

    @cached_property
    def _quantized(self) -> dict[str, str | None]:
        parameters = self.built.module.named_parameters() if self.as_quantized else ()
        return {name: getattr(parameter, "quantize", None) for name, parameter in parameters}
