"""How an optimizer's moments are stored between steps. The update itself always works in fp32.

In int8 a block of 16 neighbours in a row shares a scale (Dettmers et al., 2022, arXiv:2110.02861). No layout
cuts such a block. Rounding to nearest would stop a slow moment from moving at all, so each step rounds up
from another `threshold`. Those are spread evenly over the steps, and are the same on every layout.
Storing what was read back changes nothing, so checkpoints hold plain fp32 values.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

BLOCK = 16
BYTES = {"fp32": 4.0, "bf16": 2.0, "int8": 1 + 2 / BLOCK}  # for each element
NEAREST = 0.5


def threshold_of(step: int) -> float:
    """Multiples of the golden ratio, kept off the ends so that an exact value stays as it is."""
    return 0.002 + 0.996 * (step * 0.6180339887498949 % 1)


def parts_of(kind: str, size: int, is_square: bool) -> list[tuple[int, torch.dtype]]:
    """The tensors that hold `size` elements. `is_square` says that they are never negative."""
    if kind == "int8":
        return [(size, torch.uint8 if is_square else torch.int8), (size // BLOCK, torch.bfloat16)]
    return [(size, torch.float32 if kind == "fp32" else torch.bfloat16)]


def decode(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0].float()
    codes, scales = parts
    shares = codes.view(-1, BLOCK).float().div_(torch.iinfo(codes.dtype).max)
    shares = shares.square_().square_() if codes.dtype == torch.uint8 else shares.mul_(shares.abs())
    return shares.mul_(scales[:, None]).view(-1)


def encode(values: Tensor, parts: list[Tensor], threshold: Tensor) -> None:
    """It uses up `values`. A code is the root of a value's share of its scale: of a square, the fourth."""
    if len(parts) == 1:
        if parts[0].dtype == torch.bfloat16:
            parts[0].copy_(_to_bf16(values, threshold))
        elif parts[0] is not values:
            parts[0].copy_(values)
        return
    (codes, scales), blocks = parts, values.view(-1, BLOCK)
    highest = blocks.abs().amax(1, keepdim=True)
    shares = blocks.abs().div_(highest.clamp(min=torch.finfo(torch.float32).tiny)).sqrt_()
    steps = (shares.sqrt_() if codes.dtype == torch.uint8 else shares).mul_(torch.iinfo(codes.dtype).max)
    steps.add_(threshold).floor_()
    # A square that became zero beside a first moment that did not would make a huge update.
    steps = steps.clamp_(min=blocks.sign_()) if codes.dtype == torch.uint8 else steps.copysign_(blocks)
    codes.copy_(steps.view(-1))
    scales.copy_(_to_bf16(highest, threshold).view(-1))


@cache
def compiled() -> tuple[Callable[..., Tensor], Callable[..., None]]:
    """`decode` and `encode` as one kernel each. Run eagerly, they pass over a moment in int8 28 times."""

    def encode_a_copy(values: Tensor, parts: list[Tensor], threshold: Tensor) -> None:
        encode(values.clone(), parts, threshold)  # The copy is fused away, and nothing is written back.

    return torch.compile(decode, dynamic=False), torch.compile(encode_a_copy, dynamic=False)


def _to_bf16(values: Tensor, threshold: Tensor) -> Tensor:
    """In place, and still in fp32."""
    values.view(torch.int32).add_((threshold * 2**16).int()).bitwise_and_(-(2**16))
    return values
