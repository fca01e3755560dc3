"""The folder through which weights reach the server. Each version has a folder and a name of its own."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.hub.model_files import CONFIG, INDEX
from hyperlaunch.launch.cluster.server import LATEST

SHARD_BYTES = 2**31  # The host holds one at a time.


class WeightsFolder:
    """One rank's part of it. `launch` begins the names of this launch's versions, on all ranks."""

    def __init__(self, path: Path, launch: str, rank: int) -> None:
        self.path, self._launch, self._rank = path, launch, rank

    def of(self, name: str) -> Path:
        return self.path / f"{name}-rank{self._rank}"

    def write_adapter(self, name: str, tensors: dict[str, Tensor], config: Mapping[str, Any]) -> None:
        with self._writing(name) as folder:
            _save(tensors, folder / "adapter_model.safetensors")
            (folder / "adapter_config.json").write_text(json.dumps(config))

    def write_whole(
        self, name: str, tensors: Iterable[tuple[str, Tensor]], config: Mapping[str, Any]
    ) -> None:
        """With its config, so that a server can also start from it."""
        with self._writing(name) as folder:
            places: dict[str, str] = {}
            for number, shard in enumerate(_shards(tensors), start=1):
                places |= dict.fromkeys(shard, file := f"model-{number:05}.safetensors")
                _save(shard, folder / file)
                shard.clear()
            (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
            (folder / CONFIG).write_text(json.dumps(config))
            link = folder / LATEST
            link.symlink_to(folder.name)
            link.replace(self.path / LATEST)

    def remove(self, but: str | None = None) -> None:
        """This rank's versions, and what killed launches have left."""
        for folder in self.path.glob("hyperlaunch-*-rank*"):
            is_needed = folder.name.startswith(self._launch) and not folder.name.endswith(
                f"-rank{self._rank}"
            )
            if not is_needed and (but is None or folder != self.of(but)):
                shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        try:
            self.of(name).mkdir(parents=True)
            yield self.of(name)
        except (OSError, SafetensorError) as error:
            raise HyperlaunchError(
                f"Cannot write the server's weights into {self.path}: {getattr(error, 'strerror', error)}. "
                "Make room there, or name another folder in generation.server_dir."
            ) from None


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    num_bytes = 0
    for name, tensor in tensors:
        if shard and num_bytes + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, num_bytes = {}, 0
        # A copy, since safetensors refuses views of one storage.
        shard[name] = tensor.new_empty(tensor.shape, device="cpu").copy_(tensor)
        num_bytes += tensor.nbytes
    yield shard


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    save_file(tensors, file, {"format": "pt"})
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask.
