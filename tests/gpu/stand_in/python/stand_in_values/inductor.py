"""Tune Inductor's kernels for the interpreter, whose time goes by the number of blocks."""

from torch._inductor.runtime.hints import TRITON_MAX_BLOCK

_MOST_ELEMENTS = 2**16  # in one block


def install(heuristics):
    plain = heuristics.CachingAutotuner.run

    def run(kernel, *args, **kwargs):
        _widen(kernel.configs[0].kwargs, kernel.size_hints)
        return plain(kernel, *args, **kwargs)

    heuristics.CachingAutotuner.run = run


def _widen(blocks, sizes):
    """Inductor writes a kernel for any block up to TRITON_MAX_BLOCK, and would choose one by timing."""
    if (
        not isinstance(sizes, dict)
        or "XBLOCK" not in blocks
        or blocks.keys() - {"XBLOCK", "YBLOCK", "R0_BLOCK"}
    ):
        return
    if "R0_BLOCK" in blocks:
        blocks["R0_BLOCK"] = max(blocks["R0_BLOCK"], min(sizes["r0_"], TRITON_MAX_BLOCK["R0_"]))
    for dim in ("X", "Y"):
        name, other = f"{dim}BLOCK", "YBLOCK" if dim == "X" else "XBLOCK"
        if name in blocks:
            room = _MOST_ELEMENTS // (blocks.get("R0_BLOCK", sizes.get("r0_", 1)) * blocks.get(other, 1))
            blocks[name] = max(blocks[name], min(sizes[dim.lower()], TRITON_MAX_BLOCK[dim], room))
