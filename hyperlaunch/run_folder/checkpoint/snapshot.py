"""What one rank gives to a checkpoint. Each part of a run adds its own state."""

import io
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch

from hyperlaunch.run_folder.checkpoint.manifest import Progress


@dataclass(frozen=True)
class TensorSlice:
    """The `values` that start at `offsets` in a whole tensor of `shape`."""

    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    values: torch.Tensor
    must_be_finite: bool = False
    is_copy: bool = False  # in the host's memory, where training does not change it


@dataclass
class Snapshot:
    progress: Progress
    left_out: frozenset[str] = frozenset()
    """The weights that the checkpoint's base holds."""
    tensors: dict[str, list[TensorSlice]] = field(default_factory=dict)
    optimizer_records: dict[str, Any] = field(default_factory=dict)
    """Those of all ranks are merged, as are their `progress.num_updates`."""
    local: dict[str, Any] = field(default_factory=dict)
    """This rank's own values, by the part that keeps them: numbers, text, tensors and containers of those."""
    files: dict[str, str] = field(default_factory=dict)
    """Text that is the same on all ranks, by the name of its file."""

    def note(self, **progress: Any) -> None:
        self.progress = replace(self.progress, **progress)


class HasState(Protocol):
    def save_state(self, snapshot: Snapshot) -> None: ...


def serialized(local: Any) -> bytes:
    """Raises pickle.UnpicklingError for what a resume could not load without running code."""
    stream = io.BytesIO()
    torch.save(local, stream)
    torch.load(io.BytesIO(stream.getvalue()), map_location="cpu", weights_only=True)
    return stream.getvalue()
