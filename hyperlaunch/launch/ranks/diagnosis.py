"""Inside a rank: where its main thread stands, and what kind of error has ended it."""

import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from types import CodeType
from typing import Any

from hyperlaunch.errors import HyperlaunchError

# A rank whose innermost line lies in one of these is taken to wait for another.
WAITING_PACKAGES = tuple(Path(__file__).parents[2] / name for name in ("distributed", "engine"))
_COLLECTIVE_CODE = ("/torch/distributed/", "/torch/cuda/", *(f"{folder}/" for folder in WAITING_PACKAGES))
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), "<")

Stack = tuple[tuple[CodeType, int], ...]  # each function and its line, the innermost first


def main_stack() -> Stack:
    """It holds no frames: one would keep a function's tensors alive after the function has returned."""
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    return tuple((frame.f_code, line) for frame, line in traceback.walk_stack(top)) if top else ()


def in_collective(stack: Stack) -> bool:
    file = stack[0][0].co_filename if stack else ""
    return any(part in file for part in _COLLECTIVE_CODE) and "/torch/distributed/checkpoint/" not in file


def own_line(stack: Stack) -> str:
    """The innermost line of the user's code, else the innermost line."""
    places = [f"{code.co_filename}:{line} in {code.co_name}" for code, line in stack]
    own = (place for place in places if not place.startswith(_LIBRARIES))
    return next(own, places[0] if places else "its exit")


def _is_cut_off(error: BaseException | None) -> bool:
    """Whether the error may be a mere echo of another rank's."""
    if error is None:
        return False
    stack = tuple((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))[::-1]
    echo = isinstance(error, RuntimeError) and in_collective(stack)
    return echo or isinstance(error, ConnectionError) or _is_cut_off(error.__cause__)


def describe_error(error: BaseException) -> dict[str, Any]:
    if isinstance(error, HyperlaunchError) and not _is_cut_off(error):
        return {"end": "refused", "status": error.exit_status, "message": str(error)}
    first_line = str(error).strip().partition("\n")[0][:500]
    return {
        "end": "cut_off" if _is_cut_off(error) else "crashed",
        "status": 1,
        "message": f"failed: {type(error).__name__}: {first_line}",
        "detail": "".join(traceback.format_exception(error))[-20_000:],
    }
