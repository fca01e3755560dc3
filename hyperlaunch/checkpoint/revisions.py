"""Tie a run to the commits of the hub repositories that it starts from. No torch.

Any program that shares the hub's cache can move a branch. A run therefore stores `COMMIT`, or `BRANCH@COMMIT`
if the user named a branch or tag, and its ranks, resumes, evaluations and exports all read that commit.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import load_run
from hyperlaunch.data.sources.find import hub_revisions
from hyperlaunch.data.sources.hub import dataset_commit
from hyperlaunch.data.tokenizer_files import local_tokenizer
from hyperlaunch.downloads import commit_of, download
from hyperlaunch.models.hub.files import local_model, speaking_of_teacher


def pin_revisions(run: Run, checkpoint: Path | None) -> Run:
    """The run with a commit in each revision. `checkpoint` is the one that it goes on from, if any."""
    earlier = run if checkpoint is None else load_run(checkpoint)
    model, data = run.model, run.data
    if model.pretrained is not None and local_model(model.pretrained, model.revision) is None:
        stored = earlier.model.revision if earlier.model.pretrained == model.pretrained else None
        look_up = partial(_model_commit, "model.pretrained", model.pretrained)
        model = replace(model, revision=_pin(model.revision, stored, look_up))
    if data.tokenizer is not None and data.tokenizer != "bytes" and local_tokenizer(data.tokenizer) is None:
        stored = earlier.data.tokenizer_revision if earlier.data.tokenizer == data.tokenizer else None
        look_up = partial(_model_commit, "data.tokenizer", data.tokenizer)
        data = replace(data, tokenizer_revision=_pin(data.tokenizer_revision, stored, look_up))
    data = replace(data, revision=_pin_data_sets(data, earlier.data))
    return replace(run, model=model, data=data, objective=_pin_teacher(run.objective, earlier.objective))


def _pin_teacher(objective: ObjectiveConfig, earlier: ObjectiveConfig) -> ObjectiveConfig:
    name, asked = objective.teacher, objective.teacher_revision
    with speaking_of_teacher():
        if name is None or local_model(name, asked):
            return objective
        stored = earlier.teacher_revision if earlier.teacher == name else None
        look_up = partial(_model_commit, "objective.teacher", name)
        return replace(objective, teacher_revision=_pin(asked, stored, look_up))


def _pin_data_sets(data: DataConfig, earlier: DataConfig) -> tuple[str, ...]:
    stored = [(earlier.path[at], revision) for at, revision in hub_revisions(earlier).items()]
    pinned = []
    for at, asked in hub_revisions(data).items():
        # A data set may be named twice, for two subsets. Then its entries are matched in order.
        match = next((entry for entry in stored if entry[0] == data.path[at]), None)
        if match:
            stored.remove(match)
        pinned.append(_pin(asked, match[1] if match else None, partial(dataset_commit, data.path[at])))
    return tuple(pinned)


def _model_commit(key: str, name: str, revision: str | None) -> str:
    return download(key, name, revision).name


def _pin(asked: str | None, stored: str | None, look_up: Callable[[str | None], str]) -> str:
    stored_commit = commit_of(stored)
    # The same command resumes at the same commit, wherever its branch has moved.
    if stored and stored_commit and (asked is None or stored == f"{asked}@{stored_commit}"):
        return stored
    commit = commit_of(asked) or look_up(asked)
    if stored and commit == stored_commit:
        return stored  # Another name for the same commit is no change.
    if asked is None:
        return commit
    return asked if commit_of(asked) else f"{asked}@{commit}"
