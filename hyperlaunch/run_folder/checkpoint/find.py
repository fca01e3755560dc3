"""Find a whole checkpoint. Every rank calls these, and checks its share of the files."""

import logging
from pathlib import Path

from hyperlaunch.distributed.world import World
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.run_folder.checkpoint.manifest import MANIFEST, Damaged, Manifest
from hyperlaunch.run_folder.checkpoint.read import Reader, refuse_damaged
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore, locate

log = logging.getLogger(__name__)


def open_together(source: Path, world: World) -> Reader:
    """A checkpoint, or the newest one of a run that this launch does not own."""
    # Rank 0 chooses, because that run may commit another checkpoint at any moment.
    folder = source / world.gather(str(locate(source).relative_to(source)))[0]
    if damage := _damage(folder, world):
        raise refuse_damaged(folder, damage)
    return Reader(folder, Manifest.read(folder))


def open_step(store: CheckpointStore, step: int, world: World) -> Reader:
    """The checkpoint that the user chose to resume from. No other will do."""
    if world.rank == 0:
        store.clear_partials()
    folder = store.steps()[step]
    if damage := _damage(folder, world, step):
        raise HyperlaunchError(
            f"Checkpoint {folder} is damaged: {damage}. Restore it from a copy, or give "
            "checkpoint.resume_from another step."
        )
    return Reader(folder, Manifest.read(folder))


def open_newest(store: CheckpointStore, world: World) -> Reader | None:
    """The checkpoint to resume from, or None if the run never had one. Damaged ones are set aside."""
    store.check_readable()
    leads = world.rank == 0
    if leads:
        store.clear_partials()
    listed = [(step, folder.name) for step, folder in store.steps().items()]
    for step, name in world.gather(listed if leads else None)[0]:
        folder = store.folder / name
        damage = _damage(folder, world, step)
        if not damage:
            return Reader(folder, Manifest.read(folder))
        if leads:
            log.info(f"Checkpoint {folder} is damaged: {damage}. It is kept as {store.set_aside(step).name}.")
    if world.gather(leads and bool(store.damaged()))[0]:
        raise HyperlaunchError(
            f"Every checkpoint in {store.folder} is damaged, so the run cannot resume. Restore one from a "
            "copy. To start from step 1 instead, choose another run.dir, or move the damaged-* folders away."
        )
    return None


def _damage(folder: Path, world: World, step: int | None = None) -> str:
    damage = ""
    try:
        manifest = Manifest.read(folder)
        if step is not None and manifest.progress.step != step:
            raise Damaged(f"its {MANIFEST} is that of step {manifest.progress.step}")
        manifest.check_files(folder, sorted(manifest.files)[world.rank :: world.size])
    except Damaged as error:
        damage = str(error)
    return next((found for found in world.gather(damage) if found), "")
