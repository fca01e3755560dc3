"""Tell a rank that ran out of memory from one that crashed. A restart would only run out again."""

import re

from hyperlaunch.config.schema.pass_config import PassConfig

# As torch's allocators, CUDA, NCCL, cuBLAS and cuDNN say it.
_SIGNS = re.compile(
    r"out of memory|can't allocate memory|Failed to CUDA [cm]alloc|_STATUS_ALLOC_FAILED|_ALLOCATION_FAILED"
)
_FIGURES = re.compile(r"Tried to allocate .*? is free\.")


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    says_so = isinstance(error, RuntimeError) and _SIGNS.search(str(error))
    return isinstance(error, MemoryError) or bool(says_so) or is_out_of_memory(error.__cause__)


def advice(error: BaseException, config: PassConfig, micro_batch_size: int) -> str:
    options = [] if config.fsdp.enabled else ["fsdp.enabled=true"]
    if micro_batch_size > 1:
        options.append("train.micro_batch_size=1")
    if config.recompute.policy != "full":
        options.append("recompute.policy=full")
    if config.fsdp.enabled and config.fsdp.reshard_after_forward is not True:
        options.append("fsdp.reshard_after_forward=true")
    if config.inductor.cuda_graphs:
        options.append("inductor.cuda_graphs=false")
    options += ["a shorter train.seq_len", "more ranks"]
    figures = "".join(f"{found} " for found in _FIGURES.findall(str(error)))
    return (
        f"The run is out of memory. {figures}If no other program holds that memory, try "
        f"{'; '.join(options)}. `hyperlaunch plan --search` ranks the layouts that fit, and a run resumes on "
        "any of them."
    )
