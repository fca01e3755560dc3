"""A model that is built without memory, and where the values of its tensors come from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hyperlaunch.config.schema.model import LoraConfig, ModelConfig
from hyperlaunch.models.pretrained.weights import HubWeights
from hyperlaunch.models.vision.tower import Tower
from hyperlaunch.nn.slices import copy_slice
from hyperlaunch.objectives.next_token import NEXT_TOKEN
from hyperlaunch.objectives.terms import Objective

TensorSource = Callable[[tuple[int, ...], Tensor], None]  # `BuiltModel.fill`, for one name


@dataclass(frozen=True)
class BuiltModel:
    module: nn.Module  # On the meta device.
    sources: dict[str, TensorSource]
    parallel_plan: dict[str, str] | None
    vocab_size: int | None
    shape: ModelConfig | None = None  # None for the user's own model.
    hub_config: dict[str, Any] | None = None  # What `transformers` needs to load the weights, if it can.
    pretrained_dir: Path | None = None
    pretrained: HubWeights | None = None
    lora: LoraConfig = field(default_factory=LoraConfig)  # With the settings of lora.init_from.
    token_tensors: tuple[str, ...] = ()  # With data.add_tokens, those that have a row for each token.
    added_tokens: tuple[int, ...] = ()  # The ids of data.add_tokens.
    trained_tokens: tuple[int, ...] = ()  # Those whose rows train in tables that are otherwise frozen.
    notes: tuple[str, ...] = ()  # What in the pretrained folder goes unused.
    labels: tuple[str, ...] = ()  # The outputs of its head, if it has one in place of an output layer.
    objective: Objective = NEXT_TOKEN  # `sources` also has its teacher's tensors.

    tower: Tower | None = None  # If the run takes pictures.

    def with_trees(self, has_trees: bool = True) -> "BuiltModel":
        """For batches in which samples share their prefixes."""
        return replace(self, objective=replace(self.objective, has_trees=True)) if has_trees else self

    def fill(self, name: str, offsets: tuple[int, ...], out: Tensor) -> None:
        """Write the box of a parameter or buffer that starts at `offsets` and has the shape of `out`."""
        self.sources[name](offsets, out)


def copy_computed(compute: Callable[[], Tensor], offsets: tuple[int, ...], out: Tensor) -> None:
    if out.numel():
        copy_slice(compute(), offsets, out)
