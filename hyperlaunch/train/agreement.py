"""Before training, ranks check that they are parts of one run. Each check fails on all ranks or on none."""

import hashlib
from collections.abc import Mapping

import torch

from hyperlaunch.config.job import Job
from hyperlaunch.data.load import Data
from hyperlaunch.distributed.world import World
from hyperlaunch.errors import InputError
from hyperlaunch.run_folder.changes import flat_keys
from hyperlaunch.version import __version__

# Nodes may reach the same things by different paths. The data and the run folder are compared by content.
_OWN_TO_A_NODE = (
    *("launch.", "run.dir"),
    *("data.path", "data.eval_path", "data.tokenizer", "data.chat_template"),
)


def check_same_setup(job: Job, world: World) -> None:
    versions = {"The version of hyperlaunch": __version__, "The version of torch": str(torch.__version__)}
    _check_same(versions, world, "Install the same on every node.")
    keys = {key: value for key, value in flat_keys(job.recipe).items() if not key.startswith(_OWN_TO_A_NODE)}
    _check_same(keys, world, "Give every node the same recipe and overrides.")


def check_same_data(data: Data, world: World) -> None:
    facts = {
        "The fingerprint of the training data": data.fingerprint,
        "The fingerprint of the evaluation data": data.eval_fingerprint,
    }
    place, _, digest = data.version.partition(":")
    if len(set(world.gather(place))) == 1 and digest != data.fingerprint:
        facts["The version of the training data"] = digest
    _check_same(facts, world, "Give every node the same files and tokenizer.")


def _check_same(facts: Mapping[str, str], world: World, fix: str) -> None:
    digest = hashlib.sha256(repr(sorted(facts.items())).encode()).hexdigest()
    if len(set(world.gather(digest))) == 1:
        return
    (first, expected), *others = world.gather([world.describe_rank(), dict(facts)])
    other, found = next((who, theirs) for who, theirs in others if theirs != expected)
    differences = [
        f"{name} is {expected.get(name, 'unset')} on {first} and {found.get(name, 'unset')} on {other}."
        for name in {**expected, **found}
        if expected.get(name) != found.get(name)
    ]
    raise InputError(f"The nodes differ. {' '.join(differences)} {fix}")
