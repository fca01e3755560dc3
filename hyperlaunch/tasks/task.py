"""What a run trains for. This needs no torch, so that the launcher can prepare data without it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hyperlaunch.config.job import DataSpec, Job, ModelSpec
from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.data.custom_dataset import open_dataset
from hyperlaunch.data.load import Data, data_of_dataset, is_packed, load_data
from hyperlaunch.data.run_length import RunLength
from hyperlaunch.data.samples import Arrays
from hyperlaunch.engine.trimming import Longest, Trimmer, TypicalSteps
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.machine.urls import Place

if TYPE_CHECKING:
    from torch import Tensor

    from hyperlaunch.engine.engine import Engine
    from hyperlaunch.models.built import BuiltModel
    from hyperlaunch.objectives.terms import Batch, Objective
    from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot
    from hyperlaunch.run_folder.folder import RunFolder
    from hyperlaunch.run_folder.initial_weights import InitialWeights
    from hyperlaunch.run_folder.step_log import Row
    from hyperlaunch.sampling.sampler import Sampler
    from hyperlaunch.tasks.batches import Batches


@dataclass(frozen=True)
class Launch:
    """What a task may use once the engine stands."""

    job: Job
    engine: "Engine"
    data: Data
    weights: "InitialWeights"
    folder: Path
    """Where files are written."""
    home: Place
    """Where earlier launches' files are read: `folder`, or the run's URL."""
    resumed: Place | None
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

    def check_model(self, job: Job, model: "BuiltModel") -> None:
        """Refuse a model that `prepare` could not work with, before it is compiled."""

    def pinned(self, config: ObjectiveConfig, earlier: ObjectiveConfig) -> ObjectiveConfig:
        """With a commit for each side model. `earlier` is the checkpoint's."""
        return config

    def settled(self, job: Job, downloads_data: bool = True) -> Job:
        """With the keys filled in that the model or the data decide. A plan downloads no data set."""
        return job

    def side_models(self) -> Mapping[str, Path]:
        """Their folders, by the keys that name them. It downloads what is missing."""
        return {}

    def is_packed(self, spec: DataSpec, training: bool = True) -> bool:
        """Whether batches carry positions. It reads no file."""
        return is_packed(spec, training)

    def has_trees(self, config: DataConfig) -> bool:
        """Whether samples will share their prefixes, as far as that is known without reading a file."""
        return config.share_prefixes is True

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

    def longest_rows(self, job: Job, data: Data) -> Longest:
        """With `typical_steps`, this decides the shapes of the engine's programs."""
        from hyperlaunch.engine.batches import longest_rows

        return longest_rows(data, job.recipe.train.seq_len)

    def typical_steps(self, job: Job, data: Data) -> TypicalSteps:
        from hyperlaunch.engine.batches import typical_steps

        return typical_steps(data.train, RunLength(job.recipe.train, len(data.train)))

    def prepare(self, launch: Launch) -> None:
        """Called on all ranks, ahead of the first step or evaluation."""

    def batches(self, launch: Launch, folder: "RunFolder", trimmer: Trimmer) -> "Batches":
        from hyperlaunch.tasks.batches import DataBatches

        return DataBatches(launch.data.train, launch.engine, trimmer, folder.start.length)

    def evaluate(self, launch: Launch, step: int) -> "Row":
        """A row of eval.jsonl, for the weights after `step`. Collective."""
        from hyperlaunch.tasks.evaluation import evaluate

        assert launch.data.eval is not None
        return evaluate(launch.engine, launch.data.eval, launch.job.recipe.eval, launch.supervisor)

    def sampler(self) -> "Sampler | None":
        """The task's own, if it has one. It is idle, and may be given any weights until the next step."""
        return None

    def example(self, job: Job, data: Data) -> tuple[Arrays, list[int] | None]:
        """For `verify`: a global batch, and the real tokens of its rows if they may end in padding."""
        samples, indices = data.train, range(job.recipe.train.global_batch_size)
        lengths = samples.lengths(samples.row_numbers(indices)) if samples.has_padding else None
        return samples.arrays(indices), lengths

    def complete(self, batch: "Batch", per_row: Callable[["Batch", str], "Tensor"]) -> "Batch":
        """For `verify`: a batch with what `prepare` would add. `per_row` runs the model that is verified."""
        return batch

    def save_state(self, snapshot: "Snapshot") -> None:
        """Add what a later `prepare` will need to a checkpoint."""

    def close(self) -> None:
        """The launch ends, well or not. It speaks to no other rank."""
