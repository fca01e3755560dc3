import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.launch.ranks.out_of_memory import advice, is_out_of_memory


@pytest.mark.parametrize(
    "said",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB.",
        "NCCL error: unhandled cuda error. Last error:\nFailed to CUDA calloc 10485760 bytes",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.",
    ],
)
def test_each_library_has_its_own_words_for_it(said):
    assert is_out_of_memory(RuntimeError(said))


def test_another_error_is_a_crash():
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))


@pytest.mark.parametrize(
    ("override", "first"),
    [("fsdp.enabled=false", "fsdp.enabled=true"), ("fsdp.enabled=true", "recompute.policy=full")],
)
def test_the_advice_begins_with_what_saves_most(override, first):
    config = compose(["+recipe=tiny", override]).pass_config
    assert f"try {first};" in advice(MemoryError(), config, micro_batch_size=1)
