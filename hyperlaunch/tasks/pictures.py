"""Settle whether a job takes pictures. It needs no torch."""

from dataclasses import replace
from pathlib import Path

from hyperlaunch.config.job import Job
from hyperlaunch.data.pictures.find import has_pictures, has_tower
from hyperlaunch.data.pictures.processor import check_installed
from hyperlaunch.data.sources.find import find_sources
from hyperlaunch.errors import InputError
from hyperlaunch.hub.model_files import resolve_pretrained
from hyperlaunch.tasks.build import build_task


def with_pictures_settled(job: Job, training: bool = True, downloads_data: bool = True) -> Job:
    """`data.pictures` becomes true if the model takes pictures and the data has one.

    Without `downloads_data`, a data set of the hub has pictures only if some key speaks of them.
    """
    model, data = job.recipe.model, job.recipe.data
    folder = None if model.pretrained is None else resolve_pretrained(model.pretrained, False, model.revision)
    if folder is None or not has_tower(folder) or model.target is not None:
        because = "a model that takes no pictures" if model.target is None else "model._target_"
        if data.pictures:
            raise InputError(f"data.pictures=true does not work with {because}. Remove it, or name another.")
        return _without_pictures(job, because)
    if reason := why_no_pictures(job, training, downloads_data, folder):
        return _without_pictures(job, reason)
    if not build_task(job.task).takes_pictures:
        raise InputError(
            "The data has pictures, which only objective=next_token, dpo and grpo take. Use one of those, "
            "or leave the pictures out with data.allow_dropped=[media]."
        )
    check_installed()
    return job.with_sections(data=replace(data, pictures=True))


def why_no_pictures(
    job: Job, training: bool = True, downloads_data: bool = True, folder: Path | None = None
) -> str | None:
    """What keeps pictures from a model that takes them, if anything does."""
    model, data = job.recipe.model, job.recipe.data
    if data.pictures is False or "media" in data.allow_dropped or data.target is not None:
        return "keys of data that leave pictures out"
    if data.pictures is None:
        sources = [source for each in find_sources(data, training) for source in each]
        at_hand = [source for source in sources if downloads_data or not source.hub]
        is_assumed = at_hand != sources and (model.train_vision or bool(data.processor_args))
        if not is_assumed and not has_pictures(data, at_hand, folder):
            return "data in which no record has a picture"
    return None


def _without_pictures(job: Job, because: str) -> Job:
    job.recipe.model.refuse_unused(["train_vision"], because)
    job.recipe.data.refuse_picture_keys(because)
    return job
