"""The record that makes a folder a checkpoint: format, step, and the checksum of every other file."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hyperlaunch.config.migrations import CHECKPOINT_FORMAT
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.machine.urls import Place
from hyperlaunch.run_folder.checkpoint.files import CheckpointFiles
from hyperlaunch.version import __version__

MANIFEST = "manifest.json"
INDEX = "index.json"
OPTIMIZERS = "optimizers.json"  # What is no tensor of the state of the user's own optimizers.
OPTIMIZER = "optimizer/"  # Optimizer state is keyed optimizer/STATE/NAME, and weights by NAME alone.
AVERAGE = "average/"  # ahead of the name of a weight whose moving average this is
LOCAL_STATE = "state-{rank}.pt"


class Damaged(Exception):
    """A checkpoint is not what was written. The message is a clause that says how."""


@dataclass(frozen=True)
class Checksum:
    size: int
    sha256: str

    @classmethod
    def of(cls, file: Path) -> "Checksum":
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256")
            return cls(stream.tell(), digest.hexdigest())


@dataclass(frozen=True)
class Progress:
    """All of a run's state that is not a tensor. The learning rate and random numbers follow from `step`."""

    step: int
    num_samples: int
    data_fingerprint: str
    num_updates: dict[str, int]  # AdamW's count, by parameter
    precision: str = "fp32"  # What precision=auto came to; an export takes it
    loss_scale: dict[str, float] | None = None  # In fp16
    pretrained_sha256: dict[str, str] | None = None  # Of the model's config and of a teacher, by their keys
    data_version: str = ""  # See `Data.version`


@dataclass(frozen=True)
class BaseTensor:
    stored_as: str  # Its name in the base's files.
    shape: list[int]
    sha256: str


@dataclass(frozen=True)
class Base:
    """The pretrained model that holds the frozen weights `tensors`, which the checkpoint leaves out."""

    name: str  # A hub id, or a folder.
    revision: str | None  # The commit of a hub id.
    config_sha256: str | None
    tensors: dict[str, BaseTensor]

    @property
    def place(self) -> str:
        return self.name if self.revision is None else f"{self.name} at {self.revision}"


@dataclass(frozen=True)
class Manifest:
    progress: Progress
    files: dict[str, Checksum]
    base: Base | None = None
    format: int = CHECKPOINT_FORMAT

    def to_text(self) -> str:
        content = {"written_by": __version__, **asdict(self)}
        return json.dumps({**content, "sha256": _seal(content)}, indent=1) + "\n"

    @classmethod
    def read(cls, folder: Place) -> "Manifest":
        try:
            content = json.loads((folder / MANIFEST).read_bytes())
        except FileNotFoundError:
            raise Damaged(f"{MANIFEST} is missing") from None
        except ValueError:
            raise Damaged(f"{MANIFEST} is not valid JSON") from None
        except OSError as error:
            raise unreadable(folder / MANIFEST, error) from None
        # Every format seals itself in this way, so that a flipped digit cannot pass for a newer format.
        if not isinstance(content, dict) or content.pop("sha256", None) != _seal(content):
            raise Damaged(f"{MANIFEST} does not match its checksum")
        if content["format"] > CHECKPOINT_FORMAT:
            raise InputError(
                f"{folder} has checkpoint format {content['format']}, and hyperlaunch {__version__} reads "
                f"up to {CHECKPOINT_FORMAT}. Install hyperlaunch {content['written_by']} or later."
            )
        files = {name: Checksum(**entry) for name, entry in content["files"].items()}
        if base := content.get("base"):
            tensors = {name: BaseTensor(**entry) for name, entry in base["tensors"].items()}
            base = Base(**base | {"tensors": tensors})
        return cls(Progress(**content["progress"]), files, base, content["format"])

    def check_files(self, folder: Place, names: Iterable[str]) -> CheckpointFiles:
        files = CheckpointFiles(folder)
        for name in names:
            written = self.files[name]
            try:
                found = Checksum.of(files.on_disk(name))
            except FileNotFoundError:
                raise Damaged(f"{name} is missing") from None
            except OSError as error:
                raise unreadable(folder / name, error) from None
            if found.size != written.size:
                raise Damaged(f"{name} has {found.size} bytes, not {written.size}")
            if found != written:
                raise Damaged(f"{name} does not match its checksum")
        return files


class Checkpoint:
    """A folder whose manifest has been read."""

    def __init__(self, folder: Place, manifest: Manifest) -> None:
        self.folder, self.format = folder, manifest.format
        self.progress, self.step = manifest.progress, manifest.progress.step


def _seal(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def unreadable(file: Place, error: OSError) -> HyperlaunchError:
    """Not damage: a checkpoint behind a wrong permission or a lost mount must stay where it is."""
    return HyperlaunchError(f"Cannot read {file}: {error.strerror}. Fix that, and start again.")
