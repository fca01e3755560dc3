"""An engine's weights for a server: whole, one at a time, and under the names of an export's files."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.engine.engine import Engine
from hyperlaunch.engine.whole import WholeTensors
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.lora import adapters
from hyperlaunch.models.merged import MergedWeights
from hyperlaunch.models.multimodal import carried_factors
from hyperlaunch.models.pretrained.adapter_config import PREFIX, write_settings
from hyperlaunch.models.pretrained.adapter_weights import factor_names
from hyperlaunch.models.pretrained.checkpoint_class import ModulePaths
from hyperlaunch.models.stored_tensors import StoredTensor, stored_tensors


class PolicyWeights:
    """Making one is collective. With `merged=False`, the tensors lack their adapters and trained rows."""

    def __init__(self, model: BuiltModel, engine: Engine) -> None:
        self._model, self._engine, self._whole = model, engine, WholeTensors(engine)

    def stored(
        self, dtype: torch.dtype, everything: bool, merged: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """On the device. Every rank must run this to its end, and none may write to a tensor.

        Without `everything`, it gives only those that training changes.
        """
        for name, tensor in self._tensors(dtype, everything, merged).items():
            yield name, tensor.read().to(self._engine.world.device).contiguous()

    def stored_shapes(
        self, dtype: torch.dtype, everything: bool, merged: bool = True
    ) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """Of what `stored` gives, in its order. It speaks to no other rank."""
        tensors = self._tensors(dtype, everything, merged)
        return {name: (tuple(x.like.shape), x.like.dtype) for name, x in tensors.items()}

    @property
    def trains_only_factors(self) -> bool:
        """Whether the policy is `stored(merged=False)`, which never changes, with `adapter` beside it."""
        found, state = adapters(self._model.module).values(), self._engine.layout.state
        if not found or self._engine.target.config.moe.bias_rate or carried_factors(self._model.module):
            return False
        factors = {name for adapter in found if adapter.is_of_layer for name in (adapter.a, adapter.b)}
        is_all_of_layers = len(factors) == 2 * len(found) and not self._model.trained_tokens
        return is_all_of_layers and {name for name, spec in state.items() if spec.trainable} <= factors

    @property
    def is_plain_adapter(self) -> bool:
        """The same, on a base that is neither rounded nor grown."""
        is_rounded = any(spec.quantize for spec in self._engine.layout.state.values())
        return self.trains_only_factors and not is_rounded and not self._model.added_tokens

    def adapter(self, dtype: torch.dtype) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """A PEFT adapter: its tensors, on the CPU, and its config. For `trains_only_factors`. Collective."""
        module, theirs = self._model.module, ModulePaths(self._model).theirs
        tensors = {
            PREFIX + in_peft: self._whole.get(name, dtype).to("cpu", copy=True)
            for name, in_peft in factor_names(module, theirs).items()
        }
        found = adapters(module)
        return tensors, write_settings(self._model.lora) | {
            "target_modules": sorted(theirs(name.removesuffix(".weight")) for name in found),
            "fan_in_fan_out": any(adapter.is_transposed for adapter in found.values()),
        }

    def _tensors(self, dtype: torch.dtype, everything: bool, merged: bool) -> dict[str, StoredTensor]:
        weights = _EngineWeights(self._model, self._whole, merged)
        tensors = stored_tensors(weights, dtype, with_other_parts=everything)
        return {
            stored: tensor
            for stored, tensor in tensors.items()
            if everything or any(map(weights.may_change, tensor.names))
        }


@dataclass(frozen=True)
class _EngineWeights(MergedWeights):
    whole: WholeTensors
    merges: bool

    def unmerged(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.whole.get(name, dtype)

    def additions(self, name: str) -> list[str]:
        return super().additions(name) if self.merges else []

    def may_change(self, name: str) -> bool:
        return any(map(self.whole.may_change, [name, *self.additions(name)]))
