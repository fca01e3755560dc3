"""Attention as FlexAttention's kernels (Dong et al., 2024, arXiv:2412.05496), which Inductor writes for GPUs.

These functions are traced when a region is compiled. Run eagerly, they would hold every score.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from hyperlaunch.compat import FLEX_ATTENTION, flex_attention_backward
from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.lowering.attention.banded import finite
from hyperlaunch.graph.lowering.attention.flex_blocks import block_options
from hyperlaunch.machine.card import features_of, shared_memory_bytes

BLOCK = 128  # queries, and keys, that the kernel skips or takes as a whole
LEAST_WIDTH = 16
_LN_2 = math.log(2)  # the kernel's log-sum-exps are to the base 2
_OPTIONS = {
    "BACKEND": "TRITON",
    "PRESCALE_QK": False,
    "ROWS_GUARANTEED_SAFE": False,
    "BLOCKS_ARE_CONTIGUOUS": False,
    "WRITE_DQ": True,
    "OUTPUT_LOGSUMEXP": True,
    "OUTPUT_MAX": False,
}


def visible_blocks(
    ranges: Tensor, attention: Attention, operands: list[Tensor], num_keys: int
) -> list[Tensor]:
    """A `BlockMask`'s eight tensors: lists of partly and of wholly visible blocks, in both directions."""
    num_queries = ranges.shape[2]
    starts = torch.arange(0, num_keys, BLOCK, device=ranges.device)
    # [batch, 1, blocks of queries, queries in a block, 1]. Added queries see nothing.
    first, stop = F.pad(ranges, (0, -num_queries % BLOCK)).unflatten(2, (-1, BLOCK))[:, :, None, ..., None]
    some = (first.where(first < stop, num_keys).amin(3) < starts + BLOCK) & (stop.amax(3) > starts)
    every = (first.amax(3) <= starts) & (stop.amin(3) >= starts + BLOCK)
    if attention.mask:  # Inductor fuses the mask into the sum, so it is never in memory
        mask = attention.mask(operands)
        mask = F.pad(
            mask.expand(-1, -1, num_queries, num_keys), (0, -num_keys % BLOCK, 0, -num_queries % BLOCK)
        )
        counts = mask.unflatten(3, (-1, BLOCK)).unflatten(2, (-1, BLOCK)).sum((3, 5), dtype=torch.int32)
        some, every = some & (counts > 0), every & (counts == BLOCK**2)
    lists = []
    for blocks in (some & ~every, every, (some & ~every).mT, every.mT):
        lists += [blocks.sum(-1).int().contiguous(), _true_first(blocks).int().contiguous()]
    return lists


