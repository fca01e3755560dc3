"""What a run trains for. This needs no torch, so that the launcher can prepare data without it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hyperlaunch.config.job import DataSpec, Job, ModelSpec
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.data.custom_dataset import open_dataset
from hyperlaunch.data.load import Data, data_of_dataset, is_packed, load_data
from hyperlaunch.launch.ranks.supervisor import Supervisor

if TYPE_CHECKING:
    from torch import Tensor

    from hyperlaunch.engine.engine import Engine
    from hyperlaunch.models.built import BuiltModel
    from hyperlaunch.objectives.terms import Batch, Objective
    from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot
    from hyperlaunch.run_folder.initial_weights import InitialWeights


@dataclass(frozen=True)
class Launch:
    """What a task may use once the engine stands."""

    job: Job
    engine: "Engine"
    data: Data
    weights: "InitialWeights"
    folder: Path
    resumed: Path | None
    """The run's own checkpoint, if the engine has its weights."""
    samples: range | None
    """Those that this launch will train on. None in an evaluation, which writes nothing."""
    supervisor: Supervisor


class BaseTask:
    """A task owns its records, its batches, its loss, its side models and their saved state.

    The defaults are those of text and chats, with a label for each token.
    """

    description: str | None = None
    is_standard = True
    """Whether its loss runs only our own code, on one model. With a built-in model that needs no trial."""
    takes_pictures = False
    takes_trees = True
    """Whether its loss is the same if samples share their prefixes."""
    ignores_padding = True
    """Whether the rows of `data._target_` that only fill a batch get no labels."""

    def objective(self, seq_len: int) -> "Objective":
        raise NotImplementedError

    def attach(self, model: "BuiltModel", spec: ModelSpec, weights: bool = True) -> "BuiltModel":
        """The model with its loss, and with the side models that this needs."""
        return replace(model, objective=self.objective(spec.seq_len))

    def pinned(self, config: ObjectiveConfig, earlier: ObjectiveConfig) -> ObjectiveConfig:
        """With a commit for each side model. `earlier` is the checkpoint's."""
        return config

    def side_models(self) -> Mapping[str, Path]:
        """Their folders, by the keys that name them. It downloads what is missing."""
        return {}

    def is_packed(self, spec: DataSpec, training: bool = True) -> bool:
        """Whether batches carry positions. It reads no file."""
        return is_packed(spec, training)

    def load_data(
        self,
        spec: DataSpec,
        pretrained_dir: Path | None,
        vocab_size: int | None,
        show_progress: bool = False,
        training: bool = True,
    ) -> Data:
        if spec.config.target is not None:
            return data_of_dataset(spec, open_dataset(spec, vocab_size), self.ignores_padding)
        return load_data(spec, pretrained_dir, vocab_size, show_progress, training)

    def name_document(self, number: int) -> str:
        """For `data show`. A sequence's documents count from 1."""
        return f"document {number}"

    def prepare(self, launch: Launch) -> None:
        """Called on all ranks, ahead of the first step or evaluation."""

    def complete(self, batch: "Batch", per_row: Callable[["Batch", str], "Tensor"]) -> "Batch":
        """For `verify`: a batch with what `prepare` would add. `per_row` runs the model that is verified."""
        return batch

    def save_state(self, snapshot: "Snapshot") -> None:
        """Add what a later `prepare` will need to a checkpoint."""
