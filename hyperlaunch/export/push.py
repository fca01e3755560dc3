"""Upload an export to the Hugging Face hub. No torch."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.export.folder import write_json
from hyperlaunch.export.private import public_name
from hyperlaunch.hub.downloads import TIMEOUT_S, first_line
from hyperlaunch.hub.model_files import read_json
from hyperlaunch.machine.outages import without_credentials
from hyperlaunch.models.pretrained.adapter_config import ADAPTER_CONFIG

# Loaders prefer some of these to others, so one that an earlier export left would win over this one's.
_OF_A_MODEL = (
    *("model*.safetensors*", "adapter_model.safetensors", "config.json", "*_config.json", "tokenizer*"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
    *("chat_template.*", "additional_chat_templates/*"),
)
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write there."


def check_repository(name: str, is_public: bool) -> bool:
    """Refuse one that cannot be pushed to as asked. Returns whether the upload will be private."""
    from huggingface_hub import HfApi, errors, get_token

    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        raise InputError(f"--push {without_credentials(name)} is no name of a repository. Use OWNER/NAME.")
    if get_token() is None:
        raise InputError(f"--push {name}: you are not logged in to the hub. {_LOG_IN}")
    try:
        is_private = HfApi().model_info(name, timeout=TIMEOUT_S).private
    except errors.HFValidationError as error:
        raise InputError(f"--push {name}: {first_line(error)}.") from None
    except Exception as error:  # The client's HTTP library, and so its errors, differ between its versions.
        if type(error) is errors.RepositoryNotFoundError:
            return not is_public
        raise InputError(
            f"--push {name}: the hub did not answer: {_reason(error)}. Check the network. {_LOG_IN}"
        ) from None
    if not is_private and not is_public:
        raise InputError(
            f"--push {name}: that repository exists and is public, so anyone could download the model. Name "
            "another, make it private on the hub, or add --public."
        )
    return bool(is_private)


def push(folder: Path, name: str, is_public: bool) -> str:
    """`folder` is absolute. A repository that exists stays as private as it is. Returns a line to print."""
    from huggingface_hub import HfApi

    is_private, api = check_repository(name, is_public), HfApi()  # The export may have taken a while.
    try:
        api.create_repo(name, private=is_private, exist_ok=True)
        with _as_uploaded(folder) as files:
            api.upload_folder(
                repo_id=name,
                folder_path=files,
                delete_patterns=list(_OF_A_MODEL),
                commit_message="Upload an export of hyperlaunch",
            )
    except Exception as error:
        raise HyperlaunchError(
            f"The upload to {name} failed: {_reason(error)}. {_LOG_IN} The export in {folder} is whole. To "
            "push again, export into another folder."
        ) from None
    return f"Pushed it to {name}, which is {'private' if is_private else 'public'}."


@contextmanager
def _as_uploaded(folder: Path) -> Iterator[Path]:
    """The same files, but an adapter does not say where on this machine its base lies."""
    if not (folder / ADAPTER_CONFIG).exists():
        yield folder
        return
    config = read_json(folder / ADAPTER_CONFIG)
    base = config["base_model_name_or_path"]
    with tempfile.TemporaryDirectory() as name:
        copy = Path(shutil.copytree(folder, Path(name, "export"), copy_function=os.symlink))
        (copy / ADAPTER_CONFIG).unlink()
        write_json(copy / ADAPTER_CONFIG, config | {"base_model_name_or_path": base and public_name(base)})
        yield copy


def _reason(error: Exception) -> str:
    return re.sub(r"://\S*@", "://", first_line(error))
