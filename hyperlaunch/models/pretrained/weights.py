"""Match a pretrained model's tensors to the names of a module."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from hyperlaunch.errors import InputError
from hyperlaunch.hub.model_files import weight_files
from hyperlaunch.models.multimodal import is_of_another_part
from hyperlaunch.models.pretrained.tensors import TensorFiles
from hyperlaunch.models.pretrained.transformers_names import is_ignored, names_in_module, tensors_to_read
from hyperlaunch.models.transformers_model import is_transformers_class

# Old checkpoints store these, and the model computes them.
_DERIVED = re.compile(r"\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$")


def saved_names(module: nn.Module) -> list[list[str]]:
    """The names of each tensor in the module's state. A tied one has several."""
    names = defaultdict(list)
    for name, tensor in module.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    return list(names.values())


def _with_prefix(module: nn.Module, stored_names: Iterable[str]) -> dict[str, str]:
    """Some checkpoints were saved from the model's body, without its prefix."""
    prefix, state = f"{getattr(module, 'base_model_prefix', '')}.", module.state_dict()
    return {
        name: prefix + name if name not in state and prefix + name in state else name for name in stored_names
    }


def _renamed(module: nn.Module, files: TensorFiles) -> dict[str, str]:
    """For each tensor to read, its name in the module. A stack that the module has stands for its parts."""
    from_library, state = is_transformers_class(type(module)), module.state_dict()
    rename = names_in_module if from_library else _with_prefix
    stacks = [stored for stored, name in rename(module, files.stacks).items() if name in state]
    parts = {part for stored in stacks for expert in files.stacks[stored] for part in expert}
    names = [*stacks, *(name for name in files.stored_names if name not in parts)]
    if not from_library:
        return _with_prefix(module, names)
    renamed = tensors_to_read(module, {name: files.shapes[name] for name in names})
    for name in renamed:
        files.assemble(name)
    return renamed


def _is_of_another_head(module: nn.Module, name: str) -> bool:
    """Whether a tensor that a model with a head lacks lies outside its body, as an output layer does."""
    prefix = str(module.base_model_prefix)
    part = name.removeprefix(f"{prefix}.").partition(".")[0]
    is_in_body = name.startswith(f"{prefix}.") or hasattr(getattr(module, prefix), part)
    return not is_in_body or part == "pooler" or name.endswith("_ids")  # Old encoders store their positions.


class HubWeights:
    """The files of a folder, checked against a module: nothing missing, nothing left over, equal shapes.

    The tensors in `head` may be missing or have other shapes, and any other head in the files is left out.
    """

    def __init__(
        self, folder: Path, module: nn.Module, multimodal: bool = False, head: Collection[str] = ()
    ) -> None:
        self.files = files = TensorFiles("model.pretrained", weight_files(folder))
        self.stored_as: dict[str, str] = {}
        """For each name in the module, the name in the files."""
        self.other_parts: list[str] = []
        """The tensors of a multimodal model that its text model has no place for."""
        self.ignored: list[str] = []
        """Those that its class says it has no use for."""

        from_library = is_transformers_class(type(module))
        renamed = _renamed(module, files)
        spellings = defaultdict(list)
        for stored, name in renamed.items():
            spellings[name].append(stored)
        state = module.state_dict()
        mismatch = f"The weights in {folder} do not fit the model:"
        fix = "Check that the config and the weights belong together."
        for names in saved_names(module):
            found = [stored for name in names for stored in spellings[name]]
            if names[0] in head and [files.shapes[name] for name in found] != [state[names[0]].shape]:
                continue
            if not found:
                raise InputError(f"{mismatch} {names[0]} is missing. {fix}")
            for name in found:
                shape, wanted = files.shapes[name], state[names[0]]
                if shape != tuple(wanted.shape):
                    raise InputError(f"{mismatch} {name} is {list(shape)}, not {list(wanted.shape)}. {fix}")
                if wanted.is_floating_point() and not files.is_float(name):
                    raise InputError(
                        f"{mismatch} {name} has the type {files.dtypes[name]}. Use unquantized weights."
                    )
                if name != found[0] and not self._begin_alike(name, found[0], shape):
                    raise InputError(
                        f"{mismatch} it ties {name} to {found[0]}, and they differ. "
                        "Set tie_word_embeddings to false in config.json."
                    )
            self.stored_as |= dict.fromkeys(names, found[0])
        for stored, name in sorted(renamed.items()):
            if name in state or _DERIVED.search(stored) or (head and _is_of_another_head(module, name)):
                continue
            if multimodal and is_of_another_part(module, name):
                self.other_parts.append(stored)
            elif from_library and is_ignored(module, name):
                self.ignored += [] if head else [stored]
            else:
                raise InputError(f"{mismatch} it has no place for {stored}. {fix}")

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None for a tensor that the module has gained since, such as an adapter's."""
        return self.files.shapes[self.stored_as[name]] if name in self.stored_as else None

    def fill(self, name: str, offsets: Sequence[int], out: Tensor) -> None:
        self.files.fill(self.stored_as[name], offsets, out)

    def _begin_alike(self, one: str, other: str, shape: tuple[int, ...]) -> bool:
        """Tensors that trained apart differ in their first rows too."""
        corners = [torch.empty([min(size, 1024) for size in shape], device="cpu") for _ in range(2)]
        for name, corner in zip((one, other), corners, strict=True):
            self.files.fill(name, [0] * len(shape), corner)
        return torch.equal(*corners)
