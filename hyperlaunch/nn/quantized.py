"""Frozen weights in few bits, with the values that bitsandbytes gives them.

| kind | an element | a scale for each | from |
|---|---|---|---|
| nf4 | one of 16 quantiles of a normal distribution | 64 elements in a row | QLoRA, arXiv:2305.14314 |
| int8 | one of 255 even steps | row of the matrix | LLM.int8(), arXiv:2208.07339 |

A value is its code's entry of a table, times its block's largest magnitude. Blocks follow the whole matrix,
and a shard holds copies of the scales that it needs. Quantizing such values again changes none of them.

A run that computes in 16 bits holds the scales of nf4 in bf16. Those of a bf16 checkpoint lose nothing by it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 64
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)
TABLES = {"nf4": _NF4, "int8": tuple((code - 127) / 127 for code in range(256))}
ELEMENTS_AT_ONCE = {"cpu": 2**16, "cuda": 2**22}


def quantize(rows: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """The code and the scale of each element. `rows` are whole rows in fp32, and begin with a block."""
    if kind == "int8":
        scales = rows.abs().amax(1, keepdim=True)
        codes = (rows * (127.0 / scales.clamp(min=1e-30))).round() + 127
        return codes.to(torch.uint8), scales.expand(rows.shape)
    blocks, table = F.pad(rows.flatten(), (0, -rows.numel() % BLOCK)).view(-1, BLOCK), table_of(kind, rows)
    scales = blocks.abs().amax(1, keepdim=True)
    codes = torch.bucketize(
        blocks * (1.0 / scales.clamp(min=1e-38)), (table[:-1] + table[1:]) / 2, out_int32=True
    )
    codes, scales = (
        x.flatten()[: rows.numel()].view(rows.shape) for x in (codes, scales.expand(blocks.shape))
    )
    return codes.to(torch.uint8), scales


def table_of(kind: str, like: Tensor) -> Tensor:
    return torch.tensor(TABLES[kind], dtype=torch.float32, device=like.device)


def scale_bits(kind: str, compute_dtype: torch.dtype) -> int:
    return 16 if kind == "nf4" and compute_dtype.itemsize == 2 else 32


def rounded(weight: Tensor, kind: str, compute_dtype: torch.dtype = torch.float32) -> Tensor:
    """The values that a whole fp32 matrix, or each of a stack, has once it is quantized."""
    if weight.dim() > 2:
        return torch.stack([rounded(matrix, kind, compute_dtype) for matrix in weight])
    codes, scales = quantize(weight, kind)
    if scale_bits(kind, compute_dtype) == 16:
        scales = scales.bfloat16().float()
    return table_of(kind, weight)[codes.long()] * scales


def rows_in_a_block_run(num_columns: int) -> int:
    """Every so many rows, a row begins with a block."""
    return BLOCK // math.gcd(BLOCK, num_columns)


class Packing(NamedTuple):
    """How a shard's row lies in words of 32 bits: its codes, and then its scales. FSDP moves it as one."""

    kind: str
    num_columns: int
    run: int  # columns that share a scale
    scale_bits: int

    @classmethod
    def of(
        cls, kind: str, num_whole_columns: int, widths: Sequence[int], compute_dtype: torch.dtype
    ) -> "Packing":
        """`widths` are those of the stretches of columns that the shard has."""
        run = sum(widths) if kind == "int8" else math.gcd(BLOCK, num_whole_columns, *widths)
        return cls(kind, sum(widths), run, scale_bits(kind, compute_dtype))

    @property
    def bits(self) -> int:
        return 4 if self.kind == "nf4" else 8

    @property
    def num_code_words(self) -> int:
        return math.ceil(self.num_columns * self.bits / 32)

    @property
    def num_scales(self) -> int:
        return self.num_columns // self.run

    @property
    def num_words(self) -> int:
        return self.num_code_words + math.ceil(self.num_scales * self.scale_bits / 32)

    def pack(self, codes: Tensor, scales: Tensor, words: Tensor) -> None:
        for rows, own_scales, out in self._in_parts(codes, scales, words):
            padded = F.pad(rows, (0, self.num_code_words * 32 // self.bits - self.num_columns))
            shifted = padded.unflatten(1, (self.num_code_words, -1)).int() << self._shifts(rows)
            out[:, : self.num_code_words] = shifted.sum(2, dtype=torch.int32)
            if self.scale_bits == 16:
                own_scales = F.pad(own_scales.bfloat16(), (0, self.num_scales % 2))
            out[:, self.num_code_words :] = own_scales.view(torch.int32)

    def expand(self, words: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
        """Inductor makes one kernel of this."""
        codes = (words[..., : self.num_code_words, None] >> self._shifts(words)) & (2**self.bits - 1)
        values = F.embedding(codes.flatten(-2)[..., : self.num_columns], table[:, None])
        scales = words[..., self.num_code_words :, None]
        if self.scale_bits == 16:  # bf16 is the upper half of fp32. Inductor fuses no view of another width.
            halves = scales >> torch.arange(0, 32, 16, dtype=torch.int32, device=words.device)
            scales = (halves << 16).flatten(-2)[..., : self.num_scales, None]
        scales = scales.view(torch.float32)
        return (values.view(*scales.shape[:-1], self.run) * scales).flatten(-2).to(dtype)

    def expand_in_parts(self, words: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
        """The same without Inductor, where each step has a result of its own. It lies where `table` does."""
        values = table.new_empty((*words.shape[:-1], self.num_columns), dtype=dtype)
        for rows, out in self._in_parts(words, values):
            out.copy_(self.expand(rows.to(table.device), table, dtype))
        return values

    def _in_parts(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        num_rows = max(ELEMENTS_AT_ONCE[tensors[-1].device.type] // self.num_columns, 1)
        return zip(*(x.flatten(0, -2).split(num_rows) for x in tensors), strict=True)

    def _shifts(self, like: Tensor) -> Tensor:
        return torch.arange(0, 32, self.bits, dtype=torch.int32, device=like.device)
