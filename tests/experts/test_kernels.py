import pytest
import torch

import hyperlaunch
from hyperlaunch.errors import InputError
from hyperlaunch.nn.experts.routed import Experts
from tests.experts.kernels import FORMS, ROUTINGS, check, check_grouped_matmuls
from tests.experts.mixtures import dense_formula


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("form", FORMS)
def test_the_loop_gives_the_formula(form, routing):
    check(form, routing, is_grouped=False, in_triton=False)


@pytest.mark.parametrize("form", FORMS)
def test_so_it_does_in_bf16(form):
    for routing in ROUTINGS:
        check(form, routing, is_grouped=False, in_triton=False, dtype=torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("by_torch", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_a_gpus_kernels_give_the_formula_in_bf16(form, by_torch):
    with torch.device("cuda"):
        for routing in ROUTINGS:
            check(form, routing, is_grouped=True, in_triton=True, dtype=torch.bfloat16, by_torch=by_torch)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_tritons_grouped_matmuls_round_once(dtype):
    with torch.device("cuda"):
        check_grouped_matmuls(dtype)


def operands():
    torch.manual_seed(0)
    weights, indices = torch.rand(2, 5, 4).topk(2)
    return [torch.randn(2, 5, 8), indices, weights, torch.randn(4, 6, 8), torch.randn(4, 8, 3)]


def test_the_plain_function_gives_the_formula():
    x, indices, weights, gate_up, down = operands()
    flat = (each.flatten(0, 1) for each in (x, indices, weights))
    expected = dense_formula(*flat, Experts([gate_up], [down])).view(x.shape)
    torch.testing.assert_close(hyperlaunch.routed_experts(x, indices, weights, gate_up, down), expected)


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (1, torch.Tensor.int, "Give int64 indices"),
        (1, lambda x: x + 4, "Give 0 to 3, or -1"),
        (2, lambda x: x[..., :1], "as many weights"),
        (3, lambda x: x.mT, r"Give \[experts, 2 x hidden, 8\]"),
        (4, lambda x: x[0], r"and \[experts, 8, hidden\]"),
    ],
)
def test_wrong_shapes_are_refused(place, change, message):
    given = operands()
    given[place] = change(given[place])
    with pytest.raises(InputError, match=message):
        hyperlaunch.routed_experts(*given)
