"""A `Run` as it is kept in a run folder, and as it travels to the ranks."""

import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hyperlaunch.config.compose import compose_over
from hyperlaunch.config.from_environment import SECTION, stored_section, written_tree
from hyperlaunch.config.job import Job, Sharing
from hyperlaunch.config.migrations import CONFIG_FORMAT
from hyperlaunch.config.overrides import config_dirs_of
from hyperlaunch.config.places import absolute
from hyperlaunch.config.recipes import CONFIG_FILE, pop_stored_keys
from hyperlaunch.config.schema.generation import SERVER_KEYS
from hyperlaunch.config.schema.model import SHAPE_KEYS
from hyperlaunch.config.schema.run import Reference, Run
from hyperlaunch.config.schema.table import run_from_tree, run_to_tree
from hyperlaunch.config.settings import Origin, expand, removal
from hyperlaunch.config.store import Store
from hyperlaunch.config.yaml_file import dump_yaml, read_yaml, short_path
from hyperlaunch.errors import InputError
from hyperlaunch.machine.folders import replacing
from hyperlaunch.machine.urls import Place, place_of


def to_plain(run: Run) -> dict[str, Any]:
    """The run as a recipe spells it, in values that JSON can hold, with its version. It holds no secret."""
    keys = written_tree(run) | stored_section(run)
    return {"format_version": CONFIG_FORMAT, **keys, "search_path": list(run.search_path)}


def to_ranks(job: Job) -> dict[str, Any]:
    """For `from_launcher`. It holds the values of the references too, and must not leave this machine."""
    return {
        "run": to_plain(replace(job.recipe, references=())),
        "references": list(map(asdict, job.recipe.references)),
        "why_eager": job.why_eager,
        "sharing": asdict(job.sharing),
    }


def from_launcher(message: Mapping[str, Any]) -> Job:
    references = (
        Reference(**each | {"variables": tuple(each["variables"])}) for each in message["references"]
    )
    run = replace(from_plain(message["run"]), references=tuple(references))
    sharing = Sharing(message["sharing"]["why_not"], tuple(message["sharing"]["length_limits"]))
    return Job(run, message["why_eager"], sharing)


def as_recipe(run: Run, with_secrets: bool) -> str:
    """YAML that describes the same run."""
    tree = run_to_tree(run) if with_secrets else written_tree(run, paths_too=False)
    if run.dir_is_generated:
        tree["run"]["dir"] = None
    if not run.model.is_builtin:
        tree["model"] = {name: value for name, value in tree["model"].items() if name not in SHAPE_KEYS}
    return dump_yaml(tree)


def from_plain(stored: Mapping[str, Any]) -> Run:
    """The reverse of `to_plain`, for a run without references. Keys that it lacks take their defaults."""
    tree = {"format_version": CONFIG_FORMAT, **stored}
    search_path = pop_stored_keys(tree, "the stored config")
    return run_from_tree(tree, search_path=search_path)


def save_run(run: Run, file: str | Path) -> None:
    with replacing(Path(file)) as draft:
        draft.write_text(dump_yaml(to_plain(run)), encoding="utf-8")


def load_run(run_dir: str | Place, overrides: Sequence[str] = (), forget: Collection[str] = ()) -> Run:
    """The run that a folder holds, wherever the folder has moved to, with overrides on top.

    The keys in `forget` take their defaults in place of their stored values. A reference to the environment
    is resolved if its variables are set. Whoever needs its value calls `require_variables`.
    """
    place = place_of(str(run_dir), "The run folder ")
    if isinstance(place, Path):
        folder = Path(absolute(str(place), Path.cwd()))
        return _load(folder, str(folder), overrides, forget)
    with tempfile.TemporaryDirectory() as copy:
        with suppress(FileNotFoundError):
            Path(copy, CONFIG_FILE).write_bytes((place / CONFIG_FILE).read())
        try:
            return _load(Path(copy), str(place), overrides, forget)
        except InputError as error:
            raise InputError(str(error).replace(short_path(Path(copy)), str(place))) from None


def _load(folder: Path, run_dir: str, overrides: Sequence[str], forget: Collection[str]) -> Run:
    file = folder / CONFIG_FILE
    if not os.path.isfile(file):
        raise InputError(
            f"{short_path(folder)} is not a run folder: it has no {CONFIG_FILE}. "
            "Name the folder that was run.dir in training."
        )
    tree = read_yaml(file, slack=16)
    if "format_version" not in tree:
        raise InputError(f"{short_path(file)} has no format_version, so training did not write it.")
    if overrides or forget or SECTION in tree:
        store = Store(config_dirs_of(overrides))
        changes = [change for name in forget for change in removal(name)]
        changes += expand("run.dir", run_dir, Origin(literal=True))
        return compose_over(store, [store.add_recipe(file, tree), store.add(changes)], overrides)
    try:
        run = from_plain({str(name): value for name, value in tree.items()})
    except InputError as error:
        raise InputError(f"{short_path(file)}: {error}") from None
    return replace(run, run=replace(run.run, dir=run_dir))


def run_to_evaluate(run_dir: str, overrides: list[str]) -> Run:
    """The stored run on this machine alone, unless the overrides name other nodes.

    The nodes that trained it may be gone, or still be meeting at its endpoint. So may its server be gone,
    or still be sampling for it.
    """
    # An override may name another model or tokenizer. The same one gets its commit back from the checkpoint.
    revisions = ("model.revision", "data.tokenizer_revision") if overrides else ()
    of_server = [f"generation.{name}" for name in ("server", "max_correction", *SERVER_KEYS)]

    def load(*forget: str) -> Run:
        return _with_own_server_dir(load_run(run_dir, overrides, (*revisions, *of_server, *forget)))

    stored = load_run(run_dir).launch
    if stored.rdzv_endpoint is None and stored.node_counts[-1] == 1:
        return load()
    run = load("launch.nnodes", "launch.rdzv_endpoint")
    if run.launch.rdzv_endpoint is not None or run.launch.node_counts[-1] > 1:
        return load("launch.rdzv_endpoint")
    forget = ("launch.nnodes", "launch.rdzv_endpoint", "fsdp.replicas")
    run = load(*forget)
    if (run.launch.nproc_per_node or 0) % run.pass_config.min_world_size:  # Its axes spanned nodes.
        return load(*forget, "launch.nproc_per_node")
    return run


def _with_own_server_dir(run: Run) -> Run:
    """A launch clears its folder of weights, and the run that trains may be using its own."""
    generation = run.generation
    if generation.server is None:
        return run
    if generation.server_dir is None:
        raise InputError(
            "An evaluation writes nothing into the run folder, so generation.server needs "
            "generation.server_dir. Name a folder that the server sees too."
        )
    return replace(run, generation=replace(generation, server_dir=f"{generation.server_dir}/eval"))
