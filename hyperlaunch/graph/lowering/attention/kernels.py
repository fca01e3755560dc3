"""The one place that picks attention's kernel.

| kernel | serves |
|---|---|
| sdpa | plain full or causal attention; on a GPU torch takes cuDNN, flash or its memory-efficient kernel |
| flash | on a GPU that has it, in 16 bits: documents, windows, chunks, sinks and the pieces of `cp` |
| flex | on a GPU, all the rest: formulas, fp32, and results' log-sum-exps that the model reads |
| banded | all the rest on a CPU, and on a GPU whose regions are not compiled or that has no room for Flex |
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.ir.recorder import NodeExpander
from hyperlaunch.graph.lowering.attention import cudnn, flash, flex, replayed
from hyperlaunch.graph.lowering.attention.banded import band_size
from hyperlaunch.graph.lowering.attention.flex_blocks import block_options
from hyperlaunch.graph.lowering.attention.formula_ops import empty_results, visible_blocks
from hyperlaunch.graph.lowering.attention.pieces import PieceKernel, attend_in_pieces
from hyperlaunch.graph.lowering.attention.ranges import Rows, visible_ranges

_CPU_KEY_BLOCK = 512  # the CPU's causal kernel multiplies by this many keys at once, be they hidden or not
_ALIGNMENT = 8  # of a head's width, for a GPU's kernels
# For each rank along cp, or once for all: the start and stop of a stretch of the sequence, and of a second.
Stretches = tuple[tuple[int, int, int, int], ...]
Results = tuple[Tensor, Tensor | None]  # the output, and the log-sum-exps if the model reads them


@dataclass(frozen=True)
class LocalAttention:
    """An attention whose inputs are all on this rank, or reach it round a ring. Its operands are whole."""

    attention: Attention
    query: Tensor
    key: Tensor
    value: Tensor
    operands: list[Tensor]
    sinks: Tensor | None
    positions: Tensor | None
    needs_sums: bool
    queries: Stretches | None = None  # None for the whole sequence
    pieces: list[Stretches | None] = field(default_factory=lambda: [None])  # of the keys; the own come first


class KernelChooser:
    """Writes out the attention of one graph. Its layers share the tables of what is visible."""

    def __init__(self, expander: NodeExpander) -> None:
        target, self._expander = expander.step.target, expander
        self._hardware, self._on_gpu = target.hardware, target.hardware.device == "cuda"
        self._is_replayed = target.config.inductor.cuda_graphs and target.training
        self._has_regions = target.config.has_regions
        self._shared: dict[tuple[Any, ...], Any] = {}
        self.counts: Counter[str] = Counter()

    def __call__(self, local: LocalAttention) -> Results:
        kernel, width = self.choose(local), local.value.shape[3]
        self.counts[kernel] += 1
        if self._on_gpu:
            local = _padded(local, kernel, self._has_cudnn(local))
        if kernel == "sdpa":
            output, sums = self._sdpa(local), None
        elif kernel == "flash" and self._is_replayed:
            output, sums = self._replayed(local), None
        else:
            output, sums = self._in_pieces(local, kernel)
        return (output if output.shape[3] == width else output[..., :width]), sums

    def choose(self, local: LocalAttention) -> str:
        attention, query = local.attention, local.query
        has_structure_alone = not (attention.has_formulas or local.needs_sums)
        has_one_range = not (attention.window or attention.chunk or local.positions is not None)
        # For values of another width than the keys, torch's fused kernels need padding, or write scores out.
        has_one_width = query.shape[3] == local.value.shape[3] or (
            self._on_gpu and not self._has_cudnn(local)
        )
        if (
            has_structure_alone
            and has_one_range
            and has_one_width
            and local.sinks is None
            and local.pieces == [None]
        ):
            # Over more blocks of keys, the CPU's kernel skips as much as bands would, and reads no mask.
            is_short = not self._on_gpu and _CPU_KEY_BLOCK // 2 <= query.shape[1] <= 2 * _CPU_KEY_BLOCK
            if not attention.causal or (local.queries is None and not is_short):
                return "sdpa"
        if not self._on_gpu:
            return "banded"
        can_be_called = _is_self_attention(local) and (not self._is_replayed or _num_runs(local))
        if has_structure_alone and self._has_flash(local) and can_be_called:
            return "flash"
        hardware = self._hardware
        blocks = block_options(_width(local), query.dtype, hardware.shared_bytes, hardware.has("bf16"))
        return "flex" if self._has_regions and blocks is not None else "banded"

    def _has_flash(self, local: LocalAttention) -> bool:
        fits = local.query.dtype.itemsize == 2 and _width(local) <= flash.MOST_WIDTH
        return fits and self._hardware.has("flash_attention")

    def _has_cudnn(self, local: LocalAttention) -> bool:
        """Whether the flash kernel's calls may hand tiles to cuDNN."""
        is_listed = self._has_flash(local) and _is_self_attention(local) and not self._is_replayed
        fits = cudnn.takes_widths(local.query.shape[3], local.value.shape[3])
        is_long = local.query.shape[1] >= cudnn.LEAST_TILE
        return is_listed and fits and is_long and self._hardware.has("cudnn_attention")

    def _sdpa(self, local: LocalAttention) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (local.query, local.key, local.value))
        if self._on_gpu and not self._has_flash(local) and q.shape[1] != k.shape[1]:
            # The memory-efficient kernel has no groups.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        attention, is_grouped = local.attention, q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, is_causal=attention.causal, scale=attention.scale, enable_gqa=is_grouped
        ).transpose(1, 2)

    def _replayed(self, local: LocalAttention) -> Tensor:
        stretches = self._rows(local.queries, local.query).stretches
        sizes = self._sizes(local)
        ends = self._share(replayed.segment_ends, local.positions, stretches, _num_runs(local), sizes)
        return replayed.attend(local.query, local.key, local.value, local.attention, ends)

    def _in_pieces(self, local: LocalAttention, kind: str) -> Results:
        attention, tables, operands = local.attention, [], []
        structure = Attention(attention.length, 1.0, attention.causal, attention.window, attention.chunk)
        queries = self._rows(local.queries, local.query)
        of_queries = _cut(attention, local.operands, 2, queries if local.queries else None)
        for number, stretches in enumerate(local.pieces):
            keys = self._rows(stretches, local.key)
            operands.append(_cut(attention, of_queries, 3, keys if stretches else None))
            if kind == "flash":
                is_causal = attention.causal and not number
                shared = (
                    local.positions,
                    structure,
                    queries,
                    keys,
                    self._sizes(local),
                    is_causal,
                    self._has_cudnn(local),
                )
                tables.append(list(self._share(self._kernel_calls, *shared)))
                continue
            ranges = self._share(visible_ranges, structure, local.positions, queries, keys)
            if kind == "flex" and attention.mask:
                detached = [x.detach() for x in operands[-1]]
                tables.append([ranges, *visible_blocks(ranges, attention.name, detached, keys.size)])
            elif kind == "flex":
                tables.append([ranges, *self._share(_blocks, ranges, structure, keys.size)])
            else:
                tables.append([ranges])
        kernel = PieceKernel(kind, attention.name, self._num_keys(local, kind))
        inputs = [x.contiguous() if x.stride(3) > 1 else x for x in (local.query, local.key, local.value)]
        arguments = kernel, inputs, local.sinks, tables, operands
        return self._expander.opaque(attend_in_pieces, arguments, {}, lambda: empty_results(*inputs))

    def _num_keys(self, local: LocalAttention, kind: str) -> float:
        """How many keys of a piece the kernel multiplies a query by."""
        attention, length = local.attention, local.key.shape[1]
        seen = attention.mean_keys / len(local.pieces)
        if kind == "banded":
            size = band_size(attention, local.query, local.key, self._on_gpu)
            return length if self._on_gpu else min(seen + size * (1 if attention.window else 0.5), length)
        return seen * (2 if attention.kept else 1)

    def _kernel_calls(
        self,
        positions: Tensor | None,
        structure: Attention,
        queries: Rows,
        keys: Rows,
        sizes: Any,
        is_causal: bool,
        has_cudnn: bool,
    ) -> Any:
        on_host = self._expander.on_host
        stretches = [on_host(queries.stretches), on_host(keys.stretches)]
        positions = None if positions is None else on_host(positions)
        device = queries.stretches.device
        return flash.kernel_calls(
            positions, structure.name, stretches, list(sizes), is_causal, has_cudnn, device
        )

    def _sizes(self, local: LocalAttention) -> tuple[int, int, int, int]:
        most_documents = self._expander.step.target.batch.most_documents
        return len(local.query), local.query.shape[1], local.key.shape[1], most_documents

    def _rows(self, stretches: Stretches | None, x: Tensor) -> Rows:
        return self._share(self._new_rows, stretches, x.shape[1])

    def _new_rows(self, stretches: Stretches | None, count: int) -> Rows:
        if stretches is None:
            return Rows(self._expander.constant(np.array([0, count, 0, 0])), count)
        return Rows(self._expander.constant(np.array(stretches), ("cp",)), count)

    def _share(self, make: Callable[..., Any], *args: Any) -> Any:
        """It is made ahead of all blocks, so that the first block stays the same region as the others."""
        key = (make, *(id(x) if isinstance(x, Tensor | Rows) else x for x in args))
        if key not in self._shared:
            with self._expander.at_the_start():
                self._shared[key] = make(*args)
        return self._shared[key]