def _true_first(flags: Tensor) -> Tensor:
    """The indices along the last dim, as a stable sort gives them. Triton takes minutes to compile a sort."""
    indices = torch.arange(flags.shape[-1], device=flags.device).expand(flags.shape)
    num_so_far = flags.cumsum(-1)
    places = torch.where(flags, num_so_far - 1, flags.sum(-1, keepdim=True) + indices - num_so_far)
    return torch.zeros_like(places).scatter(-1, places, indices)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor,
    attention: Attention,
    operands: list[Tensor],
    blocks: list[Tensor],
) -> tuple[Tensor, Tensor]:
    """As `banded.forward`."""
    mods = _Mods(attention, operands, ranges, blocks, (query, key, value))
    inputs = [x.transpose(1, 2) for x in (query, key, value)]

    def attend(score_mod: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        output, sums, _ = FLEX_ATTENTION(*inputs, score_mod, *mods.arguments)
        return output, sums * _LN_2

    output, sums = attend(mods.score)
    if attention.kept:  # softmax over the kept keys alone, scaled to their share of the whole
        output, kept_sums = attend(mods.score_if_kept)
        output = (output * (kept_sums - finite(sums)).exp()[..., None]).to(query.dtype)
    return output.transpose(1, 2).contiguous(), sums.contiguous()


def backward(
    gradient: Tensor,
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    sums_gradient: Tensor | None,
    ranges: Tensor,
    attention: Attention,
    operands: list[Tensor],
    learned: list[int],
    blocks: list[Tensor],
) -> list[Tensor]:
    """As `banded.backward`."""
    mods = _Mods(attention, operands, ranges, blocks, inputs)
    q, k, v, output, of_output = (x.transpose(1, 2) for x in (*inputs, results[0], gradient))
    sums = results[1] / _LN_2
    of_sums = torch.zeros_like(sums) if sums_gradient is None else sums_gradient

    def differentiate(score_mod: Any, output: Tensor, of_output: Tensor, of_sums: Tensor) -> list[Tensor]:
        tensors = q, k, v, output, sums, of_output, of_sums * _LN_2
        *found, of_operands = flex_attention_backward(tensors, score_mod, mods.arguments, learned)
        # One that only a comparison reads gets none.
        others = [
            torch.zeros_like(operands[i]) if of_operands[i] is None else of_operands[i] for i in learned
        ]
        return [*(x.transpose(1, 2) for x in found), *others]

    if attention.kept:  # the kept keys get a gradient through the output, and all through the normalizer
        nothing, total = torch.zeros_like(output), (of_output.float() * output).sum(-1)
        of_kept = differentiate(mods.score_if_kept, nothing, of_output, of_sums * 0)
        of_all = differentiate(mods.score, nothing, nothing, of_sums - total)
        found = [a + b for a, b in zip(of_kept, of_all, strict=True)]
    else:
        found = differentiate(mods.score, output, of_output, of_sums)
    likes = (*inputs, *(operands[index] for index in learned))
    return [x.to(like.dtype).reshape(like.shape).contiguous() for x, like in zip(found, likes, strict=True)]


class _Mods:
    """An attention's formulas as functions of four scalar indices, and of the tensors that they read."""

    def __init__(
        self,
        attention: Attention,
        operands: list[Tensor],
        ranges: Tensor,
        blocks: list[Tensor],
        inputs: Sequence[Tensor],
    ) -> None:
        self._attention, self._shapes = attention, [x.shape for x in operands]
        self._has_rows = ranges.shape[1] > 1
        buffers = [x if index in attention.tables else _squeezed(x) for index, x in enumerate(operands)]
        lengths = inputs[0].shape[1], inputs[1].shape[1]
        block_mask = BlockMask(lengths, *blocks, (BLOCK, BLOCK), self.mask).as_tuple()  # type: ignore[call-arg, arg-type]
        # All that follows the score_mod in a call of torch's op.
        options = _OPTIONS | _block_options(inputs)
        self.arguments = (block_mask, attention.scale, options, tuple(buffers), (*ranges.int(), *buffers))

    def mask(self, *args: Tensor) -> Tensor:
        b, _, q, k, first, stop, *buffers = args
        row = b if self._has_rows else torch.zeros_like(b)
        inside = (first[row, q] <= k) & (k < stop[row, q])
        formula = self._attention.mask
        return inside & formula(self._read(args[:4], buffers)) if formula else inside

    def score(self, score: Tensor, *args: Tensor) -> Tensor:
        formula = self._attention.score
        return formula(self._read(args[:4], args[4:]), score.float()).float() if formula else score

    def score_if_kept(self, score: Tensor, *args: Tensor) -> Tensor:
        assert self._attention.kept
        return self.score(score, *args).where(self._attention.kept(self._read(args[:4], args[4:])), -math.inf)

    def _read(self, indices: Sequence[Tensor], buffers: Sequence[Tensor]) -> Any:
        return _Elements(self._attention, self._shapes, indices, buffers)


class _Elements:
    """Each operand's element for one score. Only those that a formula asks for are loaded, and each once."""

    def __init__(
        self,
        attention: Attention,
        shapes: list[torch.Size],
        indices: Sequence[Tensor],
        buffers: Sequence[Tensor],
    ) -> None:
        self._shapes, self._indices, self._buffers = shapes, indices, buffers
        self._loaded = {index: buffers[index] for index in attention.tables}

    def __getitem__(self, index: int) -> Tensor:
        if index not in self._loaded:
            picked = tuple(i for i, size in zip(self._indices, self._shapes[index], strict=True) if size > 1)
            self._loaded[index] = self._buffers[index][picked or (torch.zeros_like(self._indices[0]),)]
        return self._loaded[index]


def _block_options(inputs: Sequence[Tensor]) -> dict[str, int]:
    """A CPU gets here only where a test runs a GPU's program."""
    device, width = inputs[0].device, max(x.shape[3] for x in inputs)
    if device.type != "cuda":
        return {}
    options = block_options(
        width, inputs[0].dtype, shared_memory_bytes(device), "bf16" in features_of(device)
    )
    assert options is not None, "lower_attention takes bands where no blocks fit"
    return options


def _squeezed(operand: Tensor) -> Tensor:
    return operand.reshape([size for size in operand.shape if size > 1] or [1]).contiguous()
