"""Read any box of any tensor from a checkpoint, whatever layout wrote it.

DCP's own reader unpickles `.metadata`. This one takes the same facts from index.json, and reads
tensors with `weights_only`, so no code in the files runs.
"""

import io
import json
import pickle
from pathlib import Path

import torch

from hyperlaunch.boxes import overlap, slices
from hyperlaunch.checkpoint.manifest import INDEX, OPTIMIZER, Damaged, Manifest
from hyperlaunch.checkpoint.store import CheckpointStore, locate
from hyperlaunch.errors import HyperlaunchError


class Reader:
    """A checkpoint whose checksums the caller has checked."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.progress, self.step = folder, manifest.progress, manifest.progress.step
        self._index = json.loads((folder / INDEX).read_bytes())
        self.shapes: dict[str, tuple[int, ...]] = {
            name: tuple(entry["shape"])
            for name, entry in self._index.items()
            if not name.startswith(OPTIMIZER)
        }

    def __contains__(self, name: str) -> bool:
        return name in self._index

    @torch.no_grad()
    def fill(self, name: str, offsets: tuple[int, ...], out: torch.Tensor) -> None:
        """Write the box of `name` that starts at `offsets` and has the shape of `out`."""
        wanted, num_filled = slices(offsets, out.shape), 0
        for starts, sizes, file, position, length in self._index[name]["chunks"]:
            if shared := overlap(slices(starts, sizes), wanted):
                in_chunk, in_out = shared
                part = self._load(file, position, length)[in_chunk]
                out[in_out].copy_(part)
                num_filled += part.numel()
        if num_filled != out.numel():
            raise ValueError(f"{name} has no box of shape {tuple(out.shape)} at {offsets} in {self.folder}")

    def _load(self, file: str, position: int, length: int) -> torch.Tensor:
        try:
            with (self.folder / file).open("rb") as stream:
                stream.seek(position)
                return torch.load(io.BytesIO(stream.read(length)), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise HyperlaunchError(
                f"{self.folder / file} holds more than tensors, and is not loaded."
            ) from None
        except OSError as error:
            raise HyperlaunchError(
                f"Cannot read {self.folder / file}: {error.strerror}. If its run is still going, "
                "a newer checkpoint may have replaced it: try again."
            ) from None


def open_weights(source: Path | str) -> Reader:
    """Check and open a checkpoint, or the newest one of a run. Needs no process group, and moves nothing."""
    folder = locate(Path(source))
    try:
        manifest = Manifest.read(folder)
        manifest.check_files(folder, manifest.files)
    except Damaged as damage:
        raise refuse_damaged(folder, str(damage)) from None
    return Reader(folder, manifest)


def refuse_damaged(folder: Path, damage: str) -> HyperlaunchError:
    """Outside a resume, an older checkpoint is the user's choice to make."""
    older = [
        other for other in CheckpointStore(folder.parent.parent).steps().values() if other.name < folder.name
    ]
    fix = f"Name the one before it, {older[0]}." if older else "Restore it from a copy."
    return HyperlaunchError(f"Checkpoint {folder} is damaged: {damage}. {fix}")
