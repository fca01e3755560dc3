"""A step runs whatever strides its kernels choose."""

import pytest
import torch
from torch import nn

from hyperlaunch.distributed.world import World
from hyperlaunch.engine.graph import regions as compiled
from hyperlaunch.engine.graph.strides import with_strides_of
from hyperlaunch.errors import HyperlaunchError
from tests.layouts import Case, assert_matches, run_cases
from tests.pairwise import slow
from tests.zoo import Doing

COMPILED = {"inductor": {"mode": "regional"}}


def frozen_batch_norm():
    """On CPUs its kernel keeps the strides of a transposed input, and its fake does not."""
    model = Doing(lambda model, x: model.norm(x.transpose(1, 2)).transpose(1, 2))
    model.norm = nn.BatchNorm1d(8).eval().requires_grad_(False)
    return model


def one_chunk():
    """As Qwen3.5 joins its chunks. Inductor turns a `cat` of one tensor into a copy with its strides."""
    return Doing(lambda _, x: torch.cat([x.transpose(1, 2)], 1).reshape(len(x), -1).tanh().view(x.shape))


@pytest.mark.parametrize(("make", "keys"), [(frozen_batch_norm, {}), slow(one_chunk, COMPILED)])
def test_a_view_of_a_tensor_with_other_strides(make, keys):
    case = Case(keys, make, rows=2)
    assert_matches(run_cases(World.join("cpu", 60), {"": case})[""], case.reference())


def test_an_argument_is_copied_only_if_its_strides_differ():
    like = torch.empty(2, 1, 3)
    given = with_strides_of([like], lambda x: x)
    same, turned = torch.rand(1, 2, 3).transpose(0, 1), torch.rand(3, 1, 2).transpose(0, 2)
    assert given(same) is same
    assert given(turned).stride() == like.stride() and torch.equal(given(turned), turned)


def test_a_compilers_error_is_one_message_that_no_restart_follows(monkeypatch, tmp_path):
    def failing(*_, **options):
        raise ValueError("No such kernel\nand many details")

    monkeypatch.setenv("HYPERLAUNCH_CACHE", str(tmp_path))
    monkeypatch.setattr(compiled, "compile_to_file", failing)
    with pytest.raises(
        HyperlaunchError, match=r"model.layers.\d: ValueError: No such kernel. inductor.mode="
    ):
        Case(COMPILED, rows=2).step(World.join("cpu", 60))
