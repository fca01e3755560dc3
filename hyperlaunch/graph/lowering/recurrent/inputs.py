"""What the kernels of a scan take. One scan serves the gated delta rule and Mamba 2.

    state = exp(log_decay) * state
    state = state + k u             where u = beta * (v - k state), or u = v without a beta
    output = scale * q state

A form of it is a module with `forward`, `backward` and `empty_kept`: `chunked.py` or `fla_kernels.py`.
"""

from typing import NamedTuple

from torch import Tensor

# A document begins with this log-decay. It leaves 2e-22 of the state, so the kernels need no table of
# boundaries, and their shapes are the same for every batch.
FORGET = -50.0


class ScanInputs(NamedTuple):
    """Or their gradients. Neighbouring heads share one group's queries and keys."""

    q: Tensor  # [rows, tokens, groups, key width]
    k: Tensor
    v: Tensor  # [rows, tokens, heads, value width]
    log_decay: Tensor  # [rows, tokens, heads], at most 0, and in fp32 or wider
    beta: Tensor | None = None  # [rows, tokens, heads]

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in self if x is not None]


class Sequences(NamedTuple):
    """Sequences that lie end to end in a single row. The form lays their states out as it likes."""

    ends: tuple[int, ...]  # from 0 up
    ends_on_device: Tensor
    chunks: Tensor  # [chunks, 2]: the sequence of each of fla's chunks, and its number there
    are_continued: bool  # so their last states are wanted
    first_states: Tensor | None = None  # [sequences, heads, ...]; zeros without them
