"""Find a whole checkpoint. Every rank calls these, and checks its share of the files."""

import logging

from hyperlaunch.distributed.world import World
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.machine.urls import Place
from hyperlaunch.run_folder.checkpoint.files import share_of
from hyperlaunch.run_folder.checkpoint.locate import locate
from hyperlaunch.run_folder.checkpoint.manifest import MANIFEST, Damaged, Manifest
from hyperlaunch.run_folder.checkpoint.read import Reader, refuse_damaged
from hyperlaunch.run_folder.checkpoint.store import Store

log = logging.getLogger(__name__)


def open_together(source: Place, world: World) -> Reader:
    """A checkpoint, or the newest one of a run that this launch does not own."""
    # Rank 0 chooses, because that run may commit another checkpoint at any moment.
    newest = locate(source)
    name = world.gather(None if newest == source else newest.name)[0]
    folder = source if name is None else source / "checkpoints" / name
    try:
        return _open(folder, world)
    except Damaged as damage:
        raise refuse_damaged(folder, str(damage)) from None


def open_step(store: Store, step: int, world: World) -> Reader:
    """The checkpoint that the user chose to resume from. No other will do."""
    if world.rank == 0:
        store.clear_partials()
    folder = store.steps()[step]
    try:
        return _open(folder, world, step)
    except Damaged as damage:
        raise HyperlaunchError(
            f"Checkpoint {folder} is damaged: {damage}. Restore it from a copy, or give "
            "checkpoint.resume_from another step."
        ) from None


def open_newest(store: Store, world: World) -> Reader | None:
    """The checkpoint to resume from, or None if the run never had one. Damaged ones are set aside."""
    store.check_readable()
    leads = world.rank == 0
    if leads:
        store.clear_partials()
    listed = [(step, folder.name) for step, folder in store.steps().items()] if leads else None
    for step, name in world.gather(listed)[0]:
        folder = store.folder / name
        try:
            return _open(folder, world, step)
        except Damaged as damage:
            if leads:
                kept = store.set_aside(step)
                log.info(f"Checkpoint {folder} is damaged: {damage}. It is kept as {kept.name}.")
    if world.gather(leads and bool(store.damaged()))[0]:
        raise HyperlaunchError(
            f"Every checkpoint in {store.folder} is damaged, so the run cannot resume. Restore one from a "
            "copy. To start from step 1 instead, choose another run.dir, or move the damaged-* folders away."
        )
    return None


def _open(folder: Place, world: World, step: int | None = None) -> Reader:
    """Raises `Damaged` on all ranks or on none."""
    damage = ""
    try:
        manifest = Manifest.read(folder)
        if step is not None and manifest.progress.step != step:
            raise Damaged(f"its {MANIFEST} is that of step {manifest.progress.step}")
        files = manifest.check_files(folder, share_of(manifest.files, world.rank, world.size))
    except Damaged as error:
        damage = str(error)
    for found in filter(None, world.gather(damage)):
        raise Damaged(found)
    return Reader(files, manifest)
