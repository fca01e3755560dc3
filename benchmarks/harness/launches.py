"""The FLOPs and the bytes of each kernel that a step launches on the stand-in GPU, for any trainer.

A kernel reads each input once and writes each result once. Experts are taken to be evenly loaded.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch._inductor import config as inductor_config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.distributed.tensor import DTensor
from triton.runtime.jit import JITFunction

from hyperlaunch.compat import TorchDispatchMode, tree_leaves, written_tensors
from hyperlaunch.graph.lowering.experts.mlp import ExpertsMlp

inductor_config.benchmark_combo_kernel = True  # It only makes Inductor note each kernel's bytes.

_MATMULS = ("mm", "addmm", "addmm_", "bmm", "_grouped_mm")
_LAUNCH_NOTHING = ("_unsafe_view", "_reinterpret_tensor", "record_stream", "set_", "resize_storage_bytes_")
_ONLY_WRITE = ("copy_", "_foreach_copy_", "zero_", "fill_", "_foreach_zero_", "_chunk_cat")
_LOOKUPS = ("embedding", "index_select", "index", "gather")


class Launch(NamedTuple):
    kind: str  # matmul, cudnn, flash, flex, scan, collective or other
    name: str
    flops: float  # for Flex the number of its products, since only the batch says which blocks they skip
    num_bytes: float


@contextmanager
def recording() -> Iterator[list[Launch]]:
    recorder = _Recorder()
    run_compiled, run_written, windows = CachingAutotuner.run, JITFunction.run, ExpertsMlp._windows

    def compiled(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        # Inductor counts a large input again for each way in which the kernel indexes it.
        whole = sum(x.nbytes * (1 + name.startswith("in_out")) for name, x in _tensors_of(kernel, args))
        if "arg_KV_NUM_BLKS" in kernel.fn.arg_names:
            # Backward computes the scores and their gradient twice: for the queries, and for the keys.
            num_products = 7 if "arg_DO" in kernel.fn.arg_names else 2
            recorder.launches.append(Launch("flex", kernel.fn.__name__, num_products, whole))
        else:
            # Inductor has no count for a kernel that copies several tensors.
            num_bytes = min(1e9 * kernel.inductor_meta.get("kernel_num_gb", whole), whole)
            recorder.launches.append(Launch("other", kernel.fn.__name__, 0, num_bytes))
        return run_compiled(kernel, *args, **kwargs)

    def written_by_hand(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if kernel.fn.__module__.startswith("fla."):  # Their traffic takes far longer than their arithmetic.
            tensors = {x.data_ptr(): x.nbytes for x in _on_gpu((args, kwargs))}
            kind = "scan" if kernel.fn.__module__.startswith("fla.ops") else "other"
            recorder.launches.append(Launch(kind, kernel.__name__, 0, sum(tensors.values())))
        else:
            recorder.note_experts_kernel(kernel.__name__, args)
        return run_written(kernel, *args, **kwargs)

    def evenly_loaded(mlp: ExpertsMlp) -> Iterator[Any]:
        for window, products in windows(mlp):
            recorder.rows_in_use = {window.stop - window.start: 0 if window.start else mlp._schedule.usual}
            yield window, products
        recorder.rows_in_use = {}

    with (
        patch.object(CachingAutotuner, "run", compiled),
        patch.object(JITFunction, "run", written_by_hand),
        patch.object(ExpertsMlp, "_windows", evenly_loaded),
        recorder,
    ):
        yield recorder.launches


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self.rows_in_use: dict[
            int, int
        ] = {}  # by the length of the experts' buffers, which have room to spare
        self._uploaded: dict[int, Tensor] = {}  # by address, since the stand-in's memory reads as zeros

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:  # It comes back with the local tensors.
            return NotImplemented
        if op.namespace in ("hyperlaunch", "fsdp", "torch_attn"):  # These call the ops that launch kernels.
            key = torch.DispatchKey.CUDA if _on_gpu(args) else torch.DispatchKey.CPU
            with self:
                return op.redispatch(torch.DispatchKeySet(key), *args, **kwargs)
        if op.namespace == "aten" and op._can_decompose():
            with self:
                return op.decompose(*args, **kwargs)
        result = op(*args, **kwargs)
        if op.namespace != "higher_order" and _on_gpu((args, result)):
            self._note(op, args, kwargs, result)
        return result

    def _note(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = op.overloadpacket.__name__
        if op.is_view or "empty" in name or name in _LAUNCH_NOTHING:
            return
        if op.namespace == "c10d":
            self.launches.append(Launch("collective", name, 0, max(self._bytes(x) for x in args[:2])))
            return
        if name == "_to_copy" and not args[0].is_cuda:
            self._uploaded[result.untyped_storage().data_ptr()] = args[0].flatten().clone()
        kind, flops = "other", 0.0
        if name in _MATMULS:
            kind, flops = "matmul", self._matmul_flops(*(args[1:3] if "add" in name else args[:2]))
        elif "attention" in name:
            kind, flops = "cudnn" if "cudnn" in name else "flash", self._attention_flops(op, args, kwargs)
        self.launches.append(Launch(kind, name, flops, self._traffic(op, name, args, kwargs, result)))

    def _traffic(self, op: Any, name: str, args: Any, kwargs: Any, result: Any) -> float:
        inputs, written = _on_gpu((args, kwargs)), written_tensors(op, args, kwargs)
        fresh = [x for x in _on_gpu(result) if not any(x is y for y in inputs)]
        if name.startswith("new_") or name.endswith("_like"):
            return self._bytes(fresh)
        if name in _LOOKUPS:
            return 2 * self._bytes(fresh)
        if name == "index_add_":
            return 3 * self._bytes(args[3])
        if name == "_fused_adamw_":  # It writes the gradients back only if it scales them.
            return self._bytes(args[0]) * (7 if kwargs.get("grad_scale") is None else 8)
        is_only_written = name in _ONLY_WRITE or "out" in kwargs  # It is among the inputs already.
        return self._bytes([inputs, fresh, [] if is_only_written else written])

    def note_experts_kernel(self, name: str, args: Any) -> None:
        """Those of `triton_rows.py` and `triton_matmuls.py`. They return at once where no rows are in use."""
        kind, flops, tensors = "other", 0.0, _on_gpu(args)
        if not any(self.rows_in_use.values()) or name == "_clear_idle":
            tensors = []
        elif name == "_take":
            tensors = [args[0], args[0]]
        elif name == "_activate_backward":  # It reads the gradient, and writes in its place.
            tensors.append(args[2])
        elif name == "_linear":
            kind, flops = "matmul", self._matmul_flops(args[1], args[2].mT)
        elif name == "_add_outer":
            kind, flops = "matmul", self._matmul_flops(args[1].T, args[2])
        self.launches.append(Launch(kind, name, flops, self._bytes(tensors)))

    def _matmul_flops(self, left: Tensor, right: Tensor) -> float:
        return 2 * self._elements(left) * right.shape[-1]

    def _attention_flops(self, op: Any, args: Any, kwargs: Any) -> float:
        names = [each.name for each in op._schema.arguments]
        call = dict(zip(names, args, strict=False)) | kwargs
        query, key = call["query"], call["key"]
        if query.dim() == 3:  # [tokens, heads, width]
            num_queries, num_keys = (self._lengths(call[f"cum_seq_{side}"]) for side in "qk")
        else:  # [rows, heads, tokens, width]
            num_queries, num_keys = (np.full(len(x), x.shape[2]) for x in (query, key))
        hidden = num_queries**2 / 2 if call.get("is_causal") else 0
        num_scores = query.shape[1] * float((num_queries * num_keys - hidden).sum())
        # Backward computes the scores again, and then four products.
        return 2 * num_scores * query.shape[-1] * (5 if "backward" in op.__name__ else 2)

    def _lengths(self, ends: Tensor) -> np.ndarray:
        uploaded = self._uploaded[ends.untyped_storage().data_ptr()]
        return np.diff(uploaded[ends.storage_offset() :][: len(ends)].numpy().astype(np.int64))

    def _bytes(self, tensors: Any) -> float:
        return sum(self._elements(x) * x.itemsize for x in _on_gpu(tensors))

    def _elements(self, x: Tensor) -> float:
        sizes = [size for size, stride in zip(x.shape, x.stride(), strict=True) if stride]
        return math.prod(self.rows_in_use.get(size, size) for size in sizes)


def _tensors_of(kernel: Any, args: Any) -> list[tuple[str, Tensor]]:
    return [(name, x) for name, x in zip(kernel.fn.arg_names, args, strict=False) if isinstance(x, Tensor)]


def _on_gpu(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_cuda]
