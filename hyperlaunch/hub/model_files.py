"""Find a pretrained model's folder, downloading it if need be, and read its JSON files. No torch."""

import glob
import json
import re
from pathlib import Path
from typing import Any

from hyperlaunch.errors import InputError
from hyperlaunch.hub.downloads import download

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def resolve_pretrained(name_or_folder: str | Path, weights: bool = True, revision: str | None = None) -> Path:
    """The model's local folder. Without `weights`, only its config and tokenizer are downloaded."""
    if folder := local_model(name_or_folder, revision):
        return folder
    name = str(name_or_folder)
    folder = download("model.pretrained", name, revision)
    if weights:
        # A single file outranks an index, which may be left over from older shards. So it is fetched first.
        download("model.pretrained", name, folder.name, [WEIGHTS])
        download("model.pretrained", name, folder.name, [glob.escape(file) for file in _weight_names(folder)])
    return folder


def local_model(name_or_folder: str | Path, revision: str | None) -> Path | None:
    """The folder of this name. None where only the hub can have it."""
    given, folder = f"model.pretrained={name_or_folder}", Path(name_or_folder).expanduser()
    if folder.is_file():
        raise InputError(f"{given} is a file. Name the model's folder, such as {folder.parent}.")
    if (folder / "checkpoints").is_dir() and not (folder / CONFIG).exists():
        raise InputError(f"{given} is a run folder. Use checkpoint.init_from, or export the run first.")
    if folder.is_dir():
        if revision is not None:
            raise InputError(f"{given} is a folder, which has no revisions. Use model.revision=null.")
        return folder.absolute()
    if not is_hub_id(str(name_or_folder)):
        raise InputError(
            f"{given}: there is no such folder. Name a model's folder, or a hub id as owner/name."
        )
    return None


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None


def read_json(file: Path, key: str = "model.pretrained") -> dict[str, Any]:
    """The object in a file, in any Unicode encoding. `key` is the config key that led to it."""
    try:
        content = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{key}: {file} is missing. Name a Hugging Face model's folder.") from None
    except OSError as error:
        raise InputError(f"{key}: cannot read {file}: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{file}:{error.lineno}: not valid JSON ({error.msg}). Correct it.") from None
    except (ValueError, RecursionError):
        raise InputError(f"{file} is not JSON in UTF-8. Save it so, or download it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} does not hold a JSON object. Download it again.")
    return content


def weight_files(folder: Path) -> list[Path]:
    files = [folder / name for name in _weight_names(folder)]
    for file in files:
        if not file.is_file():
            pickled = any(folder.glob("pytorch_model*.bin"))
            fix = "Convert its .bin files, which can run code, to safetensors" if pickled else "Download it"
            raise InputError(f"model.pretrained: {file} is missing. {fix}.")
    return files


def unreadable_weights(key: str, file: Path, error: Exception) -> InputError:
    return InputError(
        f"{key}: cannot read {file}: {error}. It may be cut short, or a Git LFS pointer. Download it again."
    )


def weights_entry(folder: Path) -> str:
    """The file that holds or lists the weights. As in `transformers`, a single file comes first."""
    return WEIGHTS if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file() else INDEX


def _weight_names(folder: Path) -> list[str]:
    if weights_entry(folder) == WEIGHTS:
        return [WEIGHTS]
    places = read_json(folder / INDEX).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise InputError(f"{folder / INDEX}: weight_map must map each tensor to a file in the same folder.")
    return sorted(set(names))
