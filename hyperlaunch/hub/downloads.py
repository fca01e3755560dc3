"""Download files of one commit from the Hugging Face hub, for models and tokenizers alike. No torch.

The hub's cache cannot tell a file that a repository lacks from one that a download never reached. So the
names of each commit's files are kept too. With them, a whole download needs no network, and the rest of an
interrupted one is fetched.
"""

import glob
import json
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from hyperlaunch.errors import InputError
from hyperlaunch.machine.folders import cache_folder

SMALL_FILES = ("*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt", "additional_chat_templates/*.jinja")
_LISTING_VERSION = 1
TIMEOUT_S = 10.0


def commit_of(revision: str | None) -> str | None:
    """The commit in `COMMIT` or in `BRANCH@COMMIT`, which is how a run stores its revision."""
    match = re.fullmatch(r"(?:.+@)?([0-9a-f]{40})", revision or "")
    return match[1] if match else None


def download(key: str, name: str, revision: str | None, patterns: Sequence[str] = SMALL_FILES) -> Path:
    """A folder, named as its commit, with each file of the repository that matches one of `patterns`.

    A branch or tag is looked up on the hub. Without a revision, the cache's copy of `main` comes first.
    `key` is the config key that holds `name`.
    """
    commit = commit_of(revision)
    cached = cached_folder(name, commit or revision)
    if cached and revision is None:
        commit = cached.name
    if cached and commit and _missing_files(name, cached, patterns) == []:
        return cached

    given = f"{key}={name}" + (f" at revision {revision}" if revision else "")
    try:
        return _fetch(name, commit or revision, patterns)
    except Exception as error:  # The client's HTTP library, and so its errors, differ between its versions.
        reason = first_line(error)
        if cached is None or _missing_files(name, cached, patterns):
            raise InputError(
                f"{given} is not a folder, and the hub did not give it: {reason}. Check the name and the "
                "network, and start again: the download goes on where it ended. For a gated or private "
                "model, accept its terms and run `hf auth login`."
            ) from error
    warn_once(f"{given}: using the files in {cached}, which the hub did not confirm: {reason}.")
    return cached


def _fetch(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import HfApi, snapshot_download

    info = HfApi().model_info(name, revision=revision, timeout=TIMEOUT_S)
    files = [sibling.rfilename for sibling in info.siblings or ()]
    _save_listing(name, str(info.sha), files)
    wanted = _matching(files, patterns)
    # Asked for by its name, a branch is noted in the cache, where an offline launch looks for it.
    folder = Path(snapshot_download(name, revision=revision, allow_patterns=list(map(glob.escape, wanted))))
    # When the connection fails, the client may return whatever folder it has.
    if missing := [file for file in wanted if not (folder / file).is_file()]:
        raise OSError(f"{missing[0]} did not arrive")
    return folder


def cached_folder(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
    except (OSError, ValueError):
        return None


def _matching(files: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """As in a shell, `*` does not reach into a subfolder."""
    return [
        file
        for file in files
        if any(fnmatchcase(file, pattern) and file.count("/") == pattern.count("/") for pattern in patterns)
    ]


def _missing_files(name: str, folder: Path, patterns: Sequence[str]) -> list[str] | None:
    """None if the commit's files are not known, as when another program filled the cache."""
    try:
        listing = json.loads(_listing_file(name, folder.name).read_bytes())
    except (OSError, ValueError):
        return None
    if listing["version"] != _LISTING_VERSION:
        return None
    return [file for file in _matching(listing["files"], patterns) if not (folder / file).is_file()]


def _save_listing(name: str, commit: str, files: list[str]) -> None:
    file = _listing_file(name, commit)
    with suppress(OSError):  # A listing that is absent or cut short costs one more request.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"version": _LISTING_VERSION, "files": files}))


def _listing_file(name: str, commit: str) -> Path:
    return cache_folder("hub") / name / f"{commit}.json"


def first_line(error: BaseException) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    return lines[0].rstrip(".!") if lines else type(error).__name__


@cache
def warn_once(text: str) -> None:
    print(text, file=sys.stderr)
