"""The values that a launch gives its model: a checkpoint's, an adapter's, or the model's own."""

import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.distributed.world import World
from hyperlaunch.errors import InputError
from hyperlaunch.models.built import BuiltModel, TensorSource
from hyperlaunch.models.head import head_tensors
from hyperlaunch.models.lora import adapters, added_names
from hyperlaunch.models.pretrained.adapter_config import read_adapter
from hyperlaunch.models.pretrained.adapter_weights import BASE_CHECKSUM, AdapterWeights
from hyperlaunch.models.pretrained.weights import saved_names
from hyperlaunch.models.token_rows import ROWS, TOKENS
from hyperlaunch.models.vocabulary import fill_grown
from hyperlaunch.run_folder.checkpoint.base import (
    NotTheBase,
    describe_base,
    joint_checksum,
    located_at,
    open_base,
)
from hyperlaunch.run_folder.checkpoint.manifest import Base
from hyperlaunch.run_folder.checkpoint.read import Reader

log = logging.getLogger(__name__)

_IF_MEANT = "If that is what you want, add checkpoint.allow_changes=true."


class InitialWeights:
    """`saved` is the checkpoint that the launch starts from, if any. Collective.

    With `is_new_run` it is another run's, and so need not have this model's head.
    """

    def __init__(
        self,
        config: ModelConfig,
        model: BuiltModel,
        saved: Reader | None,
        allow_changes: bool,
        world: World,
        is_new_run: bool = False,
    ) -> None:
        self._finder = _Finder(config, model, allow_changes, is_new_run, world, log.info)
        self.checkpoint = saved.folder if saved else None
        self.model, self.base = self._finder.of_checkpoint(saved) if saved else self._finder.of_new_run()
        """The model with the sources of those values, and the weights that its checkpoints leave out."""

    def read_anew(self, saved: Reader | None) -> Callable[..., None]:
        """The values of a new run that starts from `saved`, or else from the model's own."""
        finder = replace(self._finder, allow_changes=True, say=log.debug)
        return (finder.of_checkpoint(saved) if saved else finder.of_new_run())[0].fill