def _blocks(ranges: Tensor, structure: Attention, num_keys: int) -> list[Tensor]:
    return visible_blocks(ranges, structure.name, [], num_keys)


def _width(local: LocalAttention) -> int:
    return max(local.query.shape[3], local.value.shape[3])


def _is_self_attention(local: LocalAttention) -> bool:
    return local.attention.is_split or local.query.shape[1] == local.attention.length


def _num_runs(local: LocalAttention) -> int:
    """The queries' runs of one length, if flash attention in a CUDA graph can take them, and else 0."""
    attention, length = local.attention, local.query.shape[1]
    if not attention.causal or attention.chunk or local.sinks is not None or local.pieces != [None]:
        return 0
    if local.queries is None:
        return int(length > 1)
    lengths = {size for a, b, c, d in local.queries for size in (b - a, d - c)}
    return 2 if lengths == {length / 2} and length > 2 else 0


def _cut(attention: Attention, operands: list[Tensor], dim: int, rows: Rows | None) -> list[Tensor]:
    """The operands for these rows of the queries, which are dim 2, or of the keys."""
    cut = list(operands)
    for index, x in enumerate(operands):
        if rows and index not in attention.tables and x.shape[dim] > 1:
            cut[index] = x.index_select(dim, rows.places(padding=0))
    return cut


def _padded(local: LocalAttention, kernel: str, has_cudnn: bool) -> LocalAttention:
    """With zeros added to the heads, up to the widths that a GPU's kernel takes."""
    widths = [-(-x.shape[3] // _ALIGNMENT) * _ALIGNMENT for x in (local.query, local.key, local.value)]
    least = {"flash": max(widths), "sdpa": max(widths), "flex": flex.LEAST_WIDTH}.get(kernel, 0)
    if kernel == "flash" and has_cudnn and widths[2] < widths[0]:  # cuDNN takes narrower values as they are
        least = 0
    query, key, value = (
        F.pad(x, (0, extra)) if (extra := max(width, least) - x.shape[3]) else x
        for x, width in zip((local.query, local.key, local.value), widths, strict=True)
    )
    return replace(local, query=query, key=key, value=value)
