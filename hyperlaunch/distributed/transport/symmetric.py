"""Memory that lies at the same offsets on all ranks of a communicator, which NCCL calls symmetric.

NCCL can then gather with the copy engines, and takes no multiprocessors from the matmuls beside it. Each new
segment is registered with all ranks together. They run one graph, so they all need it at the same point.
"""

from typing import Any

import torch
import torch.distributed as dist

from hyperlaunch.compat import backend_of
from hyperlaunch.errors import InputError


def prefer_copy_engines(options: Any) -> None:
    policy = getattr(dist.ProcessGroupNCCL, "NCCL_CTA_POLICY_ZERO", None)
    if policy is None:
        raise _refusal("this build of torch has no NCCL 2.28")
    options.config.cta_policy = policy


class SymmetricPool:
    def __init__(self, group: Any, device: torch.device) -> None:
        self._backend = backend_of(group, device)
        if not self._backend.supports_tensor_alloc(device):
            raise _refusal(f"NCCL has none for the {torch.cuda.get_device_name(device)} of this machine")
        self._pool = torch.cuda.MemPool(self._backend.mem_allocator)
        self._backend.register_mem_pool(self._pool, symm=True)

    def allocating(self) -> Any:
        """A context whose new tensors are symmetric."""
        return torch.cuda.use_mem_pool(self._pool)

    def close(self) -> None:
        self._backend.deregister_mem_pool(self._pool)


def _refusal(reason: str) -> InputError:
    return InputError(f"fsdp.symmetric_memory=true cannot work: {reason}. Use false.")
