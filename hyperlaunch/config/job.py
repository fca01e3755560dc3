"""A recipe once it is settled, and the part of it that each builder reads.

    Run (as asked) -> train/resolve.py -> Job (as settled) -> the ranks

A builder takes its own spec, and so cannot come to depend on the rest of the recipe.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from hyperlaunch.config.from_environment import written_tree
from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.config.schema.generation import GenerationConfig
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.model import LoraConfig, ModelConfig
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.schema.training import OptimizerConfig
from hyperlaunch.machine.urls import Place, place_of


@dataclass(frozen=True)
class ModelSpec:
    config: ModelConfig
    seq_len: int
    seed: int = 0
    lora: LoraConfig = field(default_factory=LoraConfig)
    data: DataConfig = field(default_factory=DataConfig)  # for its tokenizer and its added tokens
    search_path: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # the outputs of a head, if that takes the place of the output layer


@dataclass(frozen=True)
class TaskSpec:
    config: ObjectiveConfig
    search_path: tuple[str, ...] = ()
    generation: GenerationConfig = field(default_factory=GenerationConfig)


@dataclass(frozen=True)
class Sharing:
    """What the model and the loss mean for `data.share_prefixes`."""

    why_not: str | None = None  # the reason, if they have turned it off
    length_limits: tuple[int, ...] = ()  # the model treats a longer sample's tokens otherwise


@dataclass(frozen=True)
class DataSpec:
    config: DataConfig
    seq_len: int
    seed: int
    pretrained: str | None  # whose tokenizer is the default
    written_args: Any  # data.args, with references to the environment in place of their values
    search_path: tuple[str, ...]
    sharing: Sharing = Sharing()


@dataclass(frozen=True)
class EngineSpec:
    passes: PassConfig
    is_eager: bool = False
    hardware: Hardware | None = None
    seed: int = 0
    search_path: tuple[str, ...] = ()


@dataclass(frozen=True)
class OptimizerSpec:
    config: OptimizerConfig
    max_grad_norm: float | None = None
    keeps_average: bool = False
    seed: int = 0
    search_path: tuple[str, ...] = ()


@dataclass(frozen=True)
class Job:
    recipe: Run
    """With its hub commits and its adapter's settings pinned, and packing off where it is unsafe."""
    why_eager: str | None = None
    """What kept engine=auto from capturing the model."""
    sharing: Sharing = Sharing()

    @property
    def folder(self) -> Place:
        return place_of(self.recipe.run.dir)

    @property
    def model(self) -> ModelSpec:
        run, labels = self.recipe, self.recipe.objective.head_labels
        return ModelSpec(
            run.model, run.train.seq_len, run.run.seed, run.lora, run.data, run.search_path, labels
        )

    @property
    def task(self) -> TaskSpec:
        return TaskSpec(self.recipe.objective, self.recipe.search_path, self.recipe.generation)

    @property
    def data(self) -> DataSpec:
        run, args = self.recipe, written_tree(self.recipe)["data"]["args"]
        return DataSpec(
            run.data,
            run.train.seq_len,
            run.run.seed,
            run.model.pretrained,
            args,
            run.search_path,
            self.sharing,
        )

    @property
    def engine(self) -> EngineSpec:
        run = self.recipe
        is_eager = run.pass_config.engine == "eager" or self.why_eager is not None
        return EngineSpec(run.pass_config, is_eager, run.hardware, run.run.seed, run.search_path)

    @property
    def optimizer(self) -> OptimizerSpec:
        run, keeps_average = self.recipe, self.recipe.train.ema_decay is not None
        return OptimizerSpec(
            run.optimizer, run.train.max_grad_norm, keeps_average, run.run.seed, run.search_path
        )

    @property
    def targets(self) -> list[str]:
        """The dotted names of the user's own code."""
        run = self.recipe
        sections: list[Any] = [run.model, run.objective, run.data, run.optimizer, run.lr_schedule]
        sections += [*run.train.callbacks, *run.pass_config.passes.extra]
        names = [section.target for section in sections]
        return [name for name in (*names, *run.objective.rewards, run.objective.environment) if name]

    def with_sections(self, **sections: Any) -> "Job":
        return replace(self, recipe=replace(self.recipe, **sections))

    def in_folder(self, folder: str | Place) -> "Job":
        return self.with_sections(run=replace(self.recipe.run, dir=str(folder)))
