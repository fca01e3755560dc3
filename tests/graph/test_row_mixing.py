"""Under the default objective, a model gives each row what it would give that row alone, or it is refused."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from hyperlaunch.distributed.world import World
from hyperlaunch.errors import InputError
from hyperlaunch.graph.capture.python_state import has_users_code
from hyperlaunch.models.transformers_model import prepare
from tests.layouts import Case, assert_matches, run_cases, small_llama
from tests.pairwise import slow
from tests.tiny_families import tiny_config
from tests.zoo import Doing


def with_layers(what):
    model = Doing(what)
    model.gru, model.attention = nn.GRU(8, 8), nn.MultiheadAttention(8, 2, batch_first=True)
    return model


def with_capacity(x):
    """Each of 8 experts takes its share of the tokens along dim -2, and drops the rest."""
    chosen = F.one_hot(x.argmax(-1), 8)
    return x * (chosen * (chosen.cumsum(-2) <= x.shape[-2] // 8)).sum(-1, keepdim=True)


def experts_choose(_, x):
    tokens = x.flatten(0, 1)
    gates, taken = tokens[:, 0].topk(len(tokens) // 4)
    return tokens.index_add(0, taken, tokens[taken] * gates[:, None]).view_as(x)


MIXING = {
    "capacity": lambda _, x: with_capacity(x.flatten(0, 1)).view_as(x),
    "experts choose": experts_choose,
    "statistics": lambda _, x: F.batch_norm(x.mT, None, None, training=True).mT,
    "one scale": lambda _, x: x / x.abs().max(),
    "flat roll": lambda _, x: x.roll(1),
    "batch as sequence": lambda model, x: model.gru(x)[0],
}


def masked_in_place(_, x):
    x = x.clone()
    x[x > 0.3] = 0.0
    x[:, [1, 3]] = x[:, [0, 2]] * 2
    return x


def some_tokens_of_each_row(_, x):
    rows, taken = torch.arange(len(x))[:, None], x[..., 0].topk(4).indices
    out = x.clone()
    out[rows, taken] = x[rows, taken].tanh()
    return out


def with_an_unused_statistic(_, x):
    total = torch.zeros(8)
    total += x.detach().mean((0, 1))
    return x


APART = {
    "capacity in each row": lambda _, x: with_capacity(x),
    "masked in place": masked_in_place,
    "some tokens of each row": some_tokens_of_each_row,
    "unused statistic": with_an_unused_statistic,
    "all experts": lambda _, x: x.flatten(0, 1).repeat(3, 1).tanh().view(3, *x.shape).sum(0),
    "sequence first": lambda model, x: model.gru(x.transpose(0, 1))[0].transpose(0, 1),
    "attention": lambda model, x: model.attention(x, x, x)[0],
}


@pytest.mark.parametrize("micro", [1, 2])
@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_rows_is_refused_with_its_line(name, micro):
    with pytest.raises(InputError, match=r"test_row_mixing.py:\d+.* would depend on train.micro_batch_size"):
        Case(make=with_layers, shape={"what": MIXING[name]}, micro=micro, length=8).graph()


@pytest.mark.long
@pytest.mark.parametrize("name", APART)
def test_one_that_keeps_them_apart_trains(name):
    case = Case(make=with_layers, shape={"what": APART[name]}, rows=4, length=8)
    assert_matches(run_cases(World.join("cpu", 60), {"": case})[""], case.reference())


def test_a_loop_over_the_rows_trains_with_the_size_that_its_refusal_names():
    shape = {"what": lambda _, x: torch.stack([row.tanh() for row in x])}
    with pytest.raises(InputError, match=r"works with train.micro_batch_size=1"):
        Case(make=Doing, shape=shape).graph()
    case = Case(make=Doing, shape=shape, rows=2, micro=1)
    assert_matches(run_cases(World.join("cpu", 60), {"": case})[""], case.reference())


@pytest.mark.long
@pytest.mark.parametrize("family", [slow("gpt2"), "mixtral", slow("llama4_text")])
def test_a_family_of_transformers_needs_no_check_and_passes_it_inside_a_users_model(family):
    def make():
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(family))
        prepare(model, 16)
        assert not has_users_code(model) and not has_users_code(small_llama())
        assert has_users_code(nn.Sequential(model))
        return nn.Sequential(model)

    Case(make=make).graph(until="check_regions")
