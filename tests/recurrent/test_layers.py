"""What the recurrent layers compute outside a run, and where their state starts anew."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hyperlaunch
from hyperlaunch.errors import InputError
from hyperlaunch.nn.recurrent import plain
from hyperlaunch.nn.recurrent.segments import NO_PARENT, segments_of
from hyperlaunch.nn.recurrent.swapped import as_recurrent_layers
from tests.pairwise import slow_except
from tests.recurrent.hybrids import FIELDS, VOCAB_SIZE, save_hybrid
from tests.train.tuning import load_model


def test_segments_end_at_documents_rows_and_forks():
    positions = np.array([[0, 1, 2, 3, 2, 3, 0, 1], [0, 1, 2, 2, 1, 0, 0, 1]])
    first = [(0, 2, NO_PARENT, 0), (2, 4, 0, 1), (4, 6, 0, 1), (6, 8, NO_PARENT, 0)]
    tree = [(8, 9, NO_PARENT, 0), (9, 10, 4, 1), (10, 11, 5, 2), (11, 12, 5, 2), (12, 13, 4, 1)]
    assert segments_of(positions, True) == [*first, *tree, (13, 14, NO_PARENT, 0), (14, 16, NO_PARENT, 0)]
    assert [x.start for x in segments_of(positions, False)] == [0, 6, 8, 13, 14]


def random_inputs(function, length):
    def normal(*shape):
        return torch.randn(1, length, *shape, dtype=torch.float64)

    if function is plain.causal_conv:
        return [normal(3)], [torch.randn(3, 4, dtype=torch.float64), None, True]
    if function is plain.ssd_scan:
        return [normal(4, 3), normal(4).exp(), -normal(4).sigmoid(), normal(2, 5), normal(2, 5)], []
    return [normal(2, 5), normal(2, 5), normal(4, 3), -normal(4).sigmoid(), normal(4).sigmoid()], [0.5, True]


@pytest.mark.parametrize("function", [plain.causal_conv, plain.gated_delta_rule, plain.ssd_scan])
def test_each_token_of_a_tree_gets_what_it_would_behind_its_ancestors(function):
    torch.manual_seed(0)
    draw, paths = random.Random(0), [[0]]
    for place in range(1, 40):
        kept = len(paths[-1]) if draw.random() < 0.7 else draw.randrange(len(paths[-1]))
        paths.append([*paths[-1][:kept], place])
    inputs, rest = random_inputs(function, len(paths))
    together = function(*inputs, *rest, torch.tensor([[len(path) - 1 for path in paths]]), len(paths))
    for path in paths:
        alone = function(*(x[:, path] for x in inputs), *rest, None, 0)
        torch.testing.assert_close(together[:, path[-1]], alone[:, -1])


def test_backward_keeps_few_of_many_states(monkeypatch):
    inputs = [x.requires_grad_() for x in random_inputs(plain.ssd_scan, 200)[0]]

    def gradients_and_num_kept():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            output = plain.ssd_scan(*inputs, None, 0)
        return torch.autograd.grad(output.square().sum(), inputs), len(kept)

    expected, many = gradients_and_num_kept()
    monkeypatch.setattr(plain, "_MOST_KEPT", 0)
    found, few = gradients_and_num_kept()
    torch.testing.assert_close(found, expected)
    assert few < 20 < 200 < many


def test_the_convolution_is_torchs():
    x, weight, bias = torch.randn(2, 9, 3), torch.randn(3, 4), torch.randn(3)
    expected = F.conv1d(F.pad(x.mT, (3, 0)), weight[:, None], bias, groups=3).mT
    torch.testing.assert_close(hyperlaunch.causal_conv(x, weight, bias), expected)
    torch.testing.assert_close(hyperlaunch.causal_conv(x, weight, bias, silu=True), F.silu(expected))


def generate(model, tokens):
    options = {"use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(tokens, min_new_tokens=2, max_new_tokens=2, **options).logits[1]


@pytest.mark.long
@pytest.mark.parametrize("family", slow_except(list(FIELDS), "qwen3_5_text", "falcon_h1"))
@torch.no_grad()
def test_a_family_gives_its_own_logits_with_our_layers(tmp_path, family):
    """Also for a token that the library runs itself, from the states that they have left in its cache."""
    save_hybrid(family, tmp_path)
    model, tokens = load_model(tmp_path), torch.randint(1, VOCAB_SIZE, (2, 150))
    expected = model(tokens).logits
    with as_recurrent_layers(model):
        ours = model(tokens).logits
        generated = generate(model, tokens)
    assert (ours - expected).norm() < 1e-5 * expected.norm()
    assert (generated - generate(model, tokens)).norm() < 1e-5 * generated.norm()
    assert torch.equal(model(tokens).logits, expected)


X, GATE = torch.zeros(1, 5, 4, 8), torch.zeros(1, 5, 4)


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (
            "causal_conv",
            (GATE, torch.zeros(4, 1, 3)),
            r"weight as .*\[4, 1, 3\]. Give .*\[channels=4, width\]",
        ),
        ("causal_conv", (GATE.mT, torch.zeros(4, 3)), r"Give floats of \[channels=5, width\]"),
        ("causal_conv", (GATE.long(), torch.zeros(4, 3)), "got x as torch.int64"),
        ("gated_delta_rule", (X, X, X.transpose(1, 2), GATE, GATE), r"got v .*batch=1, tokens=5, heads"),
        ("gated_delta_rule", (X[:, :, :3], X[:, :, :3], X, GATE, GATE), "4 heads and 3 groups"),
        (
            "gated_delta_rule",
            (X, X, X, GATE, 1.0),
            r"beta as float. Give a tensor of \[batch, tokens, heads\]",
        ),
        ("ssd_scan", (X, GATE, GATE, X, X), r"got a as .*Give floats of \[heads=4\]"),
    ],
)
def test_a_wrong_shape_is_named(function, args, message):
    with pytest.raises(InputError, match=message):
        getattr(hyperlaunch, function)(*args)
