"""Which `cp.mode` an attention runs in. `auto` takes the one that adds the least time to a step."""

import math

from hyperlaunch.config.collectives import AllGather, AllToAll, Permute
from hyperlaunch.config.schema.layout import divisors
from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis.cost import exchange_seconds, product_seconds
from hyperlaunch.graph.ir.step import CompileSpec
from hyperlaunch.graph.lowering.attention.kernels import LocalAttention

_KINDS = {"all_gather": {"all_gather", "reduce_scatter"}, "all_to_all": {"all_to_all"}, "ring": {"permute"}}
_OPS_FOR_A_PIECE = 40  # that the host starts, in forward and backward


def choose_mode(split: LocalAttention, target: CompileSpec, source: str) -> str:
    """One of the modes, or `halo`. `auto` keeps to the collectives that `audit.allow` gives `cp`."""
    config, size, heads = target.config, target.mesh.cp, split.query.shape[2]
    allowed = set(config.audit.allow.get("cp", set().union(*_KINDS.values())))
    if split.attention.window and "permute" in allowed:
        return "halo"
    if config.cp.mode == "all_to_all" and heads % size:
        raise InputError(
            f"{source or 'The model'}: attention has {heads} heads on a rank, and cp.mode=all_to_all cannot "
            f"share them among cp.size={size}. Use a cp.size among {divisors(heads)}, or cp.mode=auto."
        )
    if config.cp.mode != "auto":
        return config.cp.mode
    seconds = added_seconds(split, target)
    return min(
        (mode for mode in seconds if _KINDS[mode] <= allowed), key=seconds.__getitem__, default="all_gather"
    )


def added_seconds(split: LocalAttention, target: CompileSpec) -> dict[str, float]:
    """For each mode that can serve: its exposed communication, and its copies in memory."""
    size, hardware, axes = target.mesh.cp, target.hardware, ("cp",)
    query, key, value = split.query, split.key, split.value
    keys_and_values = key.nbytes + value.nbytes
    queries_and_output = query.nbytes * (1 + value.shape[3] / query.shape[3])

    def copying(num_bytes: float) -> float:
        return 2 * num_bytes / (1e9 * hardware.memory_gb_per_s)

    whole = size * keys_and_values
    seconds = {"all_gather": 3 * (exchange_seconds(AllGather(axes), whole, target) + copying(whole))}

    if query.shape[2] % size == 0:
        inputs = query.nbytes + keys_and_values * math.lcm(key.shape[2], size) / key.shape[2]
        sent = (inputs, queries_and_output - query.nbytes)
        seconds["all_to_all"] = 2 * sum(
            exchange_seconds(AllToAll(axes), x, target) + 2 * copying(x) for x in sent
        )

    # In a CUDA graph, a ring's pieces could not run as flash attention.
    if not target.config.inductor.cuda_graphs or "cp" in target.config.audit.allow:
        flops = 2 * queries_and_output / query.itemsize * split.attention.mean_keys / size
        overlaps = hardware.device == "cuda" and target.config.overlap.enabled
        piece_s = product_seconds(flops, query.dtype, True, target) if overlaps else 0.0
        sent_s = exchange_seconds(Permute(axes), keys_and_values, target)
        gradients_s = exchange_seconds(Permute(axes), keys_and_values * 4 / key.itemsize, target)
        exposed_s = max(sent_s - piece_s, 0) + max(sent_s + gradients_s - 2.5 * piece_s, 0)
        sums_s = copying(3 * (queries_and_output + keys_and_values) * 4 / query.itemsize)
        seconds["ring"] = sent_s + (size - 1) * (
            exposed_s + sums_s + 1e-6 * hardware.op_us * _OPS_FOR_A_PIECE
        )
    return seconds
