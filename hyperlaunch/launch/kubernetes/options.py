"""What a manifest must know beyond the recipe: the image, the Secret and the volumes."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hyperlaunch.config.values import shown
from hyperlaunch.errors import InputError

DEFAULT_SECRET = "hyperlaunch"
DEFAULT_CLAIM = "hyperlaunch-runs"
SHARED_MEMORY = Path("/dev/shm")
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_OF_THE_IMAGE = ("/", "/bin", "/dev", "/etc", "/lib", "/usr", "/usr/local", str(SHARED_MEMORY))


@dataclass(frozen=True)
class Claim:
    """A PersistentVolumeClaim, and where the containers see it."""

    name: str
    path: Path
    subfolder: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Claim":
        name, _, path = text.partition(":")
        if not path.startswith("/"):
            raise InputError(
                f"--volume {shown(text)} is not CLAIM:PATH. Name a PersistentVolumeClaim and the absolute "
                "path to mount it at, such as --volume shared:/shared."
            )
        return cls(_object_name("--volume", name), Path(os.path.normpath(path)))

    def __post_init__(self) -> None:
        if str(self.path) in _OF_THE_IMAGE:
            raise InputError(f"A volume at {self.path} would hide the image's own files. Use another path.")


@dataclass(frozen=True)
class Options:
    image: str | None = None
    secret: str = DEFAULT_SECRET
    service_account: str | None = None
    claims: Sequence[Claim] = ()

    def __post_init__(self) -> None:
        if self.image is not None and not re.fullmatch(r"\w[\w./:@-]*", self.image, re.ASCII):
            raise InputError(f"--image {shown(self.image)} names no image. Use REGISTRY/NAME:TAG.")
        _object_name("--secret", self.secret)
        if self.service_account is not None:
            _object_name("--service-account", self.service_account)
        paths = [claim.path for claim in self.claims]
        if twice := next((path for path in paths if paths.count(path) > 1), None):
            raise InputError(f"--volume names {shown(str(twice))} twice. Give each volume its own path.")


def is_on(claims: Sequence[Claim], path: Path) -> bool:
    return any(path.is_relative_to(claim.path) for claim in claims)


def _object_name(flag: str, name: str) -> str:
    if len(name) > 253 or not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name):
        raise InputError(
            f"{flag} {shown(name)} is no name in Kubernetes. Use lower-case letters, digits, - and dots."
        )
    return name
