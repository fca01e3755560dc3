"""Tie a run to the commits of the hub repositories that it starts from. No torch.

Any program that shares the hub's cache can move a branch. A run therefore stores `COMMIT`, or `BRANCH@COMMIT`
if the user named a branch or tag, and its ranks, resumes, evaluations and exports all read that commit.
"""

from dataclasses import replace
from pathlib import Path

from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import load_run
from hyperlaunch.data.tokenizer_files import local_tokenizer
from hyperlaunch.downloads import commit_of, download
from hyperlaunch.models.hub.files import local_model


def pin_revisions(run: Run, checkpoint: Path | None) -> Run:
    """The run with a commit in each revision. `checkpoint` is the one that it goes on from, if any."""
    earlier = run if checkpoint is None else load_run(checkpoint)
    model, data = run.model, run.data
    if model.pretrained is not None and local_model(model.pretrained, model.revision) is None:
        stored = earlier.model.revision if earlier.model.pretrained == model.pretrained else None
        model = replace(model, revision=_pin("model.pretrained", model.pretrained, model.revision, stored))
    if data.tokenizer is not None and data.tokenizer != "bytes" and local_tokenizer(data.tokenizer) is None:
        stored = earlier.data.tokenizer_revision if earlier.data.tokenizer == data.tokenizer else None
        pinned = _pin("data.tokenizer", data.tokenizer, data.tokenizer_revision, stored)
        data = replace(data, tokenizer_revision=pinned)
    return replace(run, model=model, data=data)


def _pin(key: str, name: str, asked: str | None, stored: str | None) -> str:
    stored_commit = commit_of(stored)
    # The same command resumes at the same commit, wherever its branch has moved.
    if stored and stored_commit and (asked is None or stored == f"{asked}@{stored_commit}"):
        return stored
    commit = commit_of(asked) or download(key, name, asked).name
    if stored and commit == stored_commit:
        return stored  # Another name for the same commit is no change.
    if asked is None:
        return commit
    return asked if commit_of(asked) else f"{asked}@{commit}"
