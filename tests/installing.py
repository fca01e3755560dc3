"""An environment that holds hyperlaunch, what it declares for some extras, and nothing else.

A download of torch takes several GB. So each requirement that this environment has is linked from here, with
all that it requires in turn, and pip fetches only the rest.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def snapshot(folder):
    """The working tree, as a repository of its own."""
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run("git", *step, cwd=folder)
    return folder


class Installed:
    def __init__(self, folder, source, extra=""):
        """`source` is a wheel's file, or a URL of git."""
        self.work, prefix, linked = folder / "work", folder / "venv", folder / "linked"
        self.work.mkdir()
        venv.create(prefix, symlinks=True)
        self.python = prefix / "bin/python"
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": str(prefix)})).resolve()
        self._pip("--no-deps", source)
        (own,) = metadata.distributions(name="hyperlaunch", path=[str(self.packages)])
        assert not extra or extra in own.metadata.get_all("Provides-Extra")
        found, missing = _needed(own, extra)
        for distribution in found:
            _link(distribution, linked)
        # Outside the environment, so that pip never removes a file through a link.
        (self.packages / "linked.pth").write_text(str(linked))
        if missing:
            self._pip("-c", ROOT / "constraints.txt", *missing)

    def run(self, *command, **variables):
        return run(*command, cwd=self.work, env=_environment() | variables)

    def hyperlaunch(self, *args, **variables):
        return self.run(self.python.with_name("hyperlaunch"), *args, **variables)

    def _pip(self, *args):
        self.run(sys.executable, "-m", "pip", "--python", self.python, "install", "--no-compile", *args)


def _environment():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def _needed(own, extra):
    """The distributions of this environment that `own` needs, and the requirements that none meets."""
    found, missing, pending, seen = {}, [], [(own, ""), (own, extra)], set()
    while pending:
        distribution, extra = pending.pop()
        if (distribution.name, extra) in seen:
            continue
        seen.add((distribution.name, extra))
        for wanted in map(Requirement, distribution.requires or ()):
            if wanted.marker and not wanted.marker.evaluate({"extra": extra}):
                continue
            name, wanted.marker = canonicalize_name(wanted.name), None
            there = own if name == "hyperlaunch" else next(iter(metadata.distributions(name=name)), None)
            if there is None or not wanted.specifier.contains(there.version, prereleases=True):
                missing.append(wanted)
                continue
            pending += [(there, each) for each in ("", *wanted.extras)]
            if there is not own:
                found[name] = there
    return found.values(), missing


def _link(distribution, folder):
    """A package as a whole. Other folders may be shared, as `google` is, so their files are linked singly."""
    files = {Path(file) for file in distribution.files if ".." not in file.parts}
    for file in files:
        whole = next((x for x in reversed(file.parents[:-1]) if x / "__init__.py" in files), file)
        if not os.path.lexists(link := folder / whole):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(distribution.locate_file(whole))
