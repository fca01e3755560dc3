"""Write a checkpoint in the format of torch.distributed.checkpoint, and checksum its files on the way.

`dcp.save` would send pickles between the ranks. So each rank drives DCP's writer by itself, and the first
makes the map of the whole checkpoint from what the others report in plain values.
"""

import contextlib
import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from hyperlaunch.compat import checkpoint_place
from hyperlaunch.run_folder.checkpoint.manifest import INDEX, LOCAL_STATE, Checksum
from hyperlaunch.run_folder.checkpoint.snapshot import TensorSlice


class Chunk(NamedTuple):
    """One box of the tensor `name`, and the bytes of `file` that hold it."""

    name: str
    dtype: str
    shape: Sequence[int]
    offsets: Sequence[int]
    sizes: Sequence[int]
    file: str = ""
    position: int = 0
    length: int = 0

    def write_item(self) -> dcp.WriteItem:
        box = dcp.ChunkStorageMetadata(torch.Size(self.offsets), torch.Size(self.sizes))
        data = TensorWriteData(box, TensorProperties(getattr(torch, self.dtype)), torch.Size(self.shape))
        return dcp.WriteItem(MetadataIndex(self.name, self.offsets), WriteItemType.SHARD, tensor_data=data)


def write_slices(
    boxes: Mapping[str, Sequence[TensorSlice]], folder: Path, rank: int, local: bytes | None = None
) -> tuple[list[Chunk], dict[str, Checksum]]:
    """Write this rank's files. Returns where the slices lie, and the checksums."""
    planner, writer = _Planner(boxes), _Writer(folder)
    writer.set_up_storage_writer(rank == 0, rank=rank, use_collectives=False)
    plan = writer.prepare_local_plan(planner.create_local_plan())
    places = {result.index: result.storage_data for result in writer.write_data(plan, planner).wait()}
    chunks = []
    for chunk in planner.chunks:
        place = places[MetadataIndex(chunk.name, chunk.offsets)]
        chunks.append(chunk._replace(file=place.relative_path, position=place.offset, length=place.length))
    if local is not None:
        with writer.files.create_stream(folder / LOCAL_STATE.format(rank=rank), "wb") as stream:
            stream.write(local)
    return chunks, writer.files.checksums


def write_maps(chunks: Sequence[Chunk], folder: Path) -> None:
    """Write `.metadata` and the index, for the chunks of all ranks. DCP checks that they tile each tensor."""
    chunks = list({(chunk.name, *chunk.offsets): chunk for chunk in chunks}.values())  # Replicas stand once.
    plan = dcp.SavePlan([chunk.write_item() for chunk in chunks])
    _, metadata = dcp.DefaultSavePlanner(flatten_state_dict=False).create_global_plan([plan])
    results = []
    index: dict[str, Any] = {}
    for chunk in chunks:
        place = chunk.file, chunk.position, chunk.length
        results.append(
            WriteResult(MetadataIndex(chunk.name, chunk.offsets), chunk.length, checkpoint_place(*place))
        )
        entry = index.setdefault(chunk.name, {"shape": chunk.shape, "chunks": []})
        entry["chunks"].append([chunk.offsets, chunk.sizes, *place])
    _Writer(folder).finish(metadata, [results])
    (folder / INDEX).write_text(json.dumps(index, separators=(",", ":")))


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, boxes: Mapping[str, Sequence[TensorSlice]]) -> None:
        super().__init__(flatten_state_dict=False)
        self.boxes = {(name, box.offsets): box for name, own in boxes.items() for box in own}
        self.chunks = [
            Chunk(name, str(box.values.dtype).removeprefix("torch."), box.shape, offsets, box.values.shape)
            for (name, offsets), box in self.boxes.items()
        ]

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan([chunk.write_item() for chunk in self.chunks])

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        name = write_item.index.fqn
        box = self.boxes[name, tuple(write_item.index.offset or ())]
        # An update can overflow after a finite loss, and the loss that shows it comes after the save.
        if (
            box.must_be_finite
            and box.values.numel()
            and not torch.stack(box.values.aminmax()).isfinite().all()
        ):
            raise FloatingPointError(name)
        return box.values


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path) -> None:
        # Copying ahead would use CUDA from the background thread. The files sync themselves.
        super().__init__(folder, sync_files=False, per_thread_copy_ahead=0)
        self.fs = self.files = _Files()

    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # The default records the path of the partial folder.


class _Files(FileSystem):
    def __init__(self) -> None:
        self.checksums: dict[str, Checksum] = {}

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike, mode: str) -> Iterator[Any]:
        with open(path, mode) as file:
            stream = _SummedStream(file)
            yield stream
            if stream.error:
                raise stream.error
            file.flush()
            os.fsync(file.fileno())
        self.checksums[Path(path).name] = Checksum(stream.size, stream.digest.hexdigest())


class _SummedStream(io.RawIOBase):
    """Holds a write error back until the file ends: `torch.save` would report a full disk as a bad offset."""

    def __init__(self, file: Any) -> None:
        self.file, self.size, self.digest = file, 0, hashlib.sha256()
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        if self.error is None:
            try:
                self.file.write(data)
                self.digest.update(data)
            except OSError as error:
                self.error = error
        size = memoryview(data).nbytes
        self.size += size
        return size

    def tell(self) -> int:
        return self.size
