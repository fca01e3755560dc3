"""Keep a frozen tower's features on disk, so that each picture goes through it once.

A file is named by all that decides its values, and has them as they were computed. So it makes no difference
to a run whether one is there. When the room is used up, what no run has read since this one began makes way,
oldest first. After that nothing more is kept: in a further epoch, the pictures at hand are as good as any.
"""

import hashlib
import os
import shutil
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from hyperlaunch.distributed.world import World
from hyperlaunch.machine.folders import cache_folder

_LEAST_FREE_BYTES = 2 * 2**30  # of the disk, which checkpoints may need


class FeatureCache:
    def __init__(self, most_bytes: int, world: World) -> None:
        """Collective. Each rank gets an equal part of the room, and of the files that may go."""
        self._folder, self._began = cache_folder("features"), time.time()
        self._is_on, self.tower_key = most_bytes > 0, ""
        """What decides the features, but for the picture."""
        self._writer = ThreadPoolExecutor(1, "features")
        files = _files_in(self._folder) if self._is_on else []
        self._room = (most_bytes - sum(size for _, size, _ in files)) / world.size
        self._removable = [file for _, _, file in sorted(files, reverse=True)][world.rank :: world.size]
        world.gather(None)  # No rank writes before all have counted.
        if self._is_on:
            self._make_room(0)

    def read(self, checksum: bytes, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """None if they are not there, or are damaged."""
        file = self._file(checksum)
        with suppress(OSError):
            content = memoryview(bytearray(file.read_bytes() if self._is_on else b""))
            is_whole = len(content) - 4 == torch.Size(shape).numel() * dtype.itemsize
            if is_whole and _crc(content[:-4]) == content[-4:]:
                with suppress(OSError):
                    os.utime(file)
                return torch.frombuffer(content[:-4], dtype=dtype).view(shape)
        return None

    def write(self, checksum: bytes, features: Tensor) -> None:
        """A disk that is full or read-only only costs time."""
        file, size = self._file(checksum), features.nbytes + 4
        if not self._is_on or not self._make_room(size):
            return
        self._room -= size
        content = features.contiguous().view(-1).view(torch.uint8).to("cpu", non_blocking=True)
        if not features.is_cuda:
            return _save(file, content)
        arrived = torch.cuda.current_stream(features.device).record_event()
        self._writer.submit(arrived.synchronize)  # The step does not wait for the copy or for the disk.
        self._writer.submit(_save, file, content)

    def _make_room(self, size: int) -> bool:
        while self._room < size and self._removable:
            file = Path(self._removable.pop())
            with suppress(OSError):
                if (stat := file.stat()).st_mtime < self._began:
                    file.unlink()
                    self._room += stat.st_size
        return self._room >= size

    def _file(self, checksum: bytes) -> Path:
        name = hashlib.sha256(self.tower_key.encode() + checksum).hexdigest()
        return self._folder / name[:2] / name[2:32]


def _save(file: Path, content: Tensor) -> None:
    draft = file.with_suffix(f".{os.getpid()}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(file.parent).free > _LEAST_FREE_BYTES:
            draft.write_bytes(b"".join([content.numpy().data, _crc(content.numpy().data)]))
            draft.replace(file)
    except OSError:
        with suppress(OSError):
            draft.unlink()


def _files_in(folder: Path) -> list[tuple[float, int, str]]:
    """When each was last read, its size and its path."""
    found = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                stat = os.stat(file := os.path.join(parent, name))
                found.append((stat.st_mtime, stat.st_size, file))
    return found


def _crc(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")
