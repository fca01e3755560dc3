"""What a real GPU can do. torch is asked, since another maker's version numbers mean other things."""

import re
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention

from hyperlaunch.compat import SCALED_MM

INSTALL_FLA = "pip install 'hyperlaunch[fla]'"
FLA_RELEASES = ">=0.6.2,<0.7"  # We call functions that are not public, so the extra names the same.
_LEAST_TRITON = "3.7.1"  # Earlier ones compile its kernels wrongly for Hopper and Blackwell.


def abilities(device: torch.device) -> dict[str, Any]:
    """The keys of `hardware` that choose kernels. A CPU has none."""
    if device.type != "cuda":
        return {}
    return {"features": features_of(device), "shared_memory_kib": shared_memory_bytes(device) // 1024}


@cache
def features_of(device: torch.device) -> tuple[str, ...]:
    """Those of `hardware.features`."""
    major, _ = torch.cuda.get_device_capability(device)
    is_nvidia = torch.version.hip is None
    heads = torch.empty((1, 1, 256, 64), dtype=torch.float16, device=device)
    attention = SDPAParams(heads, heads, heads, None, 0.0, True, False)
    found = {
        "bf16": torch.cuda.is_bf16_supported(including_emulation=False),
        "fp8": _multiplies_float8(device),
        "flash_attention": can_use_flash_attention(attention),
        # These two also run on other cards, but no faster than what they replace, so no trial can tell.
        "cudnn_attention": is_nvidia and major in (9, 10) and can_use_cudnn_attention(attention),
        "grouped_matmul": is_nvidia and major in (9, 10),
        "fla": why_no_fla(device) is None,
    }
    return tuple(name for name, is_there in found.items() if is_there)


def why_no_fla(device: torch.device) -> str | None:
    """A sentence, if the kernels of flash-linear-attention cannot serve this GPU."""
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        return "Triton does not use this card's tensor cores."
    installed = _release_of("fla-core")
    if installed is None:
        return f"It is not installed. Run: {INSTALL_FLA}"
    if not SpecifierSet(FLA_RELEASES).contains(installed, prereleases=True):
        return f"fla-core {installed} is installed, and hyperlaunch takes {FLA_RELEASES}. Run: {INSTALL_FLA}"
    triton = _release_of("triton")
    is_recent_card = torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 9
    if is_recent_card and triton is not None and triton < Version(_LEAST_TRITON):
        return f"On this card it needs Triton {_LEAST_TRITON}, and torch has brought {triton}. Upgrade torch."
    return None


def _release_of(package: str) -> Version | None:
    try:
        return Version(version(package))
    except PackageNotFoundError:
        return None


def _multiplies_float8(device: torch.device) -> bool:
    """With a scale for each row, and in the format that we store: an MI300 has another."""
    codes = torch.empty((16, 16), dtype=torch.float8_e4m3fn, device=device)
    scales = torch.ones((16, 1), device=device)
    try:
        SCALED_MM(codes, codes.T, scales, scales.view(1, -1), out_dtype=torch.bfloat16)
    except (RuntimeError, ValueError):
        return False
    return True


def shared_memory_bytes(device: torch.device) -> int:
    """The most that one block of a kernel can have. Triton's interpreter runs on CPUs, and takes any."""
    if device.type != "cuda":
        return 2**16
    card: Any = torch.cuda.get_device_properties(device)
    return card.shared_memory_per_block if torch.version.hip else card.shared_memory_per_block_optin


def why_no_kernels(index: int) -> str | None:
    """A sentence, if this build of torch has no code that GPU `index` can run."""
    card, built_for = torch.cuda.get_device_properties(index), torch.cuda.get_arch_list()
    if torch.version.hip:
        own = card.gcnArchName.partition(":")[0]
        has_kernels = own in built_for
    else:
        own = f"sm_{card.major}{card.minor}"
        has_kernels = any(_runs_on(name, card.major, card.minor) for name in built_for)
    if has_kernels:
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {card.name}, which is {own}. It was built for "
        f"{', '.join(built_for)}. Install a build of torch that has {own}."
    )


def _runs_on(architecture: str, major: int, minor: int) -> bool:
    """A binary serves the later cards of its generation. The driver compiles PTX for any later card."""
    number = int(re.sub(r"\D", "", architecture))
    if architecture.endswith("a"):  # It uses instructions of that one card.
        return divmod(number, 10) == (major, minor)
    is_ptx = architecture.startswith("compute_")
    return divmod(number, 10) <= (major, minor) and (is_ptx or number // 10 == major)
