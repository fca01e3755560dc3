"""Replay a function of one tensor as a CUDA graph."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from hyperlaunch.graph.ir.garbage_collection import without_collection

Result = TypeVar("Result")
_NUM_PLAIN_CALLS = 2  # these compile kernels, tune them and connect communicators, which capture forbids
_captured: "WeakSet[CudaGraphed[Any]]" = WeakSet()


class CudaGraphed(Generic[Result]):
    """Once captured, every call returns the same tensors, overwritten."""

    def __init__(self, function: Callable[[Tensor], Result]) -> None:
        self._function = function
        self._num_calls = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, given: Tensor) -> Result:
        self._num_calls += 1
        if self._num_calls <= _NUM_PLAIN_CALLS:
            return self._function(given)
        if self._graph is None:
            self._graph, self._input = torch.cuda.CUDAGraph(), given.clone()
            _captured.add(self)
            # Collecting an older graph in the middle of this capture would ruin it.
            with without_collection(), torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._result = self._function(self._input)
        self._input.copy_(given)
        self._graph.replay()
        return self._result

    def release(self) -> None:
        """Destroy the graph. A later call captures a new one."""
        if self._graph is not None:
            torch.cuda.synchronize()
            self._graph.reset()
            self._graph = None


def release_graphs() -> None:
    """NCCL waits for ever to destroy a communicator that a living graph has captured."""
    for graphed in _captured:
        graphed.release()
