"""How a layer's tokens reach its experts, and which kernels run them.

| kernel | serves | the host |
|---|---|---|
| grouped | compiled steps on GPUs, by torch's grouped matmul or Triton's | waits only for `all_to_all` |
| looped | CPUs, uncompiled steps, and cards as old as the T4 | reads the experts' loads once in each layer |
"""

import math
from dataclasses import dataclass

import torch

from hyperlaunch.config.collectives import AllGather, AllToAll
from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis.cost import exchange_seconds
from hyperlaunch.graph.ir.step import CompileSpec
from hyperlaunch.graph.lowering.experts.mlp import Schedule
from hyperlaunch.nn.experts.routed import Experts

_SPARE_SHARE = 0.25  # of the usual rows, that are kept beyond them
_WINDOW_BYTES = {"cpu": 2**20, "cuda": 2**31}  # of a window's rows and features: within a core's cache
_LEAST_WINDOW = 256  # rows, below which a matmul is bound by reading its weight
_ALIGNMENT = 8  # elements of bf16 in 16 bytes
_MOST_GROUPS = 1023
_EXCHANGES = 5  # of a layer's tokens: out and back in forward and in backward, and out again for backward
_OPS_FOR_A_WINDOW, _OPS_FOR_AN_EXPERT, _OPS_FOR_A_WAIT = 25, 12, 30  # that the host starts


@dataclass(frozen=True)
class Layer:
    """The sizes of a layer of experts, for one micro-batch of one rank."""

    num_tokens: int
    num_choices: int
    experts: Experts  # this rank's
    target: CompileSpec

    @property
    def num_local(self) -> int:
        return len(self.experts.down[0])

    @property
    def row_elements(self) -> int:
        """Of one row's input, its features and its hidden features."""
        _, width, hidden = self.experts.down[0].shape
        return width + self.experts.gate_up[0].shape[1] + hidden

    @property
    def usual_copies(self) -> float:
        """To how many ranks a token goes, if it picks its experts at random."""
        size = self.target.mesh.ep
        missed = math.comb((size - 1) * self.num_local, self.num_choices)
        return size * (1 - missed / max(math.comb(size * self.num_local, self.num_choices), 1))

    def mode(self) -> str:
        """`auto` takes the one that adds less time, among those that `audit.allow` gives `ep`."""
        config = self.target.config
        if self.target.mesh.ep == 1:
            return "local"
        if config.ep.mode != "auto":
            return config.ep.mode
        if config.inductor.cuda_graphs or "all_to_all" not in config.audit.allow.get("ep", ["all_to_all"]):
            return "all_gather"
        return min(("all_gather", "all_to_all"), key=self.added_seconds)

    def schedule(self, mode: str) -> Schedule:
        target, usual = self.target, self.num_tokens * self.num_choices
        most = target.mesh.ep * self.num_tokens * min(self.num_choices, self.num_local)
        if target.mesh.ep == 1:
            most = usual
        on_gpu, row_bytes = target.hardware.device == "cuda", self.row_elements * target.dtype.itemsize
        window = max(_WINDOW_BYTES[target.hardware.device] // row_bytes, _LEAST_WINDOW)
        is_grouped = self.why_not_grouped() is None
        kept = min(math.ceil(usual * (1 + _SPARE_SHARE)), most)
        # A loop sizes each window by its rows. Equal windows keep the allocator's blocks alike.
        window = window if is_grouped else min(window, math.ceil(kept / math.ceil(kept / window)))
        in_triton = on_gpu and target.config.has_regions
        return Schedule(usual, kept, most, window, is_grouped, in_triton, self._suits_grouped_mm())

    def most_bytes(self, mode: str) -> int:
        schedule, size = self.schedule(mode), self.target.mesh.ep
        _, num_features, width = self.experts.gate_up[0].shape
        num_rows = max(stop - start for start, stop in schedule.windows(schedule.most))
        num_copies = 2 * size + min(self.num_choices, size) * (mode == "all_to_all")
        elements = num_copies * self.num_tokens * width + schedule.kept * num_features
        elements += num_rows * self.row_elements
        return elements * self.target.dtype.itemsize

    def why_not_grouped(self) -> str | None:
        # On older cards Triton leaves the tensor cores unused, so a loop over cuBLAS is faster.
        if not self.target.hardware.has("bf16"):
            return "grouped matmuls need a GPU that has bf16"
        if not self.target.config.has_regions:
            return "grouped matmuls need an inductor.mode that compiles"
        return None

    def _suits_grouped_mm(self) -> bool:
        """On other cards, and in other types, torch's grouped matmul is itself a loop on the host."""
        sizes = {size for weight in (*self.experts.gate_up, *self.experts.down) for size in weight.shape[1:]}
        fits = self.num_local <= _MOST_GROUPS and not any(size % _ALIGNMENT for size in sizes)
        return fits and self.target.dtype == torch.bfloat16 and self.target.hardware.has("grouped_matmul")

    def refuse_waits_in_a_cuda_graph(self, mode: str) -> None:
        reason = (
            "ep.mode=all_to_all sends only what is needed" if mode == "all_to_all" else self.why_not_grouped()
        )
        if reason and self.target.config.inductor.cuda_graphs and self.target.training:
            raise InputError(
                f"inductor.cuda_graphs=true cannot replay experts whose loads the host reads: {reason}. "
                "Use inductor.cuda_graphs=false."
            )

    def added_seconds(self, mode: str) -> float:
        """The exchanges, the passes over their buffers, and the calls that a waiting host cannot hide."""
        target, schedule, hardware = self.target, self.schedule(mode), self.target.hardware
        token_bytes = self.num_tokens * self.experts.down[0].shape[1] * target.dtype.itemsize
        whole: float = target.mesh.ep * token_bytes
        if mode == "all_gather":
            seconds, traffic = exchange_seconds(AllGather(("ep",)), whole, target), whole
        else:
            sent = self.usual_copies * token_bytes
            seconds, traffic = exchange_seconds(AllToAll(("ep",)), sent, target), 3 * sent + 0.4 * whole
        seconds = _EXCHANGES * (seconds + traffic / (1e9 * hardware.memory_gb_per_s))
        waits = mode == "all_to_all" or not schedule.is_grouped
        num_ops = _OPS_FOR_A_WINDOW * len(schedule.windows(schedule.usual if waits else schedule.most))
        if waits:
            num_ops += _OPS_FOR_A_WAIT
        if not schedule.is_grouped:
            num_ops += _OPS_FOR_AN_EXPERT * self.num_local
        return seconds + 1e-6 * hardware.op_us * num_ops
