"""The checkpoint that a path or a URL stands for. No torch."""

from hyperlaunch.errors import InputError
from hyperlaunch.machine.urls import Place
from hyperlaunch.run_folder.checkpoint.bucket_store import store_at
from hyperlaunch.run_folder.checkpoint.manifest import MANIFEST
from hyperlaunch.run_folder.checkpoint.store import WHOLE


def locate(source: Place) -> Place:
    """`source` if it is a checkpoint, else the newest checkpoint of the run in it."""
    if (source / MANIFEST).exists() or (WHOLE.fullmatch(source.name) and source.is_dir()):
        return source
    store = store_at(source)
    store.check_readable()
    for folder in store.steps().values():
        return folder
    problem = "holds no checkpoint" if source.exists() else "does not exist"
    raise InputError(f"{source} {problem}. Name a run folder, or a folder in its checkpoints/.")


def run_folder_of(checkpoint: Place) -> Place:
    """The checkpoint itself, if it has been copied out of its run."""
    above = checkpoint.parent, checkpoint.parent.parent
    return next((folder.parent for folder in above if folder.name == "checkpoints"), checkpoint)
