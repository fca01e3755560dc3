"""FlashAttention 3 or 4 in the place of torch's own 2, where it is installed and runs on the card."""

from functools import cache
from importlib.metadata import distributions

import torch
from torch.nn import attention

from hyperlaunch.compat import FLASH_ATTENTION, FLASH_ATTENTION_BACKWARD

_PACKAGES = {"FA3": "flash_attn_3", "FA4": "flash_attn_4"}


@cache
def _candidates() -> list[str]:
    """The installed versions that have not failed. Each serves the whole process, so one failure ends it."""
    return [name for name, package in _PACKAGES.items() if any(distributions(name=package))]


@cache
def use_newest(width: int, dtype: torch.dtype, device: torch.device) -> None:
    """Each version takes only some cards, widths and releases of torch, so it has to pass a trial."""
    candidates = _candidates()
    while candidates:
        try:
            attention.activate_flash_attention_impl(candidates[0])
            return _attend_once(width, dtype, device)
        except Exception:  # another project's code, which can fail in any way
            if attention.current_flash_attention_impl():
                attention.restore_flash_attention_impl()
            del candidates[0]


def _attend_once(width: int, dtype: torch.dtype, device: torch.device) -> None:
    """With grouped heads and a window, which is the most that a step asks for."""
    q, k = (torch.zeros((256, heads, width), dtype=dtype, device=device) for heads in (2, 1))
    ends = torch.arange(0, 257, 128, dtype=torch.int32, device=device)
    segments, window = (ends, ends, 128, 128, 0.0, True), {"window_size_left": 63, "window_size_right": 0}
    output, sums, *unused = FLASH_ATTENTION(q, k, k, *segments, False, **window)
    FLASH_ATTENTION_BACKWARD(q, q, k, k, output, sums, *segments, *unused[:2], **window)
