"""Read the matrices of a checkpoint that bitsandbytes has quantized, as the values that they stand for."""

import json
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from hyperlaunch.nn.quantized import table_of

_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_OF_FOUR_BITS = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", *_STATES)
Read = Callable[[str], Tensor]


def find_quantized(names: Collection[str]) -> dict[str, list[str]]:
    """For each quantized matrix, the further tensors that describe it."""
    found = {}
    for name in names:
        module = name.removesuffix(".weight")
        if any(name + state in names for state in _STATES):
            found[name] = [name + suffix for suffix in _OF_FOUR_BITS if name + suffix in names]
        elif module != name and f"{module}.SCB" in names:
            found[name] = [each for each in (f"{module}.SCB", f"{module}.weight_format") if each in names]
    return found


def shape_of(parts: list[str], read: Read, stored: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(_state(parts, read)["shape"]) if parts[-1].endswith(_STATES) else stored


def values_of(name: str, parts: list[str], read: Read) -> Tensor:
    codes = read(name)
    if not parts[-1].endswith(_STATES):
        return table_of("int8", codes)[codes.int() + 127] * read(parts[0])[:, None]
    state, scales = _state(parts, read), read(f"{name}.absmax")
    if "nested_offset" in state:  # The scales are quantized too.
        nested = read(f"{name}.nested_quant_map")[scales.int()]
        scales = (
            _scaled(nested, read(f"{name}.nested_absmax"), state["nested_blocksize"]) + state["nested_offset"]
        )
    pairs = codes.flatten().view(torch.uint8)
    codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: torch.Size(state["shape"]).numel()]
    return _scaled(read(f"{name}.quant_map")[codes.int()], scales, state["blocksize"]).view(state["shape"])


def _state(parts: list[str], read: Read) -> dict:
    return json.loads(read(parts[-1]).numpy().tobytes())


def _scaled(values: Tensor, scales: Tensor, block: int) -> Tensor:
    return values * scales.repeat_interleave(block)[: len(values)]
