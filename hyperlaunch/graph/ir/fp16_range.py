"""Let a model that masks with a number such as -1e9 run in fp16, where torch would refuse that number.

x.masked_fill(mask, -1e9)          x.masked_fill(mask, -65504)
"""

import math
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.compat import TorchDispatchMode

_LARGEST = torch.finfo(torch.float16).max
_WRITE_A_NUMBER = {"full", "full_like", "new_full", "scalar_tensor", "constant_pad_nd"}
_WRITE_A_NUMBER |= {"fill", "masked_fill", "index_fill", "clamp", "clamp_min", "clamp_max"}


def within_fp16(func: Any, args: Any, kwargs: Any) -> Any:
    """The arguments of a call. If it writes a number into a tensor of fp16, that has the nearest in range."""
    if func.__name__.partition(".")[0].removesuffix("_") not in _WRITE_A_NUMBER:
        return args
    dtype = kwargs.get("dtype") or (args[0].dtype if isinstance(args[0], Tensor) else None)
    return tuple(map(_nearest, args)) if dtype == torch.float16 else args


def _nearest(x: Any) -> Any:
    is_beyond = isinstance(x, int | float) and _LARGEST < abs(x) < math.inf
    return math.copysign(_LARGEST, x) if is_beyond else x


class WithinFp16(TorchDispatchMode):
    """The same for a model that runs eagerly."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*within_fp16(func, args, kwargs or {}), **kwargs or {})
