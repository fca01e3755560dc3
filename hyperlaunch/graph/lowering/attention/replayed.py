"""Causal flash attention inside a CUDA graph, which replays the grid that it has captured.

That grid must suit any documents, so the device finds their ends, and most segments are empty.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperlaunch.compat import FLASH_ATTENTION
from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.lowering.attention.flash import options_for


def segment_ends(
    positions: Tensor | None, stretches: Tensor, num_runs: int, sizes: tuple[int, int, int, int]
) -> list[tuple[Tensor, Tensor]]:
    """For each run of queries, where each segment of queries, and of keys, ends in the flattened batch.

    A document's segment holds its queries within the run, and its keys up to the last of those: the kernel
    aligns the causal mask at the end. A last segment without queries takes the keys after the run.
    """
    (batch, num_queries, length, most_documents), device = sizes, stretches.device
    if positions is None:
        ends = torch.full((batch, 1), length, device=device)
    else:
        # Document 0 is whatever comes before the first position 0.
        numbers = torch.arange(most_documents + 1, device=device).repeat(batch, 1)
        ends = torch.searchsorted((positions == 0).cumsum(1), numbers, right=True)
    rows, run_length, found = torch.arange(batch, device=device)[:, None], num_queries // num_runs, []
    for run in range(num_runs):
        start = stretches[2 * run]
        key_ends = F.pad(torch.minimum(ends, start + run_length), (0, 1), value=length)
        query_ends = (key_ends - start).clamp(0, run_length)
        flat = (query_ends + rows * run_length).flatten(), (key_ends + rows * length).flatten()
        found.append((F.pad(flat[0], (1, 0)).int(), F.pad(flat[1], (1, 0)).int()))
    return found


def attend(
    q: Tensor, k: Tensor, v: Tensor, attention: Attention, ends: list[tuple[Tensor, Tensor]]
) -> Tensor:
    """The keys are those of the whole sequence, and the queries one or two runs of equal length."""
    keys, values, outputs = k.flatten(0, 1), v.flatten(0, 1), []
    for queries, own_ends in zip(q.chunk(len(ends), 1), ends, strict=True):
        arguments = *own_ends, queries.shape[1], k.shape[1], 0.0, True, False
        output = FLASH_ATTENTION(queries.flatten(0, 1), keys, values, *arguments, **options_for(attention))[0]
        outputs.append(output.unflatten(0, queries.shape[:2]))
    return torch.cat(outputs, 1) if outputs[1:] else outputs[0]
