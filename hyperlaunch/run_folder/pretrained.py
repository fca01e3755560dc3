"""What a run reads from pretrained folders at every launch: the model's config, and all of a teacher.

A checkpoint holds neither, so it records a checksum of each, under the key that names the folder.
"""

from collections.abc import Mapping
from pathlib import Path

from hyperlaunch.config.job import Job
from hyperlaunch.config.stored import load_run
from hyperlaunch.distributed.world import World
from hyperlaunch.errors import InputError
from hyperlaunch.hub.model_files import CONFIG
from hyperlaunch.run_folder.changes import flat_keys
from hyperlaunch.run_folder.checkpoint.base import config_checksum, model_checksum
from hyperlaunch.run_folder.checkpoint.read import Reader

_MODEL = "model.pretrained"


def pretrained_checksums(
    pretrained_dir: Path | None, side_models: Mapping[str, Path], world: World
) -> dict[str, str]:
    """Collective. The first rank's hold for all."""
    checksums = {key: model_checksum(folder, world) for key, folder in side_models.items()}
    if pretrained_dir is not None and (checksum := config_checksum(pretrained_dir)):
        checksums = {_MODEL: checksum} | checksums
    return world.gather(checksums)[0]


def check_pretrained(job: Job, saved: Reader, checksums: Mapping[str, str]) -> list[str]:
    """Refuse a folder whose content has changed under its name. Returns the allowed changes, as sentences."""
    recorded = dict(saved.progress.pretrained_sha256 or {})
    if saved.base is not None:
        recorded.pop(_MODEL, None)  # The base is checked as a whole.
    old, new = flat_keys(load_run(saved.folder)), flat_keys(job.recipe)
    changes = [
        f"{'the' if key == _MODEL else 'a weight or the'} {CONFIG} of {key}={new[key]} has changed"
        for key, checksum in checksums.items()
        if recorded.get(key, checksum) != checksum and old[key] == new[key]
    ]
    if changes and not job.recipe.checkpoint.allow_changes:
        raise InputError(
            f"Since {saved.folder} was saved, {' and '.join(changes)}. Restore that, or add "
            "checkpoint.allow_changes=true to go on with what is there now."
        )
    return [f"Since the checkpoint, {change}." for change in changes]


def refuse_other_config(saved: Reader, pretrained_dir: Path | None) -> None:
    """For an export, which would give the trained weights a config that they did not train with."""
    recorded = (saved.progress.pretrained_sha256 or {}).get(_MODEL)
    if recorded and pretrained_dir and recorded != config_checksum(pretrained_dir):
        raise InputError(
            f"{pretrained_dir / CONFIG} is not the one that {saved.folder} trained with. Restore it, or name "
            "a folder that has that one with --base FOLDER."
        )
