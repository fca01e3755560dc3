"""Normal weights of which any box can be drawn alone.

A tensor is cut into tiles, and each tile has a generator seeded by the seed, the name and the
tile's place. So a rank draws only the tiles under its box, and every layout gets the same values.
"""

import hashlib
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from hyperlaunch.nn.slices import overlap, slices

TILE = 256  # Part of what a seed means: another size gives other weights.


def fill_normal(
    seed: int, name: str, shape: Sequence[int], mean: float, std: float, offsets: Sequence[int], out: Tensor
) -> None:
    """Write the box that starts at `offsets`, of the tensor with this name and shape, into `out`."""
    box = torch.empty(out.shape, dtype=torch.float32, device="cpu")
    values, wanted = box.numpy(), slices(offsets, out.shape)

    def draw(corner: tuple[int, ...]) -> None:
        entropy = hashlib.sha256(repr((seed, name, corner)).encode()).digest()
        generator = np.random.Generator(np.random.SFC64(int.from_bytes(entropy[:16])))
        sizes = [min(TILE, whole - start) for whole, start in zip(shape, corner, strict=True)]
        if shared := overlap(slices(corner, sizes), wanted):
            in_tile, in_out = shared
            values[in_out] = generator.standard_normal(sizes, np.float32)[in_tile] * std + mean

    if std == 0 or out.numel() == 0:
        box.fill_(mean)
    else:
        starts = (range(o - o % TILE, o + n, TILE) for o, n in zip(offsets, out.shape, strict=True))
        # numpy draws without the interpreter lock.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(draw, itertools.product(*starts)))
    out.detach().copy_(box)


def fill_each_normal(
    seed: int, name: str, shape: Sequence[int], mean: float, std: float, offsets: Sequence[int], out: Tensor
) -> None:
    """The same for a stack of experts. Each has tiles of its own, so a rank draws none of the others'."""
    for expert, box in enumerate(out.detach(), start=offsets[0]):
        fill_normal(seed, f"{name}.{expert}", shape[1:], mean, std, offsets[1:], box)
