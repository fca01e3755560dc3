"""The scan by the Triton kernels of `flash-linear-attention`, which is imported when it first runs.

Its public functions hide backward inside autograd, so these are the two halves behind them. Mamba 2's scan is
what it calls simple GLA. Given the table of chunks, none of them reads from the device.
"""

from typing import Any

from torch import Tensor

from hyperlaunch.graph.lowering.recurrent.inputs import ScanInputs, Sequences

CHUNK = 64
MOST_KEY_WIDTH = 256


def takes(keys: Tensor, values: Tensor) -> bool:
    """It would multiply fp32 in TF32, and its widths must be even."""
    key_width, value_width = keys.shape[3], values.shape[3]
    return values.itemsize == 2 and key_width <= MOST_KEY_WIDTH and key_width % 2 == value_width % 2 == 0


def empty_kept(x: ScanInputs, device: str) -> list[Tensor]:
    """The log-decays summed within each chunk, and the delta rule's inverse of each chunk's system."""
    sums = x.log_decay.new_empty(x.log_decay.shape)
    return [sums] if x.beta is None else [sums, x.k.new_empty((*x.beta.shape, CHUNK))]


def forward(
    x: ScanInputs, scale: float, device: str, sequences: Sequences | None = None
) -> tuple[Tensor, list[Tensor], Tensor | None]:
    """As `chunked.forward`."""
    from fla.ops.gated_delta_rule.chunk import chunk_gated_delta_rule_fwd
    from fla.ops.simple_gla.chunk import RCP_LN2, chunk_local_cumsum, chunk_simple_gla_fwd

    shared = _arguments(x, scale, sequences)
    shared["output_final_state"] = sequences is not None and sequences.are_continued
    if x.beta is not None:
        sums, output, inverse, last_states, *_ = chunk_gated_delta_rule_fwd(g=x.log_decay, **shared)
        return output, [sums, inverse], last_states
    sums = chunk_local_cumsum(x.log_decay, CHUNK, scale=RCP_LN2, **_tables(sequences))
    output, last_states = chunk_simple_gla_fwd(g=sums, **shared)
    return output, [sums], last_states


def backward(
    x: ScanInputs,
    scale: float,
    device: str,
    kept: list[Tensor],
    of_output: Tensor,
    sequences: Sequences | None = None,
    of_last_states: Tensor | None = None,
) -> tuple[ScanInputs, Tensor]:
    """As `chunked.backward`."""
    from fla.ops.gated_delta_rule.chunk import chunk_gated_delta_rule_bwd
    from fla.ops.simple_gla.chunk import chunk_local_cumsum, chunk_simple_gla_bwd

    shared = _arguments(x, scale, sequences) | {"g": kept[0], "do": of_output, "dht": of_last_states}
    if x.beta is not None:
        of_q, of_k, of_v, of_beta, of_log_decay, of_states, *_ = chunk_gated_delta_rule_bwd(
            A=kept[1], **shared
        )
        return ScanInputs(of_q, of_k, of_v, of_log_decay, of_beta), of_states
    of_q, of_k, of_v, of_sums, of_states = chunk_simple_gla_bwd(g_gamma=None, **shared)
    of_q, of_k = (each.unflatten(2, (x.k.shape[2], -1)).sum(3) for each in (of_q, of_k))
    of_log_decay = chunk_local_cumsum(of_sums, CHUNK, reverse=True, **_tables(sequences))
    return ScanInputs(of_q, of_k, of_v, of_log_decay), of_states


def _arguments(x: ScanInputs, scale: float, sequences: Sequences | None) -> dict[str, Any]:
    if x.beta is None:  # Simple GLA has no groups.
        group_size = x.v.shape[2] // x.k.shape[2]
        tensors = {"q": x.q.repeat_interleave(group_size, 2), "k": x.k.repeat_interleave(group_size, 2)}
    else:
        tensors = {"q": x.q, "k": x.k, "beta": x.beta}
    options = {"scale": scale, "chunk_size": CHUNK, "initial_state": sequences and sequences.first_states}
    return {**tensors, "v": x.v, **options, **_tables(sequences)}


def _tables(sequences: Sequences | None) -> dict[str, Any]:
    if sequences is None:
        return {}
    return {"cu_seqlens": sequences.ends_on_device, "chunk_indices": sequences.chunks}
