"""The secret by which the nodes of one launch know each other.

It is `$HYPERLAUNCH_SECRET`. Without that variable, the endpoint's node draws one, and leaves it for as long
as it runs in a file that only its user can read, in a folder that the nodes share.
"""

import hmac
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.machine.folders import cache_folder
from hyperlaunch.machine.urls import is_url

VARIABLE = "HYPERLAUNCH_SECRET"
ID_BYTES, SIGNATURE_BYTES = 8, 32
_SHORTEST = 16


class NotAMember(Exception):
    """The two ends of a connection have no secret in common."""


@dataclass(frozen=True)
class Secret:
    launch_id: bytes
    """It is public. With it, what one launch has signed is of no use in another."""
    key: bytes = field(repr=False)

    def sign(self, purpose: str, message: bytes) -> bytes:
        return hmac.digest(self.key, self.launch_id + purpose.encode() + b"\0" + message, "sha256")

    def has_signed(self, purpose: str, message: bytes, signature: bytes) -> bool:
        return hmac.compare_digest(self.sign(purpose, message), signature)


def given_key() -> bytes | None:
    text = os.environ.get(VARIABLE, "").strip()
    if 0 < len(text) < _SHORTEST:
        raise InputError(
            f"{VARIABLE} is short enough to guess. Use {_SHORTEST} characters or more, such as those that "
            "`openssl rand -hex 16` prints."
        )
    return os.fsencode(text) or None


def require_key_for_bucket(job: Job) -> None:
    """Left in a bucket, the secret would let all who may read there run code on the nodes."""
    if is_url(job.recipe.run.dir) and job.recipe.launch.node_counts[-1] > 1 and given_key() is None:
        raise InputError(
            f"The nodes know each other by a secret, which is not stored in run.dir={job.folder}. Give every "
            f"node the same {VARIABLE}, such as one that `openssl rand -hex 16` prints."
        )


def secret_folder(job: Job, has_run_folder: bool) -> Path:
    """A folder that a node can name before it has heard from the others."""
    if not has_run_folder:
        return cache_folder("launches")
    return Path.cwd() / "runs" if job.recipe.dir_is_generated else Path(job.recipe.run.dir)


@contextmanager
def new_secret(folder: Path) -> Iterator[Secret]:
    """For the endpoint's node."""
    launch_id = secrets.token_bytes(ID_BYTES)
    if key := given_key():
        yield Secret(launch_id, key)
        return
    key, file = secrets.token_bytes(32), _file(folder, launch_id)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
            stream.write(key)
    except OSError as error:
        raise InputError(
            f"Cannot leave the nodes' secret in {folder}: {error.strerror}. Fix that, or set {VARIABLE} on "
            "every node."
        ) from None
    try:
        yield Secret(launch_id, key)
    finally:
        with suppress(OSError):
            file.unlink()


def find_secret(folder: Path, launch_id: bytes) -> Secret:
    """For the other nodes."""
    if key := given_key():
        return Secret(launch_id, key)
    try:
        os.listdir(folder)  # This refreshes what NFS has cached about it.
        return Secret(launch_id, _file(folder, launch_id).read_bytes())
    except OSError:
        raise NotAMember from None


def refusal(endpoint: str, folder: Path) -> InputError:
    opening = f"This node cannot show that it belongs to the run at {endpoint}"
    if given_key():
        return InputError(f"{opening}: that has another {VARIABLE}, or none. Give every node the same.")
    return InputError(
        f"{opening}: it can read no secret of that launch in {folder}. Run every node as one user, with the "
        f"same run.dir on a file system that all of them mount, or give every node the same {VARIABLE}."
    )


def _file(folder: Path, launch_id: bytes) -> Path:
    return folder / f".secret-{launch_id.hex()}"
