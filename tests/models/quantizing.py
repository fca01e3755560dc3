"""Rewrite a saved model as its makers publish it: in FP8, or with its experts in MXFP4."""

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.models.hub_folders import edit_config

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def rewrite(folder, settings, encode):
    """`encode` gives a tensor's stored parts and the values that they stand for. Returns all those values."""
    stored, values = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        parts, values[name] = encode(name, tensor) or ({name: tensor}, tensor)
        stored |= {part: x.contiguous() for part, x in parts.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=settings)
    return values


def in_fp8(block, suffix="_scale_inv", more=()):
    """A size of None in `block` is the whole dim."""

    def encode(name, weight):
        if not name.endswith("proj.weight") and "_proj_" not in name:
            return None
        height, width = (size or whole for size, whole in zip(block, weight.shape, strict=True))
        padded = F.pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
        scales = F.max_pool2d(padded.abs()[None], (height, width))[0] / 448
        spread = torch.kron(scales, torch.ones(height, width))[: len(weight), : weight.shape[1]]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        parts = {name: codes, name + suffix: scales.squeeze() if block == (None, None) else scales}
        parts |= {name.removesuffix("weight") + each: torch.ones(()) for each in more}
        return parts, codes.float() * spread

    return encode


def in_fp4(rows):
    """Bytes, exponents and values, for blocks of 32 along the last dim."""
    blocks = rows.unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = (blocks[..., None] / exponents.exp2()[..., None] - FP4).abs().argmin(-1)
    pairs = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    return pairs, (exponents[..., 0] + 127).to(torch.uint8), (FP4[codes] * exponents.exp2()).flatten(-2)


def in_mxfp4(name, stack):
    if stack.dim() != 3:
        return None
    pairs, exponents, values = in_fp4(stack.mT)
    return {f"{name}_blocks": pairs, f"{name}_scales": exponents}, values.mT
