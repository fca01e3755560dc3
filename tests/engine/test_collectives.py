"""Each kind of collective: its definition on both transports, its adjoint, and its op in a step."""

import pytest
import torch

from hyperlaunch import GraphPass
from hyperlaunch.config.collectives import KINDS, AllGather, AllReduce, AllToAll, Permute, ReduceScatter
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.distributed.transport.nccl import NcclTransport
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.graph.ir.effects import op_name
from tests.layouts import Case, assert_matches, launches, run_cases
from tests.ranks import on_ranks

SIZE, AXES = 3, ("fsdp",)
# What a rank gets, from the list of all ranks' tensors.
DEFINITIONS = {
    AllGather(AXES): lambda xs, rank: torch.cat(xs),
    AllGather(AXES, torch.float64): lambda xs, rank: torch.cat(xs).double(),
    ReduceScatter(AXES): lambda xs, rank: sum(xs).chunk(SIZE)[rank],
    AllReduce(AXES): lambda xs, rank: sum(xs),
    AllToAll(AXES): lambda xs, rank: torch.cat([x.chunk(SIZE)[rank] for x in xs]),
    Permute(AXES, 1): lambda xs, rank: xs[(rank - 1) % SIZE],
    Permute(AXES, -1): lambda xs, rank: xs[(rank + 1) % SIZE],
}


def bucket_of(rank):
    """Two tensors, of which one is not contiguous. Whole numbers add up exactly."""
    random = torch.Generator().manual_seed(rank)
    return [torch.randint(99, shape, generator=random).float().t() for shape in ((2, 6), (3,))]


class SwapRowsAroundSilu(GraphPass):
    name = "swap_rows"

    def run(self, step):
        all_to_all = torch.ops.hyperlaunch.all_to_all.default
        for node in step.nodes():
            if op_name(node) == "silu":
                node.update_arg(0, step.insert(node, all_to_all, node.args[0], "fsdp", SIZE))
                back = step.insert(node.next, all_to_all, node, "fsdp", SIZE)
                node.replace_all_uses_with(back, lambda user, back=back: user is not back)


def swapping(micro=SIZE, **keys):
    extra = [{"_target_": f"{__name__}.SwapRowsAroundSilu", "after": "pack_documents"}]
    return Case({"passes": {"extra": extra}, **keys}, shape={"num_layers": 1}, rows=SIZE * micro, micro=micro)


def on_both_transports(world):
    mesh, found = Mesh(fsdp=SIZE), []
    for transport in (world.transport, NcclTransport(world.rank, world.device, "gloo", 60)):
        world._transport = transport
        transport.connect(mesh, list(DEFINITIONS), [])
        bucket = bucket_of(world.rank)
        results = [transport.collective(mesh, each, bucket, [False, False])(bucket)() for each in DEFINITIONS]
        found.append((results, run_cases(world, {"": swapping()})[""]))
    return found


@pytest.mark.ranks
def test_both_transports_run_every_kind():
    assert {type(each) for each in DEFINITIONS} == set(KINDS)
    by_tensor = [list(xs) for xs in zip(*map(bucket_of, range(SIZE)), strict=True)]
    reference = swapping().reference()
    for rank, found in enumerate(on_ranks(SIZE, on_both_transports)):
        expected = [[define(xs, rank) for xs in by_tensor] for define in DEFINITIONS.values()]
        for results, outcome in found:
            torch.testing.assert_close(results, expected, rtol=0, atol=0)
            assert_matches(outcome, reference)


@pytest.mark.parametrize("collective", DEFINITIONS, ids=repr)
def test_a_kind_knows_its_result_its_bytes_and_its_adjoint(collective):
    inputs = [bucket_of(rank)[0].requires_grad_() for rank in range(SIZE)]
    results = [DEFINITIONS[collective](inputs, rank) for rank in range(SIZE)]
    x, y = inputs[0], results[0]
    assert (collective.result_shape(x.shape, SIZE), collective.result_dtype(x.dtype)) == (y.shape, y.dtype)
    assert collective.num_bytes(Mesh(fsdp=SIZE), [x]) == max(x.nbytes, y.nbytes)
    is_same_everywhere = all(torch.equal(y, other) for other in results)
    assert collective.differing_axes(frozenset(AXES)) == (set() if is_same_everywhere else set(AXES))
    cotangents = [torch.randint_like(result, 99) for result in results]
    for rank, gradient in enumerate(torch.autograd.grad(results, inputs, cotangents)):
        assert torch.equal(DEFINITIONS[collective.adjoint()](cotangents, rank).float(), gradient)


@pytest.mark.long
def test_an_all_to_all_is_audited_and_needs_rows_that_divide():
    assert len(launches(swapping().graph(SIZE), "all_to_all", "fsdp")) == 4
    with pytest.raises(InputError, match="needs all_to_all along fsdp"):
        swapping(audit={"allow": {"fsdp": ["all_gather", "reduce_scatter", "all_reduce"]}}).graph(SIZE)
    with pytest.raises(HyperlaunchError, match=r"all_to_all\[fsdp\] needs a dim 0 that divides by 3"):
        swapping(micro=2).graph(SIZE)


def test_a_maximum_has_no_adjoint():
    with pytest.raises(NotImplementedError, match="all_reduce with max has no gradient"):
        AllReduce(AXES, "max").adjoint()
