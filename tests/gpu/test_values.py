"""The stand-in that computes, by itself: its ops, its rounding, its order of work and its NCCL."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.gpu.running import call

pytestmark = [pytest.mark.rehearsal, pytest.mark.quick]
found = partial(pytest.raises, RuntimeError)


def test_one_process():
    call(run_checks, values=True, gpus=1)


def run_checks():
    """They share a process, which takes longer to start than they take to run."""
    torch.manual_seed(0)
    for name, check in globals().items():
        if name.startswith("check_"):
            check()
            torch.cuda.synchronize()


def with_gradients(function, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    output = function(*inputs)
    weights = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
    return [x.cpu().float() for x in (output, *torch.autograd.grad((output * weights).sum(), inputs))]


def check_new_memory_holds_nan():
    torch.ones(1000, device="cuda")
    assert torch.empty(1000, device="cuda").isnan().all()


def check_ops_give_the_cpus_values():
    x = torch.randn(8, 16)
    for function in (
        lambda x: 2 ** (1 - x / 3) @ x.T,
        lambda x: x[x > 0],
        lambda x: F.rms_norm(x, [16], x[0]),
        lambda x: F.layer_norm(x, [16]).log_softmax(0),
        lambda x: F.logsigmoid(x).softmax(1),
        lambda x: F.conv1d(x[None], x[:, None, :3], groups=8),
        lambda x: torch.linalg.inv(x @ x.T),
    ):
        torch.testing.assert_close(with_gradients(function, x.cuda()), with_gradients(function, x))


def check_each_attention_kernel_gives_the_formula():
    inputs = torch.randn(3, 2, 2, 40, 16).half()
    attend = partial(F.scaled_dot_product_attention, is_causal=True, scale=0.3)
    expected = with_gradients(attend, *inputs.float())
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            torch.testing.assert_close(with_gradients(attend, *inputs.cuda()), expected, atol=5e-3, rtol=5e-3)


def check_random_numbers_follow_the_gpus_generator():
    ones, state = torch.ones(1000, device="cuda"), torch.cuda.get_rng_state()
    first, second = F.dropout(ones, 0.25), F.dropout(ones, 0.25)
    torch.cuda.set_rng_state(state)
    assert torch.equal(F.dropout(ones, 0.25), first) and not torch.equal(first, second)
    assert 700 < first.count_nonzero() < 800


def check_halves_are_rounded_once_to_the_nearest():
    from tests.gpu.triton_samples import square

    for dtype in (torch.bfloat16, torch.float16):
        eps = torch.finfo(dtype).eps
        x = torch.cat([torch.tensor([1 + eps / 2, 1 + 3 * eps / 2, 1e5, torch.nan]), torch.randn(60)])
        result = torch.empty(64, dtype=dtype, device="cuda")
        square[(1,)](result, x.cuda(), 64)
        expected = x.to(dtype).double().square().to(dtype)
        torch.testing.assert_close(result.cpu(), expected, atol=0, rtol=0, equal_nan=True)

        ones = torch.ones(1, 4096, dtype=dtype, device="cuda")
        assert (ones @ ones.T).item() == 4096  # A sum in the type itself would stall before that.
        x = torch.randn(1000).to(dtype)
        assert torch.equal(x.cuda().add(x.cuda(), alpha=0.1).cpu(), x.float().add(x, alpha=0.1).to(dtype))


def check_a_kernel_stays_inside_its_tensors():
    from tests.gpu.triton_samples import square

    with found(match="square to write outside its tensors"):
        square[(1,)](torch.empty(63, device="cuda"), torch.ones(64, device="cuda"), 64)


def check_a_graph_computes_in_its_replays_alone():
    graph, x = torch.cuda.CUDAGraph(), torch.ones(4, device="cuda")
    with torch.cuda.graph(graph):
        y = x.add_(1) * 10
    assert x.tolist() == [1] * 4
    for expected in (20, 30):
        graph.replay()
        assert y.tolist() == [expected] * 4


def double_on_another_stream(x, waits=True):
    side = torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return x * 2


def check_a_missing_wait_is_a_race():
    double_on_another_stream(torch.ones(4, device="cuda"))
    torch.cuda.synchronize()
    with found(match="aten.mul.Tensor reads memory that aten.fill_.Scalar writes"):
        double_on_another_stream(torch.ones(4, device="cuda"), waits=False)


def check_reused_memory_is_a_race():
    double_on_another_stream(torch.ones(10**6, device="cuda"))
    with found(match="aten.fill_.Scalar writes memory that aten.mul.Tensor reads"):
        torch.ones(10**6, device="cuda")


def check_the_host_must_wait_for_a_pinned_copy():
    pinned, x = torch.zeros(4).pin_memory(), torch.ones(4, device="cuda")
    assert pinned.copy_(x, non_blocking=True).isnan().all()
    torch.cuda.synchronize()
    assert pinned.tolist() == [1] * 4
    x.copy_(pinned, non_blocking=True)
    pinned.zero_()
    with found():
        torch.cuda.synchronize()


def test_nccl_moves_bytes(tmp_path):
    call(start_ranks, str(tmp_path / "store"), values=True, gpus=3)


def start_ranks(store):
    torch.multiprocessing.start_processes(exchange, (store,), nprocs=3, start_method="fork")


def exchange(rank, store):
    torch.cuda.set_device(rank)
    device = torch.device("cuda", rank)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=3, device_id=device)
    table = torch.arange(9.0, device=device).view(3, 3)
    own, whole, part = table[rank].clone(), torch.empty_like(table), torch.empty(1, device=device)

    dist.all_gather_into_tensor(whole, own)
    assert torch.equal(whole, table)
    dist.reduce_scatter_tensor(part, own, dist.ReduceOp.AVG)
    assert part.item() == 3 + rank
    dist.all_to_all_single(whole[0], own)
    assert torch.equal(whole[0], table[:, rank])
    dist.broadcast(own, 2)
    assert torch.equal(own, table[2])

    # Each rank's sum is rounded: 256 + 1 is 256 in bf16, both times.
    total = torch.tensor([256 if rank == 0 else 1], dtype=torch.bfloat16, device=device)
    dist.all_reduce(total)
    assert total.item() == 256

    # A receive does not hold up the host, so each of two ranks can post one before it sends.
    links = [dist.new_group([0, 2]) for _ in range(2)]
    if rank != 1:
        peer, (outgoing, incoming) = 2 - rank, links[:: 1 if rank else -1]
        works = dist.batch_isend_irecv([dist.P2POp(dist.irecv, own, peer, incoming)])
        works += dist.batch_isend_irecv([dist.P2POp(dist.isend, table[rank], peer, outgoing)])
        for work in works:
            work.wait()
        assert torch.equal(own, table[peer])

    torch.cuda.synchronize()
    dist.all_reduce(torch.ones(1 + rank, device=device))
    with found(match="ranks that disagree"):
        own.zero_()
    os._exit(0)
