"""Learn a frozen teacher's distribution over each next token."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hyperlaunch.config.job import ModelSpec
from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.errors import InputError
from hyperlaunch.hub.model_files import local_model, resolve_pretrained, weight_files
from hyperlaunch.hub.pins import pin_model
from hyperlaunch.tasks.task import BaseTask

if TYPE_CHECKING:
    from hyperlaunch.models.built import BuiltModel

_KEY = "objective.teacher"


class Distill(BaseTask):
    is_standard = False
    _teacher_size: int | None = None  # of its vocabulary, once it is attached

    def __init__(self, config: ObjectiveConfig) -> None:
        assert config.teacher is not None
        self._config, self._teacher = config, config.teacher
        self.description = f"distill from {config.teacher}"

    def attach(self, model: "BuiltModel", spec: ModelSpec, weights: bool = True) -> "BuiltModel":
        from hyperlaunch.models.build import build_model
        from hyperlaunch.objectives.distill import distill
        from hyperlaunch.objectives.terms import TEACHER, Objective
        from hyperlaunch.tasks.teacher import matched_teacher

        config = self._config
        with _speaking_of_teacher():
            named = ModelConfig(pretrained=self._teacher, revision=config.teacher_revision)
            teacher = build_model(ModelSpec(named, spec.seq_len, spec.seed), weights)
        teacher = matched_teacher(self._teacher, spec.data, model, teacher)
        self._teacher_size = teacher.vocab_size
        frozen = teacher.module.requires_grad_(False).eval()
        objective = Objective(partial(distill, config, frozen), reads=config.aux_losses, teacher=frozen)
        sources = model.sources | {f"{TEACHER}.{name}": source for name, source in teacher.sources.items()}
        return replace(model, sources=sources, objective=objective, notes=model.notes + teacher.notes)

    def pinned(self, config: ObjectiveConfig, earlier: ObjectiveConfig) -> ObjectiveConfig:
        name, asked = self._teacher, config.teacher_revision
        with _speaking_of_teacher():
            if local_model(name, asked):
                return config
            stored = earlier.teacher_revision if earlier.teacher == name else None
            return replace(config, teacher_revision=pin_model(_KEY, name, asked, stored))

    def side_models(self) -> Mapping[str, Path]:
        with _speaking_of_teacher():
            folder = resolve_pretrained(self._teacher, revision=self._config.teacher_revision)
            weight_files(folder)
        return {_KEY: folder}


@contextmanager
def _speaking_of_teacher() -> Iterator[None]:
    """The teacher is loaded as any model is, so the messages name that model's keys."""
    try:
        yield
    except InputError as error:
        text = str(error).replace("model.pretrained", _KEY).replace("model.revision", f"{_KEY}_revision")
        raise InputError(text if _KEY in text else f"{_KEY}: {text}") from None
