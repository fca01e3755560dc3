"""What a rank imports while it waits for the launcher's checks. Imports are most of a start."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module

from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.hub.downloads import cached_folder, commit_of
from hyperlaunch.hub.model_files import local_model
from hyperlaunch.models.pretrained.config import builtin_shape

INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"
# No family's own module is among them, since some open a GPU as they are imported.
_TRANSFORMERS = (
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.generation.utils",
)


def libraries_of(job: Job) -> Sequence[str]:
    """In the launcher: what the model will need, as far as the files on this machine tell."""
    model = job.recipe.model
    if model.target is not None or model.pretrained is None:
        return _TRANSFORMERS if (model.target or "").startswith("transformers.") else ()
    with suppress(InputError):  # The preflight will tell.
        folder = local_model(model.pretrained, model.revision)
        folder = folder or cached_folder(model.pretrained, commit_of(model.revision) or model.revision)
        if folder and builtin_shape(model, folder, job.recipe.train.seq_len) is None:
            return _TRANSFORMERS
    return ()


def import_shared(entry: str) -> None:
    """What is the same in all ranks. Other people's code may read the rank, so it is left for later."""
    with _quickly():
        from hyperlaunch.compat import FakeTensorMode

        import_module("hyperlaunch.distributed.world")
        if entry.startswith("hyperlaunch."):
            import_module(entry.partition(":")[0])
            FakeTensorMode()  # The first one imports as much again as torch does.


def import_libraries(modules: Sequence[str]) -> None:
    with _quickly(), suppress(Exception):  # It will fail again where the model is built, with a message.
        for module in modules:
            import_module(module)


@contextmanager
def _quickly() -> Iterator[None]:
    """Imports make many objects, which each collection would walk in vain."""
    has_cache = INDUCTOR_CACHE in os.environ
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        if not has_cache:  # torch has put its default there, and ours is chosen with the device.
            os.environ.pop(INDUCTOR_CACHE, None)
