"""Run the graph that a GPU gets on CPUs, with a plain statement of what flash attention's kernel does.

That statement also takes fp32, so results can be compared as strictly as any. Regions run as Inductor gets
them, but uncompiled.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F

from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.engine.graph import runner
from hyperlaunch.engine.graph.regions import module_of
from hyperlaunch.graph.lowering.attention import cudnn, flash, replayed
from hyperlaunch.graph.lowering.attention.kernels import KernelChooser
from hyperlaunch.nn.slices import copy_slice
from hyperlaunch.train.custom_loop import Step


def _segments(q, k, query_ends, key_ends, max_q, max_k, dropout, is_causal, scale, **window):
    """The rows of each segment's queries and keys, and its scores as [heads, queries, keys]."""
    assert (query_ends[-1], key_ends[-1], query_ends.dtype, dropout) == (len(q), len(k), torch.int32, 0)
    assert query_ends[0] == key_ends[0] == 0 and query_ends.is_contiguous() and key_ends.is_contiguous()
    assert max_q > 1 and q.shape[2] % 8 == 0
    for (a, b), (c, d) in zip(*(itertools.pairwise(x.tolist()) for x in (query_ends, key_ends)), strict=True):
        assert 0 <= b - a <= max_q and 0 <= d - c <= max_k
        if b > a:
            scores = scale * torch.einsum("qhw,khw->hqk", q[a:b], _repeated(k, q)[c:d])
            distances = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)  # aligned at their ends
            hidden = ((distances < 0) & is_causal) | (distances > window.get("window_size_left", d))
            assert not hidden.all(1).any()
            yield slice(a, b), slice(c, d), scores.masked_fill(hidden, -torch.inf)


def _repeated(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def plain_kernel(q, k, v, *args, **options):
    assert v.shape == k.shape
    outputs, sums = [], []
    for _, keys, scores in _segments(q, k, *args[:6], **options):
        outputs.append(torch.einsum("hqk,khw->qhw", scores.softmax(-1), _repeated(v, q)[keys]))
        sums.append(scores.logsumexp(-1))
    return torch.cat(outputs), torch.cat(sums, 1)


def plain_backward(gradient, q, k, v, output, sums, *args, **options):
    """As the kernel does, it trusts `output` and `sums`, which may cover more keys than it has."""
    assert sums.is_contiguous()
    dq, dk, dv = (torch.zeros_like(x) for x in (q, _repeated(k, q), _repeated(v, q)))
    for queries, keys, scores in _segments(q, k, *args[:6], **options):
        weights = (scores - sums[:, queries, None]).exp()
        of_weights = torch.einsum("qhw,khw->hqk", gradient[queries], _repeated(v, q)[keys])
        totals = (gradient * output)[queries].sum(-1).T[..., None]
        of_products = options["scale"] * weights * (of_weights - totals)
        dq[queries] = torch.einsum("hqk,khw->qhw", of_products, _repeated(k, q)[keys])
        dk[keys] = torch.einsum("hqk,qhw->khw", of_products, q[queries])
        dv[keys] = torch.einsum("hqk,qhw->khw", weights, gradient[queries])
    return dq, *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dk, dv))


def _op(name, plain, inputs, num_results, fake):
    shared = "Tensor a, Tensor b, int c, int d, float dropout, bool is_causal, float scale, int window"
    schema = (
        f"({', '.join(f'Tensor {x}' for x in inputs)}, {shared}) -> ({', '.join(['Tensor'] * num_results)})"
    )

    def run(*args):
        return tuple(x.contiguous() for x in plain(*args[:-2], scale=args[-2], window_size_left=args[-1]))

    op = torch.library.custom_op(f"tests::{name}", run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    return op


_forward_op = _op(
    "flash", plain_kernel, "qkv", 2, lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[1], len(q)))
)
_backward_op = _op(
    "flash_backward", plain_backward, "gqkvos", 3, lambda *x: tuple(y.new_empty(y.shape) for y in x[1:4])
)


