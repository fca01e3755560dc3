"""Check the places that a command will write to, before it does any work."""

import os
from pathlib import Path

from hyperlaunch.config.places import absolute
from hyperlaunch.config.values import shown
from hyperlaunch.errors import InputError


def page_file(name: str, example: str) -> Path:
    """The file that `--html` names. Its folder may not exist yet."""
    file, advice = Path(absolute(name, Path.cwd())), f"Name one such as {example}."
    if os.path.isdir(file) or not may_write_in(file.parent):
        raise InputError(f"--html {shown(name)}: no file can be written there. {advice}")
    if os.path.isfile(file) and file.suffix.lower() not in (".html", ".htm") and file.stat().st_size:
        raise InputError(f"--html {shown(name)} would replace a file that is no page. {advice}")
    return file


def may_write_in(folder: Path) -> bool:
    nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK)
