"""What only a GPU would do, with stand-ins for the parts that need one."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from hyperlaunch.compat import compile_to_file
from hyperlaunch.distributed.cuda_graph import CudaGraphed
from hyperlaunch.distributed.transport.nccl import NcclTransport


def test_cuda_graphs_are_destroyed_before_their_communicators(monkeypatch):
    graph = Mock()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda *args, **kwargs: nullcontext())
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    function = Mock()
    graphed = CudaGraphed(function)
    for _ in range(5):
        graphed(torch.ones(1))
    assert (function.call_count, graph.replay.call_count, graph.reset.call_count) == (3, 3, 0)
    NcclTransport(0, torch.device("cpu"), "gloo", 60).close()
    assert graph.reset.call_count == 1


@pytest.mark.slow
def test_a_region_keeps_its_strides_where_a_gpu_would_pad_a_matmul(monkeypatch, tmp_path):
    from torch._inductor import config
    from torch._inductor.fx_passes import pad_mm

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pad_mm, "should_pad", lambda *args, **kwargs: config.shape_padding)
    inputs = [torch.randn(64, 64), torch.randn(64, 257)]
    compiled = compile_to_file(make_fx(lambda a, b: [a @ b])(*inputs), inputs, tmp_path / "region")
    torch.testing.assert_close(compiled(*inputs)[0], inputs[0] @ inputs[1], check_stride=True)
