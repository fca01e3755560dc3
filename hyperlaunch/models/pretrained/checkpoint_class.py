"""The class of `transformers` that a checkpoint names, which is the one that servers and PEFT's users load.

Of a multimodal checkpoint a run may hold only the text model, in which the same modules have other paths.
"""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.multimodal import is_multimodal
from hyperlaunch.models.pretrained.pieces import pieces_in
from hyperlaunch.models.pretrained.transformers_names import names_in_module, tensors_to_read
from hyperlaunch.models.pretrained.weights import HubWeights, saved_names
from hyperlaunch.models.rewrites.timm_towers import without_timm_towers
from hyperlaunch.models.transformers_model import is_transformers_class, load_config


def checkpoint_class(built: BuiltModel) -> Any:
    import transformers

    assert built.hub_config is not None
    if built.labels:
        return getattr(transformers, built.hub_config["architectures"][0])
    if is_transformers_class(type(built.module)) and not is_multimodal(built.hub_config):
        return type(built.module)
    named = getattr(transformers, (built.hub_config.get("architectures") or [""])[0], None)
    if named is not None and named.can_generate():
        return named
    config_class = transformers.CONFIG_MAPPING[built.hub_config["model_type"]]
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, type(built.module))


def without_weights(model_class: Any, folder: Path, **changes: Any) -> Any:
    """The model that the folder's config describes, on the meta device."""
    config = load_config(folder, **changes)
    if not isinstance(config, model_class.config_class):
        config = config.get_text_config()
    with torch.device("meta"), without_timm_towers():
        return model_class(config)


class ModulePaths:
    """Translates between the paths of modules in the run's model and in the checkpoint's class."""

    def __init__(self, built: BuiltModel) -> None:
        self.whole_model: nn.Module = built.module
        """With the parts for pictures and sound, if the checkpoint has any."""
        self._theirs = {path: path for path, _ in built.module.named_modules(remove_duplicate=False)}
        if is_multimodal(built.hub_config) and built.pretrained is not None:
            assert built.pretrained_dir is not None
            self.whole_model = without_weights(checkpoint_class(built), built.pretrained_dir)
            self._match(built.module, built.pretrained)
        self._ours = {theirs: ours for ours, theirs in self._theirs.items()}

    def theirs(self, path: str) -> str:
        return self._theirs[path]

    def ours(self, path: str) -> str:
        """`path` may be the run's own, the class's, or the older one that its files have.

        For a module that the run lacks, the result is the class's path.
        """
        if (
            path not in self._theirs
            and path not in self._ours
            and is_transformers_class(type(self.whole_model))
        ):
            name = f"{path}.weight"
            path = names_in_module(self.whole_model, [name])[name].removesuffix(".weight")
        return self._ours.get(path, path)

    def _match(self, module: nn.Module, weights: HubWeights) -> None:
        """Two modules are the same if they load the same stored tensor."""
        stored_as, shapes = weights.stored_as, weights.files.shapes
        used = {x for name in stored_as.values() for x in [each.stored for each in pieces_in(name)] or [name]}
        loaded_as = tensors_to_read(self.whole_model, {name: shapes[name] for name in used})
        tied = {name: names for names in saved_names(self.whole_model) for name in names}
        for names in saved_names(module):
            if names[0] in stored_as:
                for ours, theirs in zip(names, tied.get(loaded_as[stored_as[names[0]]], ()), strict=False):
                    self._theirs[ours.rpartition(".")[0]] = theirs.rpartition(".")[0]
