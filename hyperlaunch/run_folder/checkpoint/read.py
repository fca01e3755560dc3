"""Read any box of any tensor from a checkpoint, whatever layout wrote it.

DCP's own reader unpickles `.metadata`. This one takes the same facts from index.json, and reads
tensors with `weights_only`, so no code in the files runs.
"""

import io
import json
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from hyperlaunch.distributed.world import World
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.machine.urls import Place, place_of
from hyperlaunch.models.pretrained.tensors import TensorFiles
from hyperlaunch.nn.slices import overlap, slices
from hyperlaunch.run_folder.checkpoint.base import NotTheBase, open_base
from hyperlaunch.run_folder.checkpoint.bucket_store import store_at
from hyperlaunch.run_folder.checkpoint.files import CheckpointFiles
from hyperlaunch.run_folder.checkpoint.locate import locate
from hyperlaunch.run_folder.checkpoint.manifest import (
    AVERAGE,
    INDEX,
    LOCAL_STATE,
    OPTIMIZER,
    OPTIMIZERS,
    Base,
    Checkpoint,
    Damaged,
    Manifest,
)


class Reader(Checkpoint):
    """A checkpoint whose checksums the caller has checked. It also gives the weights of its base."""

    def __init__(self, files: CheckpointFiles, manifest: Manifest) -> None:
        super().__init__(files.folder, manifest)
        self.files, self._names = files, manifest.files.keys()
        self._index = json.loads(files.read(INDEX))
        self.shapes: dict[str, tuple[int, ...]] = {
            name: tuple(entry["shape"])
            for name, entry in self._index.items()
            if not name.startswith((OPTIMIZER, AVERAGE))
        }
        self.base = manifest.base
        self._gives_average = False
        self._base_files: TensorFiles | None = None
        if self.base is not None:
            self.shapes |= {name: tuple(tensor.shape) for name, tensor in self.base.tensors.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._index or name in self.shapes

    def open_base(
        self, places: Sequence[Base], world: World | None = None, check_config: bool = True
    ) -> Base:
        """Take the frozen weights from the first of `places` that holds the very same. Collective."""
        problems = []
        for place in places:
            try:
                self.base, self._base_files = open_base(place, world, check_config)
                return self.base
            except NotTheBase as problem:
                problems.append(f"{place.place}: {problem}")
        raise InputError(
            f"{self.folder} holds only what trained, and needs the pretrained model that it trained with. "
            f"That is not in {'; nor in '.join(problems)}. Restore it, or name a copy: with "
            "model.pretrained=FOLDER checkpoint.allow_changes=true, or for an export with --base FOLDER."
        )

    def use_average(self) -> None:
        """From now on, a weight that has a moving average reads as that."""
        if not any(name.startswith(AVERAGE) for name in self._index):
            raise InputError(f"{self.folder} holds no average of the weights. Use train.ema_decay=null.")
        self._gives_average = True

    def optimizer_records(self) -> dict[str, Any]:
        return json.loads(self.files.read(OPTIMIZERS)) if OPTIMIZERS in self._names else {}

    def local(self, part: str, rank: int) -> Any:
        """What a part has kept on this rank, or None. A rank that is new gets the first one's."""
        for each in (rank, 0):
            if (file := LOCAL_STATE.format(rank=each)) in self._names:
                return self._load(file).get(part)
        return None

    def whole(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(self.shapes[name], dtype=dtype)
        self.fill(name, (0,) * tensor.dim(), tensor)
        return tensor

    @torch.no_grad()
    def fill(self, name: str, offsets: tuple[int, ...], out: torch.Tensor) -> None:
        """Write the box of `name` that starts at `offsets` and has the shape of `out`."""
        if self.base is not None and name in self.base.tensors:
            if self._base_files is None:
                self.open_base([self.base])
            assert self._base_files is not None
            self._base_files.fill(self.base.tensors[name].stored_as, offsets, out)
            return
        if self._gives_average and AVERAGE + name in self._index:
            name = AVERAGE + name
        wanted, num_filled = slices(offsets, out.shape), 0
        for starts, sizes, file, position, length in self._index[name]["chunks"]:
            if shared := overlap(slices(starts, sizes), wanted):
                in_chunk, in_out = shared
                part = self._load(file, position, length)[in_chunk]
                out[in_out].copy_(part)
                num_filled += part.numel()
        if num_filled != out.numel():
            raise ValueError(f"{name} has no box of shape {tuple(out.shape)} at {offsets} in {self.folder}")

    def _load(self, file: str, position: int = 0, length: int | None = None) -> Any:
        try:
            content = io.BytesIO(self.files.read(file, position, length))
            return torch.load(content, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise HyperlaunchError(
                f"{self.folder / file} holds more than tensors, and is not loaded."
            ) from None
        except OSError as error:
            raise HyperlaunchError(
                f"Cannot read {self.folder / file}: {error.strerror}. If its run is still going, "
                "a newer checkpoint may have replaced it: try again."
            ) from None


def open_weights(source: Place | str) -> Reader:
    """Check and open a checkpoint, or the newest one of a run. Needs no process group, and moves nothing."""
    folder = locate(place_of(str(source)))
    try:
        manifest = Manifest.read(folder)
        files = manifest.check_files(folder, manifest.files)
    except Damaged as damage:
        raise refuse_damaged(folder, str(damage)) from None
    return Reader(files, manifest)


def refuse_damaged(folder: Place, damage: str) -> HyperlaunchError:
    """Outside a resume, an older checkpoint is the user's choice to make."""
    older = [other for other in store_at(folder.parent.parent).steps().values() if other.name < folder.name]
    fix = f"Name the one before it, {older[0]}." if older else "Restore it from a copy."
    return HyperlaunchError(f"Checkpoint {folder} is damaged: {damage}. {fix}")
