"""Keep a frozen tower's features on disk, so that each picture goes through it once.

A file is named by all that decides its values, and has them as they were computed. So it makes no difference
to a run whether one is there. When the room is used up, those that no live run has used make way,
oldest first. After that nothing more is kept: in a further epoch, the pictures at hand are as good as any.
"""

import hashlib
import os
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from hyperlaunch.machine.cache import hold, reserve
from hyperlaunch.machine.folders import cache_folder

_LEAST_FREE_BYTES = 2 * 2**30  # of the disk, which checkpoints may need


class FeatureCache:
    def __init__(self, most_bytes: int) -> None:
        self._folder, self._most_bytes = cache_folder("features"), most_bytes
        self._is_on = self._has_room = most_bytes > 0
        self.tower_key = ""
        """What decides the features, but for the picture."""
        self._writer = ThreadPoolExecutor(1, "features")

    def read(self, checksum: bytes, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """None if they are not there, or are damaged."""
        file = self._file(checksum)
        if not self._is_on or not file.exists():
            return None
        hold(file)
        with suppress(OSError):
            content = memoryview(bytearray(file.read_bytes()))
            is_whole = len(content) - 4 == torch.Size(shape).numel() * dtype.itemsize
            if is_whole and _crc(content[:-4]) == content[-4:]:
                return torch.frombuffer(content[:-4], dtype=dtype).view(shape)
        return None

    def write(self, checksum: bytes, features: Tensor) -> None:
        """A disk that is full or read-only only costs time."""
        if not self._has_room:
            return
        file = self._file(checksum)
        content = features.contiguous().view(-1).view(torch.uint8).to("cpu", non_blocking=True)
        if not features.is_cuda:
            return self._save(file, content)
        arrived = torch.cuda.current_stream(features.device).record_event()
        self._writer.submit(arrived.synchronize)  # The step does not wait for the copy or for the disk.
        self._writer.submit(self._save, file, content)

    def _save(self, file: Path, content: Tensor) -> None:
        self._has_room = self._has_room and reserve("features", content.nbytes + 4, self._most_bytes)
        if not self._has_room:
            return
        hold(file)
        draft = file.with_suffix(f".{os.getpid()}.partial")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(file.parent).free > _LEAST_FREE_BYTES:
                draft.write_bytes(b"".join([content.numpy().data, _crc(content.numpy().data)]))
                draft.replace(file)
        except OSError:
            with suppress(OSError):
                draft.unlink()

    def _file(self, checksum: bytes) -> Path:
        name = hashlib.sha256(self.tower_key.encode() + checksum).hexdigest()
        return self._folder / name[:2] / name[2:32]


def _crc(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")
