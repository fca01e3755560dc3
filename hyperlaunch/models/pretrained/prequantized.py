"""Read the matrices of a quantized checkpoint as the values that they stand for.

| format | the matrix `w` is stored as | from |
|---|---|---|
| FP8 | `w` in Float8, and a scale for each block, row or matrix | DeepSeek, Qwen, Mistral, GLM |
| MXFP4 | `w_blocks`, with two codes in a byte, and a power of two for 32 of them in `w_scales` | gpt-oss |
| bitsandbytes | `w` in 4 or 8 bits, and its `quant_state` or `SCB` | |
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from hyperlaunch.errors import InputError
from hyperlaunch.nn.quantized import table_of
from hyperlaunch.nn.slices import Slices

Read = Callable[[str, Slices], Tensor]  # a box of a stored tensor, or with () all of it
Shapes = Mapping[str, tuple[int, ...]]

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # and then their negatives
_FP4_BLOCK = 32
_BNB_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_OF_BNB_FOUR_BITS = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", *_BNB_STATES)
# A server rounds its activations and its cache by these. Training does not.
_OF_ACTIVATIONS = ("activation_scale", "input_scale", "input_scale_ub", ".k_scale", ".v_scale", ".q_scale")


class Quantized(ABC):
    """One matrix, or a stack of them. `parts` are the stored tensors that make it up."""

    format: ClassVar[str]

    def __init__(self, parts: list[str], shape: tuple[int, ...], read: Read) -> None:
        self.parts, self.shape, self._read = parts, shape, read

    @abstractmethod
    def values(self, box: Slices) -> Tensor:
        """In fp32."""


class _Float8(Quantized):
    """DeepSeek V4 stores its experts the same way, but with two codes of 4 bits in a byte."""

    format = "FP8"

    def __init__(
        self, parts: list[str], shapes: Shapes, is_fp4: bool, declared: list[int], read: Read
    ) -> None:
        shape, grid = shapes[parts[0]], shapes[parts[1]]
        super().__init__(parts, (*shape[:-1], shape[-1] * (2 if is_fp4 else 1)), read)
        self._is_fp4, self._grid = is_fp4, (*grid, *[1] * (len(shape) - len(grid)))
        self._block = _block_of(parts[1], self.shape, self._grid, declared)

    def values(self, box: Slices) -> Tensor:
        if self._is_fp4:
            codes = _from_fp4(self._read(self.parts[0], box[:-1]))[..., box[-1]]
        else:
            codes = self._read(self.parts[0], box).float()
        scales = _as_scales(self._read(self.parts[1], ())).view(self._grid)
        for dim, (stretch, size) in enumerate(zip(box, self._block, strict=True)):
            scales = scales.index_select(dim, torch.arange(stretch.start, stretch.stop) // size)
        return codes.mul_(scales)


class _Mxfp4(Quantized):
    """Stored as [experts, outputs, blocks of inputs, 16 bytes], for a stack of [experts, inputs, outputs]."""

    format = "MXFP4"

    def values(self, box: Slices) -> Tensor:
        experts, inputs, outputs = box
        codes, scales = (self._read(part, (experts, outputs)) for part in self.parts)
        return _from_fp4(codes).mul_(_as_scales(scales)[..., None]).flatten(2)[..., inputs].mT


class _BnbEightBits(Quantized):
    format = "bitsandbytes"

    def values(self, box: Slices) -> Tensor:
        codes, scales = self._read(self.parts[0], box), self._read(self.parts[1], box[:1])
        return table_of("int8", codes)[codes.int() + 127] * scales[:, None]


class _BnbFourBits(Quantized):
    format = "bitsandbytes"

    def __init__(self, parts: list[str], read: Read) -> None:
        self._state = json.loads(read(parts[-1], ()).numpy().tobytes())
        super().__init__(parts, tuple(self._state["shape"]), read)

    def values(self, box: Slices) -> Tensor:
        def part(suffix: str) -> Tensor:
            return self._read(self.parts[0] + suffix, ())

        state, scales = self._state, part(".absmax")
        if "nested_offset" in state:  # The scales are quantized too.
            nested = part(".nested_quant_map")[scales.int()]
            scales = (
                _scaled(nested, part(".nested_absmax"), state["nested_blocksize"]) + state["nested_offset"]
            )
        pairs = part("").flatten().view(torch.uint8)
        codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: math.prod(self.shape)]
        return _scaled(part(".quant_map")[codes.int()], scales, state["blocksize"]).view(self.shape)[box]


def find_quantized(
    shapes: Shapes, dtypes: Mapping[str, str], read: Read, read_settings: Callable[[], Any]
) -> dict[str, Quantized]:
    """By the name that each has when it is not quantized. `read_settings` gives the `quantization_config`."""
    found: dict[str, Quantized] = {}
    for name, shape in shapes.items():
        module, stack = name.removesuffix(".weight"), name.removesuffix("_blocks")
        scales = [
            each for each in (f"{name}_scale_inv", f"{name}_scale", f"{module}.scale") if each in shapes
        ]
        if any(name + state in shapes for state in _BNB_STATES):
            found[name] = _BnbFourBits(
                [name, *(name + x for x in _OF_BNB_FOUR_BITS if name + x in shapes)], read
            )
        elif module != name and f"{module}.SCB" in shapes:
            more = [each for each in (f"{module}.SCB", f"{module}.weight_format") if each in shapes]
            found[name] = _BnbEightBits([name, *more], shape, read)
        elif dtypes[name] == "U8" and len(shape) == 4 and shapes.get(f"{stack}_scales") == shape[:3]:
            whole = (shape[0], shape[2] * 2 * shape[3], shape[1])
            found[stack] = _Mxfp4([name, f"{stack}_scales"], whole, read)
        elif scales and len(shape) > 1 and _is_float8(dtypes[name], shape, shapes[scales[0]]):
            declared = _declared_block(read_settings())
            found[name] = _Float8([name, scales[0]], shapes, dtypes[name] == "I8", declared, read)
    return found


def is_for_serving(name: str) -> bool:
    """Of a tensor in a quantized checkpoint."""
    return name.endswith(_OF_ACTIVATIONS)


def _is_float8(dtype: str, shape: tuple[int, ...], grid: tuple[int, ...]) -> bool:
    is_fp4 = dtype == "I8" and grid == (*shape[:-1], 2 * shape[-1] // _FP4_BLOCK)
    return is_fp4 or (dtype in ("F8_E4M3", "F8_E5M2") and len(grid) <= len(shape))


def _declared_block(settings: Mapping[str, Any]) -> list[int]:
    groups = (settings.get("config_groups") or {}).values()  # as compressed-tensors spells it
    blocks = [settings.get("weight_block_size"), *(x["weights"].get("block_structure") for x in groups)]
    return next((block for block in blocks if isinstance(block, list)), [])


def _block_of(name: str, shape: tuple[int, ...], grid: tuple[int, ...], declared: list[int]) -> list[int]:
    """The last block of a dim may be cut short, and then only the config tells a block's size."""
    block = [*[1] * (len(shape) - len(declared)), *declared]
    if declared and all(-(-size // x) == count for size, x, count in zip(shape, block, grid, strict=False)):
        return block
    by_dim = list(zip(shape, grid, strict=True))
    is_of_fp4 = grid == (*shape[:-1], shape[-1] // _FP4_BLOCK)
    if not is_of_fp4 and any(count not in (1, size) for size, count in by_dim):
        raise InputError(
            f"model.pretrained: {name} has {list(grid)} scales for a matrix of {list(shape)}, which "
            "weight_block_size in config.json does not explain. Download both again."
        )
    return [size // count for size, count in by_dim]


def _from_fp4(pairs: Tensor) -> Tensor:
    """Twice as wide. The lower half of a byte comes first."""
    table = torch.tensor([*_FP4, *(-x for x in _FP4)])
    of_bytes = torch.cartesian_prod(table, table).flip(1)  # [256, 2]
    return torch.embedding(of_bytes, pairs.view(torch.uint8).int()).flatten(-2)


def _as_scales(stored: Tensor) -> Tensor:
    """A byte is the exponent of a power of two."""
    return torch.exp2(stored.float() - 127) if stored.dtype == torch.uint8 else stored.float()


def _scaled(values: Tensor, scales: Tensor, block: int) -> Tensor:
    return values * scales.repeat_interleave(block)[: len(values)]
