"""The blocks that FlexAttention's kernels work in, chosen so that they fit the card's shared memory.

A kernel holds one block of rows, and streams blocks of the other side past it, some stages ahead. Forward
holds queries, and streams keys and values. Backward holds keys and values, and streams queries and gradients,
and then does the reverse. The rehearsal holds the estimate against Triton's compiler.
"""

from typing import NamedTuple

import torch

# torch has tuned its own blocks in 16 bits for cards with this much, up to this width.
_TUNED_BYTES, _TUNED_WIDTH = 160 * 2**10, 128
_MOST_WITHOUT_TENSOR_CORES = 32  # rows, beyond which a block spills out of the registers


class Blocks(NamedTuple):
    held: int
    streamed: int
    num_stages: int


_BACKWARD = [Blocks(64, 64, 2), Blocks(64, 32, 2), Blocks(32, 32, 2), Blocks(32, 32, 1), Blocks(16, 16, 1)]
_FORWARD = [Blocks(128, 64, 2), *_BACKWARD]


def block_options(width: int, dtype: torch.dtype, shared_bytes: int, has_bf16: bool) -> dict[str, int] | None:
    """Flex's `kernel_options` for heads of this width, or None if even the smallest blocks are too large.

    Triton uses the tensor cores only of cards that have bf16. On others it widens fp16 to fp32.
    """
    width, is_16_bit = 1 << (width - 1).bit_length(), dtype.itemsize == 2
    on_tensor_cores = is_16_bit and has_bf16
    if on_tensor_cores and shared_bytes >= _TUNED_BYTES and width <= _TUNED_WIDTH:
        return {}

    def fits(blocks: Blocks, num_held_tensors: int) -> bool:
        held, streamed, num_stages = blocks
        if not on_tensor_cores and (held > _MOST_WITHOUT_TENSOR_CORES or num_stages > 1):
            return False
        if is_16_bit and not has_bf16:  # One streamed tensor is widened at a time.
            return 4 * (width * (num_held_tensors * held + streamed) + held * streamed) <= shared_bytes
        num_rows = (
            num_held_tensors * held + (2 * num_stages if num_stages > 1 else num_held_tensors) * streamed
        )
        return dtype.itemsize * (num_rows * width + held * streamed) <= shared_bytes

    forward = next((blocks for blocks in _FORWARD if fits(blocks, 1)), None)
    backward = next((blocks for blocks in _BACKWARD if fits(blocks, 2)), None)
    if forward is None or backward is None:
        return None
    return {
        "fwd_BLOCK_M": forward.held,
        "fwd_BLOCK_N": forward.streamed,
        "fwd_num_stages": forward.num_stages,
        "fwd_num_warps": 8 if forward.held * width > 64 * 128 else 4,
        "bwd_BLOCK_M1": backward.streamed,
        "bwd_BLOCK_N1": backward.held,
        "bwd_BLOCK_M2": backward.held,
        "bwd_BLOCK_N2": backward.streamed,
        "bwd_num_stages": backward.num_stages,
        "bwd_num_warps": 4,
    }
