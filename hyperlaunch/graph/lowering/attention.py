"""The kernels behind `ops.attend`: variable-length flash attention on GPUs, masked SDPA elsewhere."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperlaunch.compat import FLASH_ATTENTION
from hyperlaunch.graph.ir.step import Target, named_arguments
from hyperlaunch.graph.lowering.packed_attention import kernel_calls, packed_attention, segment_ends

SDPA = torch.ops.aten.scaled_dot_product_attention.default
_CPU_KEY_BLOCK = 512  # the CPU kernel multiplies by this many keys at once, be they hidden or not


def same_document(positions: Tensor, places: Tensor | None) -> Tensor:
    """[batch, 1, queries, keys], where a document begins at each position 0."""
    documents = (positions == 0).cumsum(1)
    of_queries = documents if places is None else documents.index_select(1, places)
    return of_queries[:, None, :, None] == documents[:, None, None, :]


class AttentionLowering:
    """Writes out the `attend` ops of one graph. Its layers share their masks and boundaries."""

    def __init__(self, target: Target, on_host: Callable[[Tensor], Tensor] = Tensor.cpu) -> None:
        self._on_host = on_host
        self._on_gpu = target.hardware.device == "cuda"
        self._is_replayed = target.config.inductor.cuda_graphs and target.training
        self._shared: dict[tuple[Any, ...], Tensor] = {}

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor | None,
        places: Tensor | None,
        runs: int,
        scale: float | None,
    ) -> Tensor:
        width = q.shape[-1]
        has_kernel = q.dtype == torch.bfloat16 and width == v.shape[-1] and width % 8 == 0 and width <= 256
        # The kernel takes runs of one query for decoding, where every segment must have a query.
        if self._on_gpu and has_kernel and 0 < runs < q.shape[2]:
            return self._flash(q, k, v, positions, places, runs, scale)
        mask = self._share(_additive_mask, positions, places, k.shape[2], q.dtype, q.device)
        options: dict[str, Any] = {"scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
        if not self._on_gpu and places is None and q.shape[2] >= _CPU_KEY_BLOCK:
            return _in_bands(q, k, v, mask, options)
        return self.sdpa(q, k, v, mask, **options)

    def sdpa(self, *args: Any, **kwargs: Any) -> Tensor:
        call = named_arguments(SDPA, args, kwargs)
        q, k, v = (call.pop(name) for name in ("query", "key", "value"))
        # With a mask or in fp32, a GPU's only fused kernel wants as many key heads as query heads.
        if (
            self._on_gpu
            and call["enable_gqa"]
            and (call["attn_mask"] is not None or q.dtype == torch.float32)
        ):
            k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
            call["enable_gqa"] = False
        is_square = q.dim() == k.dim() == 4 and q.shape[2] == k.shape[2]
        # Over more blocks of keys, the kernel skips as much as bands would, and reads no mask.
        is_short = is_square and _CPU_KEY_BLOCK <= q.shape[2] <= 2 * _CPU_KEY_BLOCK
        if not self._on_gpu and call["is_causal"] and is_short:
            return self(q, k, v, None, None, 1, call["scale"])
        return F.scaled_dot_product_attention(q, k, v, **call)

    def _flash(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor | None,
        places: Tensor | None,
        runs: int,
        scale: float | None,
    ) -> Tensor:
        batch, length, run_length = q.shape[0], k.shape[2], q.shape[2] // runs
        keys, values = (x.transpose(1, 2).flatten(0, 1) for x in (k, v))
        outputs = []
        for run, queries in enumerate(q.transpose(1, 2).chunk(runs, 1)):
            inputs = queries.flatten(0, 1), keys, values
            # A CUDA graph replays the grid that it has captured, which must therefore suit any documents.
            if positions is None or self._is_replayed:
                ends = self._share(segment_ends, positions, places, run, run_length, batch, length, q.device)
                output = FLASH_ATTENTION(*inputs, *ends, run_length, length, 0.0, True, False, scale=scale)[0]
            else:
                calls = self._share(self._kernel_calls, positions, places, run, run_length)
                output = packed_attention(*inputs, *calls, length, scale)[0]
            outputs.append(output.unflatten(0, (batch, run_length)))
        return (torch.cat(outputs, 1) if runs > 1 else outputs[0]).transpose(1, 2)

    def _kernel_calls(self, positions: Tensor, places: Tensor | None, run: int, run_length: int) -> Any:
        on_host = self._on_host(positions), None if places is None else self._on_host(places)
        return kernel_calls(*on_host, run, run_length, positions.device)

    def _share(self, make: Callable[..., Any], *args: Any) -> Any:
        key = (make, *(id(x) if isinstance(x, Tensor) else x for x in args))
        if key not in self._shared:
            self._shared[key] = make(*args)
        return self._shared[key]


def _in_bands(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]) -> Tensor:
    """Each quarter of the queries meets only the keys up to its end, which is 5/8 of the work."""
    outputs, stop = [], 0
    for queries in q.chunk(4, 2):
        start, stop = stop, stop + queries.shape[2]
        seen = k[:, :, :stop], v[:, :, :stop], mask[..., start:stop, :stop]
        outputs.append(F.scaled_dot_product_attention(queries, *seen, **options).transpose(1, 2))
    return torch.cat(outputs, 1).transpose(1, 2)


def _additive_mask(
    positions: Tensor | None, places: Tensor | None, length: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    keys = torch.arange(length, device=device)
    visible = keys <= (keys if places is None else places)[:, None]
    if positions is not None:
        visible = visible & same_document(positions, places)
    return torch.zeros(visible.shape, dtype=dtype, device=device).masked_fill(~visible, -math.inf)
