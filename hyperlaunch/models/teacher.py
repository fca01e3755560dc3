"""The frozen model that `objective.teacher` names."""

from dataclasses import replace
from pathlib import Path

from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.config.schema.model import LoraConfig, ModelConfig
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.config.schema.run import Run
from hyperlaunch.data.tokenizer import load_tokenizer
from hyperlaunch.data.tokenizer_files import find_tokenizer
from hyperlaunch.errors import InputError
from hyperlaunch.models.built import BuiltModel


def run_of_teacher(run: Run) -> Run:
    """A run whose model is the teacher."""
    model = ModelConfig(pretrained=run.objective.teacher, revision=run.objective.teacher_revision)
    return replace(run, model=model, lora=LoraConfig(), objective=ObjectiveConfig(), data=DataConfig())


def check_same_vocabulary(run: Run, student: BuiltModel, teacher: BuiltModel) -> None:
    given, fix = f"objective.teacher={run.objective.teacher}", "Use a teacher with the student's tokenizer."
    if student.vocab_size not in (None, teacher.vocab_size):
        raise InputError(
            f"{given} has a vocabulary of {teacher.vocab_size}, and the student one of {student.vocab_size}. "
            f"{fix}"
        )
    own, theirs = _pieces(run.data, student.pretrained_dir), _pieces(DataConfig(), teacher.pretrained_dir)
    for token, (piece, other) in enumerate(zip(own, theirs, strict=False)):
        if piece != other:
            raise InputError(
                f"{given} has another vocabulary: its token {token} is {other.decode(errors='replace')!r}, "
                f"and the student's is {piece.decode(errors='replace')!r}. {fix}"
            )


def _pieces(data: DataConfig, folder: Path | None) -> list[bytes]:
    """Empty where no tokenizer says what the tokens mean."""
    files = find_tokenizer(data, folder)
    return list(load_tokenizer(files).pieces) if files.main or data.tokenizer == "bytes" else []
