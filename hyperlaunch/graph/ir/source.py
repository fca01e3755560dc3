"""Which line of the user's code is behind an op or an error."""

import contextlib
import sys
import traceback
from pathlib import Path
from types import FrameType

import torch

_TORCH, _OURS = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/"
OUR_MODELS = (f"{_OURS}models/", f"{_OURS}objectives/")


def running_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_the_models(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def raised_at(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f"{frame.filename}:{frame.lineno}" for frame in frames if is_the_models(frame.filename)]
    return lines[-1] if lines else "forward"


def is_the_models(file: str) -> bool:
    is_machinery = file.startswith((_TORCH, _OURS, "<")) or file == contextlib.__file__
    return file.startswith(OUR_MODELS) or not is_machinery
