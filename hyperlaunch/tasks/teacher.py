"""Match the vocabulary of a teacher to its student's."""

from pathlib import Path

from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.data.tokenizer import load_tokenizer
from hyperlaunch.data.tokenizer_files import find_tokenizer
from hyperlaunch.errors import InputError
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.vocabulary import shrink_vocabulary


def matched_teacher(name: str, data: DataConfig, student: BuiltModel, teacher: BuiltModel) -> BuiltModel:
    """The teacher without the spare rows that the student lacks. Another vocabulary is refused.

    The sizes of one family pad the same tokenizer differently, as Qwen2.5's do.
    """
    given, fix = f"objective.teacher={name}", "Use a teacher with the student's tokenizer."
    own, theirs = _pieces(data, student.pretrained_dir), _pieces(DataConfig(), teacher.pretrained_dir)
    for token, (piece, other) in enumerate(zip(own, theirs, strict=False)):
        if piece != other:
            raise InputError(
                f"{given} has another vocabulary: its token {token} is {other.decode(errors='replace')!r}, "
                f"and the student's is {piece.decode(errors='replace')!r}. {fix}"
            )
    if student.vocab_size is None or teacher.vocab_size is None or student.vocab_size == teacher.vocab_size:
        return teacher
    sizes = f"{given} has a vocabulary of {teacher.vocab_size}, and the student one of {student.vocab_size}"
    if not own or not theirs:
        raise InputError(
            f"{sizes}. Only their tokenizers can show that the further rows are spare, and the "
            f"{'teacher' if own else 'student'} has none. Add it, or use a teacher of the student's size."
        )
    if len(own) > teacher.vocab_size or len(theirs) > max(student.vocab_size, len(own)):
        raise InputError(f"{sizes}, and the further rows hold tokens. {fix}")
    return shrink_vocabulary(teacher, student.vocab_size)


def _pieces(data: DataConfig, folder: Path | None) -> list[bytes]:
    """Empty where no tokenizer says what the tokens mean."""
    files = find_tokenizer(data, folder)
    return list(load_tokenizer(files).pieces) if files.main or data.tokenizer == "bytes" else []
