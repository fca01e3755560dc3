"""Everything that one launch needs to know, resolved and frozen."""

import math
import os
from dataclasses import dataclass, field, replace
from typing import Any

from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.config.schema.generation import GenerationConfig
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.keys import OnResume, Section, key
from hyperlaunch.config.schema.launch import LaunchConfig
from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.config.schema.model import LoraConfig, ModelConfig
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.config.schema.training import (
    CheckpointConfig,
    EvalConfig,
    LogConfig,
    LrScheduleConfig,
    OptimizerConfig,
    ProfileConfig,
    TrainConfig,
)
from hyperlaunch.errors import InputError


@dataclass(frozen=True)
class RunConfig(Section):
    prefix = "run"
    dir: str = key(
        "",
        "The folder for metrics, logs and checkpoints, or a URL such as s3://bucket/key. One that holds a "
        "run resumes it. null: a new folder under ./runs.",
        or_url=True,
    )
    seed: int = key(
        0,
        "Decides the initial weights, the order of the data and dropout.",
        minimum=0,
        on_resume=OnResume.REFUSE,
    )


@dataclass(frozen=True)
class Reference:
    """What was written for the key `name`, whose value comes from environment variables."""

    name: str
    written: Any
    variables: tuple[str, ...]
    folder: str | None = None
    """For a path, what it is relative to."""

    @property
    def unset(self) -> list[str]:
        return [name for name in self.variables if name not in os.environ]


@dataclass(frozen=True)
class Run:
    """The sections of a recipe. Paths are absolute. The keys of `pass_config` stand at the top level."""

    run: RunConfig = field(default_factory=RunConfig)
    launch: LaunchConfig = field(default_factory=LaunchConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    lr_schedule: LrScheduleConfig = field(default_factory=LrScheduleConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    log: LogConfig = field(default_factory=LogConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    pass_config: PassConfig = field(default_factory=PassConfig)
    hardware: Hardware | None = None
    # The folders that a `_target_` is imported from: the recipes' own, then the working folder.
    search_path: tuple[str, ...] = ()
    # No one named run.dir, so the same command would pick another folder.
    dir_is_generated: bool = field(default=False, compare=False)
    # These stand in for their keys' values wherever the run is stored or shown.
    references: tuple[Reference, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        objective = self.objective
        if objective.prompts_per_step is not None:  # The samples of such a run are its prompts.
            train = replace(self.train, global_batch_size=objective.prompts_per_step)
            object.__setattr__(self, "train", train)
        self._check_records()
        if objective.has_head and self.model.is_builtin and not self.model.has_attention:
            raise InputError(f"objective={objective.kind} puts no head on model.kind=shift. Use llama.")

    def _check_records(self) -> None:
        fields, kind = self.data.fields, self.objective.kind
        given = f"objective={kind}"
        if kind == "classify":
            fields.refuse_unused(("input_ids", "labels"), given, "Use data.fields.text and .label")
            self.data.refuse_unused(["_target_"], given, "Name files of labelled texts in data.path")
        else:
            fields.refuse_unused(
                ("text_pair", "label"), "this objective", "Remove it, or use objective=classify"
            )
        if kind in ("dpo", "reward"):
            others = ("text", "completion", "messages", "input_ids", "labels")
            fields.refuse_unused(others, given, "Use data.fields.prompt, .chosen and .rejected")
            self.data.refuse_unused(["_target_"], given, "Name files of pairs in data.path")
        else:
            fields.refuse_unused(("chosen", "rejected"), "this objective", "Remove it, or use objective=dpo")

    def batch_shape(self, packed: bool) -> BatchShape:
        train = self.train
        if not self.objective.is_online:
            return BatchShape(train.global_batch_size, train.micro_batch_size, train.seq_len, packed)
        num_rows = train.global_batch_size * self._rows_of_a_group(packed)
        return BatchShape(num_rows, train.micro_batch_size, train.seq_len, packed, varies=True)

    def _rows_of_a_group(self, packed: bool) -> int:
        """Those that its longest answers fill. Where memory grows with a step's rows, one for each answer."""
        num_answers, pp = self.objective.group_size, self.pass_config.pp
        if not packed or self.data.pictures or (pp.stages > 1 and pp.schedule == "gpipe"):
            return num_answers
        return math.ceil(num_answers * self.generation.max_tokens / self.train.seq_len)
