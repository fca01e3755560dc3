"""Read boxes of a pretrained model's safetensors files."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from hyperlaunch.boxes import slices
from hyperlaunch.errors import InputError
from hyperlaunch.models.hub.files import weight_files

# Old checkpoints store these, and the model computes them.
_DERIVED = re.compile(r"\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$")
_FLOATS = ("F16", "BF16", "F32", "F64")


def saved_names(module: nn.Module) -> list[list[str]]:
    """The names of each tensor in the module's state. A tied one has several."""
    names = defaultdict(list)
    for name, tensor in module.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    return list(names.values())


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as tensors:
            yield tensors
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"model.pretrained: cannot read {file}: {error}. It may be cut short, or a Git LFS pointer. "
            "Download it again."
        ) from None


class HubWeights:
    """The files of a folder, checked against a module: nothing missing, nothing left over, equal shapes."""

    def __init__(self, folder: Path, module: nn.Module) -> None:
        self._files: dict[str, Path] = {}
        headers = {}
        for file in weight_files(folder):
            with _opened(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118 (not a dict)
                    self._files[name], part = file, tensors.get_slice(name)
                    headers[name] = tuple(part.get_shape()), part.get_dtype()

        # Some checkpoints were saved from the model's body, without its prefix.
        prefix, state = f"{getattr(module, 'base_model_prefix', '')}.", module.state_dict()
        mismatch = f"The weights in {folder} do not fit the model:"
        fix = "Check that the config and the weights belong together."
        self._stored: dict[str, str] = {}
        unused = {name for name in headers if not _DERIVED.search(name)}
        for names in saved_names(module):
            spellings = dict.fromkeys([*names, *(name.removeprefix(prefix) for name in names)])
            found = [name for name in spellings if name in headers]
            if not found:
                raise InputError(f"{mismatch} {names[0]} is missing. {fix}")
            for name in found:
                (shape, dtype), wanted = headers[name], state[names[0]]
                if shape != tuple(wanted.shape):
                    raise InputError(f"{mismatch} {name} is {list(shape)}, not {list(wanted.shape)}. {fix}")
                if wanted.is_floating_point() and dtype not in _FLOATS:
                    raise InputError(f"{mismatch} {name} has the type {dtype}. Use unquantized weights.")
                if name != found[0] and not self._begin_alike(name, found[0], shape):
                    raise InputError(
                        f"{mismatch} it ties {name} to {found[0]}, and they differ. "
                        "Set tie_word_embeddings to false in config.json."
                    )
            self._stored |= dict.fromkeys(names, found[0])
            unused -= set(found)
        if unused:
            raise InputError(f"{mismatch} it has no place for {min(unused)}. {fix}")

    def fill(self, name: str, offsets: Sequence[int], out: Tensor) -> None:
        if out.numel():
            out.detach().copy_(self._read(self._stored[name], offsets, out.shape))

    def _read(self, stored: str, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
        """The file is mapped, and opened for each box, so that only this box's pages are ever resident."""
        box = slices(offsets, sizes)
        with _opened(self._files[stored]) as tensors:
            return tensors.get_slice(stored)[box] if box else tensors.get_tensor(stored)

    def _begin_alike(self, one: str, other: str, shape: tuple[int, ...]) -> bool:
        """Tensors that trained apart differ in their first rows too."""
        box = [0] * len(shape), [min(size, 1024) for size in shape]
        return self._read(one, *box).equal(self._read(other, *box))
