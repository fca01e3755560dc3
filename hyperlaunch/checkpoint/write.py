"""Write each rank's boxes through torch.distributed.checkpoint, and checksum them on the way."""

import contextlib
import hashlib
import io
import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from hyperlaunch.checkpoint.box import Box
from hyperlaunch.checkpoint.manifest import INDEX, Checksum


def write_boxes(
    boxes: Mapping[str, Sequence[Box]], folder: Path, group: dist.ProcessGroup | None
) -> dict[str, Checksum]:
    """Collective on `group`. Returns the checksums of what this rank wrote; raises on all ranks or none."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")
    writer = _Writer(folder)
    try:
        dcp.save(
            {}, storage_writer=writer, planner=_Planner(boxes), process_group=group, no_dist=group is None
        )
    except dcp.CheckpointException as error:  # Not an Exception, so callers would miss it.
        raise next(iter(error.failures.values()))[0] from None
    return writer.files.checksums


class _Planner(dcp.DefaultSavePlanner):
    """Plans plain boxes. The inherited global plan checks that the ranks' boxes tile each tensor."""

    def __init__(self, boxes: Mapping[str, Sequence[Box]]) -> None:
        super().__init__(flatten_state_dict=False)
        self.boxes = {(name, box.offsets): box for name, own in boxes.items() for box in own}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for (name, _), box in self.boxes.items():
            chunk = dcp.ChunkStorageMetadata(torch.Size(box.offsets), box.values.shape)
            data = TensorWriteData(chunk, TensorProperties(box.values.dtype), torch.Size(box.shape))
            items.append(
                dcp.WriteItem(MetadataIndex(name, box.offsets), WriteItemType.SHARD, tensor_data=data)
            )
        return dcp.SavePlan(items)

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
        self.folder = folder
        self.fs = self.files = _Files()

    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # The default records the path of the partial folder.

    def finish(self, metadata: dcp.Metadata, results: list[list[Any]]) -> None:
        super().finish(metadata, results)
        index, places = {}, {result.index: result.storage_data for rank in results for result in rank}
        for name, tensor in metadata.state_dict_metadata.items():
            assert isinstance(tensor, dcp.TensorStorageMetadata)
            chunks = []
            for chunk in tensor.chunks:
                place = places[MetadataIndex(name, chunk.offsets)]
                chunks.append([chunk.offsets, chunk.sizes, place.relative_path, place.offset, place.length])
            index[name] = {"shape": tensor.size, "chunks": chunks}
        with self.files.create_stream(self.folder / INDEX, "wb") as stream:
            stream.write(json.dumps(index, separators=(",", ":")).encode())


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

    def rename(self, path: str | os.PathLike, new_path: str | os.PathLike) -> None:
        super().rename(path, new_path)
        self.checksums[Path(new_path).name] = self.checksums.pop(Path(path).name)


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