def _keep(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.rest = inputs[5:]


def _differentiate(ctx, gradient, _):
    return *_backward_op(gradient, *ctx.saved_tensors, *ctx.rest), *[None] * 8


_forward_op.register_autograd(_differentiate, setup_context=_keep)


def _as_a_node(*args, scale, window_size_left=2**30, window_size_right=0):
    """In a CUDA graph the kernel is a node of its own, and autograd finds its backward."""
    return _forward_op(*args[:9], scale, window_size_left)


def _as_one_segment(q, k, is_causal):
    """cuDNN aligns its causal mask at the start, where flash attention aligns it at the end."""
    assert q.shape[2] == k.shape[2] or not is_causal
    ends = (torch.tensor([0, x.shape[2]], dtype=torch.int32) for x in (q, k))
    return *ends, q.shape[2], k.shape[2], 0.0, is_causal


def _plain_cudnn(q, k, v, bias, needs_sums, dropout, is_causal, needs_mask, scale):
    assert bias is None and needs_sums and not dropout
    wide = F.pad(v, (0, k.shape[3] - v.shape[3]))
    rows = (x[0].transpose(0, 1) for x in (q, k, wide))
    output, sums = plain_kernel(*rows, *_as_one_segment(q, k, is_causal), scale=scale)
    return output[None, ..., : v.shape[3]].transpose(1, 2), sums[None, ..., None]


def _plain_cudnn_backward(gradient, q, k, v, output, sums, *rest, scale):
    *_, num_queries, num_keys, dropout, is_causal = rest
    assert (num_queries, num_keys, dropout) == (q.shape[2], k.shape[2], 0) and sums.is_contiguous()
    rows = (x[0].transpose(0, 1) for x in (gradient, q, k, v, output))
    found = plain_backward(*rows, sums[0, ..., 0], *_as_one_segment(q, k, is_causal), scale=scale)
    return [x[None].transpose(1, 2) for x in found]


def _flex_backward(learned, *args):
    """Uncompiled, it gives gradients only to the buffers that ask for one."""
    buffers = tuple(x.detach().requires_grad_(index in learned) for index, x in enumerate(args[12]))
    return torch.ops.higher_order.flex_attention_backward(*args[:12], buffers, *args[13:])


def _uncompiled(regions, device):
    modules = {region: module_of(region)[0] for region in regions}
    for module in modules.values():
        for node in module.graph.nodes:
            if node.target is torch.ops.higher_order.flex_attention_backward:
                read = [item for part in node.users if part.args[1] == 3 for item in part.users if item.users]
                node.target, node.args = _flex_backward, ([item.args[1] for item in read], *node.args)
        module.recompile()
    return modules, 0


def with_a_gpus_graph(world, cases, least_tile=cudnn.LEAST_TILE):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flash, "FLASH_ATTENTION", plain_kernel)
        patch.setattr(flash, "FLASH_ATTENTION_BACKWARD", plain_backward)
        patch.setattr(replayed, "FLASH_ATTENTION", _as_a_node)
        patch.setattr(cudnn, "CUDNN_ATTENTION", _plain_cudnn)
        patch.setattr(cudnn, "CUDNN_ATTENTION_BACKWARD", _plain_cudnn_backward)
        patch.setattr(cudnn, "LEAST_TILE", least_tile)
        patch.setattr(KernelChooser, "_has_flash", lambda self, local: True)  # in fp32 too
        patch.setattr(runner, "compile_regions", _uncompiled)
        return [_run(world, case) for case in cases]


def _run(world, case):
    graph, model = case.graph(world.size, hardware=Hardware(device="cuda")), case.model()
    state = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    step = Step(graph, None, world, lambda name, offsets, out: copy_slice(state[name], offsets, out), 0)
    result = step(*case.feed(step), index=1)
    return result.loss.item(), result.grad_norm.item(), dict(step.gradients())
