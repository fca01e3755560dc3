"""The frozen pretrained weights that a checkpoint refers to, in place of holding them.

The ranks share the work of the checksums, so the base is read once and not once by each.
"""

import hashlib
import json
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.distributed.world import World
from hyperlaunch.errors import InputError
from hyperlaunch.hub.model_files import CONFIG, local_model, read_json, resolve_pretrained, weight_files
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.pretrained.tensors import TensorFiles
from hyperlaunch.run_folder.checkpoint.manifest import Base, BaseTensor

_MOST_READERS = 8  # threads of a rank, each with a part of a tensor in memory


class NotTheBase(Exception):
    """A place does not hold the base. The message is a clause that says why."""


def describe_base(config: ModelConfig, model: BuiltModel, names: Collection[str], world: World) -> Base:
    """A reference to the pretrained values of the parameters `names`. Collective."""
    assert model.pretrained is not None and model.pretrained_dir is not None
    files, stored_as = model.pretrained.files, model.pretrained.stored_as
    checksums = _checksums(files, [stored_as[name] for name in names], world)
    tensors = {
        name: BaseTensor(stored_as[name], list(files.shapes[stored_as[name]]), checksums[stored_as[name]])
        for name in names
    }
    base = Base("", None, config_checksum(model.pretrained_dir), tensors)
    return located_at(base, config, model.pretrained_dir)


def located_at(base: Base, config: ModelConfig, folder: Path) -> Base:
    """The same reference, to the model that `config` names and that lies in `folder`."""
    assert config.pretrained is not None
    if local_model(config.pretrained, None):
        return replace(base, name=str(folder), revision=None)
    return replace(base, name=config.pretrained, revision=folder.name)  # The hub's cache names it so.


def open_base(base: Base, world: World | None, check_config: bool = True) -> tuple[Base, TensorFiles]:
    """The files that `base` names, if they hold what it describes. Raises on every rank or on none.

    Without `check_config`, the config may have changed, and the reference that is returned has the new one.
    """
    problem, files = "", None
    try:
        folder = resolve_pretrained(base.name, revision=base.revision)
        files = TensorFiles("model.pretrained", weight_files(folder))
        config_sha256 = config_checksum(folder)
        if check_config and config_sha256 != base.config_sha256:
            problem = f"its {CONFIG} has changed"
        for tensor in base.tensors.values():
            files.assemble(tensor.stored_as)
            if list(files.shapes.get(tensor.stored_as, [-1])) != tensor.shape:
                problem = f"its {tensor.stored_as} is gone, or has another shape"
                break
    except InputError as error:
        is_gone = base.revision is None and not Path(base.name).exists()
        problem = "that folder is gone" if is_gone else f"it cannot be read ({str(error).rstrip('.')})"
    for each in [problem] if world is None else world.gather(problem):
        if each:
            raise NotTheBase(each)

    assert files is not None
    checksums = _checksums(files, [tensor.stored_as for tensor in base.tensors.values()], world)
    for tensor in base.tensors.values():
        if checksums[tensor.stored_as] != tensor.sha256:
            raise NotTheBase(f"its {tensor.stored_as} has changed")
    return replace(base, config_sha256=config_sha256), files


def joint_checksum(base: Base | None, names: Iterable[str]) -> str | None:
    """One checksum for the tensors `names`. None unless the base has them all."""
    names = sorted(names)
    if base is None or not all(name in base.tensors for name in names):
        return None
    return hashlib.sha256("".join(base.tensors[name].sha256 for name in names).encode()).hexdigest()


def model_checksum(folder: Path, world: World) -> str:
    """Of the config and all weights, however they are split into files. Collective."""
    files = TensorFiles("model.pretrained", weight_files(folder))
    weights = sorted(_checksums(files, files.stored_names, world).items())
    return hashlib.sha256(json.dumps([config_checksum(folder), weights]).encode()).hexdigest()


def _checksums(files: TensorFiles, names: list[str], world: World | None) -> dict[str, str]:
    # Dealt out by size, so that each rank gets about the same number of bytes.
    ordered = sorted(names, key=lambda name: (files.shapes[name], name))
    share = ordered[world.rank :: world.size] if world else ordered
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_READERS)) as pool:
        own = dict(zip(share, pool.map(files.sha256, share), strict=True))
    parts = world.gather(own) if world else [own]
    return {name: checksum for part in parts for name, checksum in part.items()}


def config_checksum(folder: Path) -> str | None:
    """Of the fields, however they are spaced. The folder of the user's own model need not have a config."""
    if not (folder / CONFIG).exists():
        return None
    fields = read_json(folder / CONFIG)
    fields.pop("transformers_version", None)
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
