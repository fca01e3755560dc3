"""What goes wrong only on a GPU, and what the user is then told."""

import os
import random
import tempfile
from pathlib import Path

import pytest
import torch

import hyperlaunch
from hyperlaunch.errors import InputError
from tests.gpu import inputs
from tests.gpu.layouts import SMALL
from tests.gpu.running import call, python
from tests.gpu.trace import Trace
from tests.layouts import small_llama

pytestmark = [pytest.mark.rehearsal, pytest.mark.quick]
UNCOMPILED = ["-m", "hyperlaunch", *SMALL, "inductor.mode=none", "train.steps=2"]


def test_running_out_of_memory_gets_advice_and_no_restart(tmp_path):
    said = python(*UNCOMPILED, f"run.dir={tmp_path}", "train.check_memory=false", status=1, gpus=1, mib=100)
    assert "out of memory. Tried to allocate" in said and "recompute.policy=full" in said
    assert "Traceback" not in said and "Restarting" not in said


def test_a_host_that_blocks_in_a_launch_in_the_first_step_is_noticed(tmp_path):
    limits = ["launch.timeout_s=20", "launch.max_restarts=0"]
    said = python(*UNCOMPILED, f"run.dir={tmp_path}", *limits, status=1, gpus=2, queue=50)
    assert "20 s (launch.timeout_s)" in said
    assert "executor.py" in (tmp_path / "logs/rank0.log").read_text()  # Its stack, as it stood.


def test_verify_fails_on_a_gpu_that_computes_zeros():
    said = python("-m", "hyperlaunch", "verify", *SMALL, "inductor.mode=none", status=1, gpus=1)
    assert "differs from one plain process" in said and "Traceback" not in said


def test_a_driver_without_a_gpu_is_reported(tmp_path):
    said = python("-m", "hyperlaunch", "train.steps=1", "inductor.mode=none", f"run.dir={tmp_path}", gpus=0)
    assert said.count("Using the CPU: there is a GPU driver") == 1


def packed_step(length, **keys):
    config = hyperlaunch.PassConfig(inductor={"mode": "none"}, **keys)
    sizes = {"global_batch_size": 1, "micro_batch_size": 1, "seq_len": length}
    return hyperlaunch.parallelize(small_llama(dim=512, num_layers=1), config, packed=True, **sizes)


def give_positions_on_the_gpu():
    zeros = torch.zeros(1, 256, dtype=torch.long, device="cuda")
    with pytest.raises(InputError, match="may hold 32 documents"):
        packed_step(256)(zeros, zeros, zeros)


def test_positions_on_the_gpu_keep_to_the_limit_on_documents():
    call(give_positions_on_the_gpu)


def chats_of_mixed_lengths(length, count):
    """The lengths of the chats in each of `count` sequences."""
    lengths = inputs.mixed_lengths(random.Random(length), length)
    for _ in range(count):
        chats = []
        while sum(chats) < length:
            chats.append(min(next(lengths), length - sum(chats)))
        yield chats


def step_on_mixed_chats(length, count):
    from tests.gpu.watched import note

    step, tokens = packed_step(length), torch.zeros(1, length, dtype=torch.long)
    for chats in chats_of_mixed_lengths(length, count):
        step(tokens, tokens, torch.cat([torch.arange(size) for size in chats])[None])
        note("step", "[0, 0, 0]")


@pytest.mark.parametrize("length", [4096, 32768])
def test_packed_attentions_grid_is_at_most_four_times_its_work(length, tmp_path):
    """On an A100, where flash attention also has the long chats, which an H100 gives to cuDNN."""
    call(step_on_mixed_chats, length, 20, variables={"RANK": "0"}, trace=tmp_path, card="a100")
    trace, num_heads, ratios = Trace(tmp_path / "rank0.tsv"), 4, []
    for events, chats in zip(trace.steps, chats_of_mixed_lengths(length, 20), strict=True):
        kernels = trace.all("kernel", events)
        for name in ("flash_fwd", "flash_bwd_dq_dk_dv"):  # Both give a block 128 tokens of one head.
            num_blocks = sum(int(size) for size, kernel in kernels if name in kernel)
            ratios.append(num_blocks / (num_heads * sum(-(-size // 128) for size in chats)))
    print(f"\n{length} tokens: the grid is {min(ratios):.1f} to {max(ratios):.1f} times the blocks with work")
    assert 1 <= min(ratios) <= max(ratios) <= 4


def test_no_compiled_kernel_adds_with_atomics(tmp_path):
    cache = tmp_path / "cache"
    keys = [*SMALL, "model.num_layers=1", "train.steps=1", f"run.dir={tmp_path}/run"]
    variables = {"HYPERLAUNCH_CACHE": str(cache), "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor")}
    python("-m", "hyperlaunch", *keys, gpus=1, variables=variables)
    sources = [file.read_text() for file in (cache / "inductor").rglob("*.py")]
    assert any("embedding" in source and "@triton.jit" in source for source in sources)
    assert not any("tl.atomic_" in source for source in sources)


def claim_a_gpu_without_caches(expandable):
    from hyperlaunch.distributed.device import claim

    del os.environ["TRITON_CACHE_DIR"], os.environ["TORCHINDUCTOR_CACHE_DIR"]
    kept = torch.empty(2**22, device=claim("cuda", 0))
    for variable in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        assert Path(os.environ[variable]).is_relative_to(tempfile.gettempdir())
    assert [segment["is_expandable"] for segment in torch.cuda.memory_snapshot()] == [expandable], kept.shape


@pytest.mark.parametrize(
    ("setting", "expandable"), [("max_split_size_mb:512", True), ("expandable_segments:False", False)]
)
def test_caches_are_local_and_segments_expand_unless_the_user_says_otherwise(setting, expandable, tmp_path):
    variables = {"TMPDIR": str(tmp_path), "PYTORCH_CUDA_ALLOC_CONF": setting}
    call(claim_a_gpu_without_caches, expandable, variables=variables)


def commit_each_fault():
    from tests.gpu.watched import note

    x = torch.zeros(512, 512, dtype=torch.bfloat16, device="cuda")
    x.sum().item()
    x[:, 1:] @ x[1:]
    note("step", "[0, 0, 1]")


def test_the_rehearsal_notices_faults(tmp_path):
    call(commit_each_fault, variables={"RANK": "0"}, trace=tmp_path)
    found = " ".join(Trace(tmp_path / "rank0.tsv").faults(first_steady_step=1))
    for fault in (
        "host waits for the stream",
        "allocates device memory",
        "512 x 512 x 511 is unaligned",
        "retry",
    ):
        assert fault in found
