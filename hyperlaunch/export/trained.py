"""The weights that a run computed with, as whole tensors."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hyperlaunch.models.merged import MergedWeights
from hyperlaunch.nn.quantized import rounded
from hyperlaunch.run_folder.checkpoint.read import Reader


@dataclass(frozen=True)
class TrainedWeights(MergedWeights):
    saved: Reader
    as_quantized: bool = True
    """Whether frozen weights have the values that `model.quantize` gave them, or those of their files."""

    def unmerged(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        if kind := self._quantized.get(name):
            compute_dtype = torch.float32 if self.saved.progress.precision == "fp32" else torch.bfloat16
            return rounded(self.saved.whole(name, torch.float32), kind, compute_dtype).to(dtype)
        return self.saved.whole(name, dtype)

    @cached_property
    def _quantized(self) -> dict[str, str | None]:
        parameters = self.built.module.named_parameters() if self.as_quantized else ()
        return {name: getattr(parameter, "quantize", None) for name, parameter in parameters}