@dataclass(frozen=True)
class _Finder:
    """Each method is collective, and gives the model with new sources, and the base of its checkpoints."""

    config: ModelConfig
    model: BuiltModel
    allow_changes: bool
    is_new_run: bool
    world: World
    say: Callable[[str], None]

    def of_new_run(self) -> tuple[BuiltModel, Base | None]:
        model = self.model
        if model.lora.init_from is None:
            return model, self._pretrained_base(replaced=())
        adapter = AdapterWeights(read_adapter(model.lora.init_from), model)
        base = self._pretrained_base(replaced=adapter.sources)
        self._check_base_of(adapter, base)
        whole = f" These modules train whole: {', '.join(model.lora.also_train)}."
        self.say(
            f"Starting from the adapter in {adapter.adapter.folder}.{whole if model.lora.also_train else ''}"
        )
        return replace(model, sources=model.sources | adapter.sources | adapter.row_sources()), base

    def of_checkpoint(self, saved: Reader) -> tuple[BuiltModel, Base | None]:
        """Tensors that the checkpoint lacks keep the model's own values. Another model is refused."""
        model, state = self.model, self.model.module.state_dict()
        shapes = {names[0]: tuple(state[names[0]].shape) for names in saved_names(model.module)}
        sources = {name: self._source(saved, name, shapes[name]) for name in shapes if name in saved.shapes}
        self._check_names(saved, shapes)
        base = saved.base and self._open_base_of(saved, saved.base)
        if base is not None:
            frozen = self._frozen_shapes()
            kept = {name: each for name, each in base.tensors.items() if frozen.get(name) == each.shape}
            base = replace(base, tensors=kept) if kept else None
        return replace(model, sources=model.sources | sources), base

    def _frozen_shapes(self) -> dict[str, list[int]]:
        parameters = self.model.module.named_parameters()
        return {name: list(each.shape) for name, each in parameters if not each.requires_grad}

    def _pretrained_base(self, replaced: Collection[str]) -> Base | None:
        pretrained = self.model.pretrained
        names = [
            name
            for name, shape in self._frozen_shapes().items()
            if pretrained is not None and pretrained.shape(name) == tuple(shape) and name not in replaced
        ]
        return describe_base(self.config, self.model, names, self.world) if names else None

    def _open_base_of(self, saved: Reader, recorded: Base) -> Base:
        """The base may have moved to where `model.pretrained` now is."""
        places = [recorded]
        if self.model.pretrained_dir is not None:
            here = located_at(recorded, self.config, self.model.pretrained_dir)
            places = [here] if here == recorded else [here, recorded]
        base = saved.open_base(places, self.world, check_config=not self.allow_changes)
        if base.config_sha256 != recorded.config_sha256:
            self.say(f"Changed since the checkpoint: the config.json of {base.place}.")
        if base.place != places[0].place or self.model.pretrained_dir is None:
            self.say(f"The frozen weights are those of {base.place}, which the checkpoint refers to.")
        return base

    def _source(self, saved: Reader, name: str, shape: tuple[int, ...]) -> TensorSource:
        stored = saved.shapes[name]
        if stored == shape:
            return partial(saved.fill, name)
        if name.endswith(f".{TOKENS}"):  # The checkpoint's tokens come first among the model's.
            return self.model.sources[name]
        has_grown = stored[1:] == shape[1:] and stored[0] < shape[0]
        if has_grown and name.endswith(f".{ROWS}"):
            return partial(fill_grown, partial(saved.fill, name), stored, new_rows_are_zero=True)
        if has_grown and name in self.model.token_tensors:
            return partial(fill_grown, partial(saved.fill, name), stored)
        if self.is_new_run and name in head_tensors(self.model.module):
            self.say(f"{saved.folder} has another number of outputs, so this run begins {name} anew.")
            return self.model.sources[name]
        raise InputError(
            f"{name} has shape {list(shape)} in this model and {list(stored)} in {saved.folder}. "
            "Use the model that the checkpoint was saved from."
        )

    def _check_names(self, saved: Reader, names: Collection[str]) -> None:
        tower = self.model.tower  # A run on text has left it as it was pretrained.
        names = [name for name in names if name in saved.shapes or not (tower and tower.holds(name))]
        missing = [name for name in names if name not in saved.shapes]
        unused = [name for name in saved.shapes if name not in names]
        if self.is_new_run and (head := head_tensors(self.model.module)) and set(head) <= set(missing):
            # A language model becomes a classifier or a reward model, which has no use for its output layer.
            self.say(f"{saved.folder} has no head, so this run begins one.")
            names, missing = ([name for name in each if name not in head] for each in (names, missing))
            unused = [name for name in unused if not name.startswith(("lm_head.", "embed_out."))]
        if len(missing) == len(names):
            raise InputError(
                f"{saved.folder} holds no weight of this model. Use the model that it was saved from."
            )
        differences = []
        if missing:
            differences.append(f"lacks {_some(missing)}, which would start untrained")
        if unused:
            differences.append(f"holds {_some(unused)}, which this model has no place for")
        if not differences:
            return
        message = f"{saved.folder} {', and '.join(differences)}."
        # New adapters start as the identity, so they change nothing that was learned.
        adds_adapters = not unused and added_names(self.model.module).issuperset(missing)
        if not self.allow_changes and not adds_adapters:
            raise InputError(f"{message} {_IF_MEANT}")
        self.say(message)

    def _check_base_of(self, weights: AdapterWeights, base: Base | None) -> None:
        """Models of one shape, such as a base model and its tuned twin, differ only in their values."""
        theirs, ours = weights.adapter.base_name, self.config.pretrained
        adapted = list(adapters(self.model.module))
        checksums = weights.files.metadata.get(BASE_CHECKSUM), joint_checksum(base, adapted)
        if None not in checksums:
            is_same = checksums[0] == checksums[1]
        elif theirs is None or theirs == ours:
            is_same = True
        elif base is not None and self.world.gather(Path(theirs).is_dir())[0]:
            is_same = self._lies_in(theirs, base)
        else:
            is_same = ours is not None and _model_name(theirs) == _model_name(ours)
            if is_same:
                self.say(f"The adapter was made for {theirs}, and {ours} is taken for it by its name.")
        if is_same:
            return
        which = f"other weights than {theirs} has now" if theirs == ours else theirs
        message = (
            f"The adapter in lora.init_from={self.model.lora.init_from} was made for {which}, and this run "
            f"has model.pretrained={ours or 'null'}."
        )
        if not self.allow_changes:
            raise InputError(f"{message} Name the adapter's base in that key. {_IF_MEANT}")
        self.say(message)

    def _lies_in(self, folder: str, base: Base) -> bool:
        try:
            open_base(replace(base, name=folder, revision=None), self.world, check_config=False)
        except NotTheBase:
            return False
        return True


def _model_name(name_or_folder: str) -> str:
    """The last part of a hub id or a path, also of one in the hub's cache."""
    path = re.sub(r"/snapshots/\w+/?$", "", name_or_folder.replace("\\", "/"))
    return Path(path).name.rpartition("--")[2].lower()


def _some(names: list[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")
