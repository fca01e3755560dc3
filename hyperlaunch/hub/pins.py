"""Tie a run to the commits of the hub repositories that it starts from.

Any program that shares the hub's cache can move a branch. A run therefore stores `COMMIT`, or `BRANCH@COMMIT`
if the user named a branch or tag, and its ranks, resumes, evaluations and exports all read that commit.
"""

from collections.abc import Callable

from hyperlaunch.hub.downloads import commit_of, download


def pin_model(key: str, name: str, asked: str | None, stored: str | None) -> str:
    """For the hub id `name`, which stands in `key`."""
    return pin(asked, stored, lambda revision: download(key, name, revision).name)


def pin(asked: str | None, stored: str | None, look_up: Callable[[str | None], str]) -> str:
    """`stored` is the revision that the checkpoint has for the same repository."""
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
