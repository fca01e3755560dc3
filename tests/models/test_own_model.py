import copy
import functools
import random
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
import transformers
from torch import nn

from hyperlaunch.errors import InputError
from hyperlaunch.models import deferred
from hyperlaunch.models.deferred import construct
from tests.models.hub_folders import SHAPE, make_run, materialize, model_from


@functools.cache
def table(size):
    return torch.arange(size * size).view(size, size).float().sqrt()


class Constants(nn.Module):
    """Every tensor has one right value, reached in a roundabout way."""

    def __init__(self, size=300):
        super().__init__()
        self.register_buffer("mask", torch.ones(size, size).tril().bool(), persistent=False)
        waves = torch.zeros(size, size)
        angles = torch.arange(size)[:, None] * torch.linspace(0, 1, size // 2)
        waves[:, 0::2], waves[:, 1::2] = angles.sin(), angles.cos()
        waves[[1, 3]] = 7.0
        before = waves + 1
        waves.mul_(waves.max().item())
        self.register_buffer("waves", waves.t()[1:])
        self.register_buffer("before", before)
        self.register_buffer("scalar", before.sum())
        self.register_buffer("chosen", before[before > 7.5])
        self.register_buffer("order", before.sort(dim=-1, stable=True).indices)
        self.register_buffer("cached", table(size))
        self.eye, self.assigned, self.direct = (nn.Linear(size, size, bias=False) for _ in range(3))
        nn.init.eye_(self.eye.weight)
        self.assigned.weight.data = torch.from_numpy(np.tri(size, dtype=np.float32))
        self.direct.weight.data.fill_(2).numpy()[5] = 3
        self.twin = copy.deepcopy(self.eye).double()
        self.tied = nn.Linear(size, size, bias=False)
        self.tied.weight = self.eye.weight
        self.plain = {"steps": torch.arange(size * size) * 2}
        self.numbers = torch.full((size, size), 4.0).tolist()


class Random(nn.Module):
    def __init__(self, size=300):
        super().__init__()
        self.embedding = nn.Embedding(size, size, padding_idx=2)
        self.default, self.cut, self.orthogonal, self.scaled = (nn.Linear(size, size) for _ in range(4))
        nn.init.trunc_normal_(self.cut.weight, std=0.5, a=-1, b=1)
        nn.init.orthogonal_(self.orthogonal.weight)
        with torch.no_grad():
            self.scaled.weight.normal_(3, 1).div_(10)
        self.copied = copy.deepcopy(self.default)
        self.own = nn.Parameter(torch.randn(size, size, generator=torch.Generator().manual_seed(5)) * 2)


def values_of(make, seed=0):
    module, values = construct(make, seed)
    assert all(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
    return module, {name: value() for name, value in values.items()}


def test_constants_are_exact():
    table.cache_clear()
    module, values = values_of(Constants)
    assert torch.equal(table(300), table.__wrapped__(300))
    plain = Constants()
    for name, tensor in (*plain.named_parameters(), *plain.named_buffers()):
        torch.testing.assert_close(values[name], tensor, rtol=0, atol=0, msg=name)
    assert module.tied.weight is module.eye.weight
    assert module.state_dict().keys() == plain.state_dict().keys()
    assert torch.equal(module.plain["steps"], plain.plain["steps"])
    assert module.numbers == plain.numbers


def test_random_weights_have_the_constructors_distribution():
    state = torch.get_rng_state()
    (_, values), (_, again), (_, other) = values_of(Random), values_of(Random), values_of(Random, seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    levels = torch.tensor([0.01, 0.25, 0.5, 0.75, 0.99])
    torch.manual_seed(7)
    for name, expected in Random().state_dict().items():
        assert torch.equal(values[name], again[name])
        assert torch.equal(values[name], other[name]) == (name == "own")
        if expected.numel() >= deferred.LARGE:
            distance = values[name].quantile(levels) - expected.quantile(levels)
            assert distance.abs().max() < 0.06 * expected.std(), name
    assert values["cut.weight"].abs().max() <= 1
    assert not values["embedding.weight"][2].any()
    assert torch.equal(values["copied.weight"], values["default.weight"])
    torch.testing.assert_close(values["orthogonal.weight"] @ values["orthogonal.weight"].T, torch.eye(300))


def test_a_small_model_gets_the_very_values_of_its_seed():
    _, values = values_of(lambda: Random(16), seed=3)
    torch.manual_seed(3)
    torch.testing.assert_close(values, dict(Random(16).state_dict()), rtol=0, atol=0)


def test_the_seed_decides_what_numpy_and_python_draw():
    def make():
        model = nn.Module()
        model.register_buffer("drawn", torch.tensor([np.random.rand(), random.random()]), persistent=False)
        return model

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]

    before = states()
    first, again, other = (values_of(make, seed)[1]["drawn"] for seed in (0, 0, 2**32 + 1))
    assert torch.equal(first, again) and (first != other).all()
    assert states() == before


def test_a_large_model_takes_no_memory():
    process, resident = psutil.Process(), []

    def make():
        model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(32)))  # 2 GiB
        model.apply(lambda each: nn.init.normal_(each.weight) if isinstance(each, nn.Linear) else None)
        resident.append(process.memory_info().rss)
        return model

    construct(lambda: nn.Linear(512, 512), 0)
    before = process.memory_info().rss
    construct(make, 0)
    assert max(*resident, process.memory_info().rss) - before < 2**25


SOURCE = """
from torch import nn

class Net(nn.Module):
    parallel_plan = {"head": "vocabulary"}

    def __init__(self, width, vocab=300):
        super().__init__()
        self.embedding = nn.Embedding(vocab, 600 // width)
        self.head = nn.Linear(600 // width, vocab)

    def forward(self, tokens):
        return self.head(self.embedding(tokens))

def lazy():
    return nn.LazyLinear(3)

def nothing():
    return 3

def on_meta():
    model = Net(2)
    model.register_buffer("table", model.head.bias.detach().to("meta"), persistent=False)
    return model
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "own_net.py").write_text(SOURCE)
    return lambda target, **args: make_run(
        model={"_target_": target, "args": args}, search_path=[str(folder)]
    )


def test_a_class_beside_the_recipe(own):
    run = own("own_net.Net", width=2)
    built, out = model_from(run), torch.empty(100, 50)
    assert built.vocab_size == 300
    assert built.parallel_plan == {"head": "vocabulary"}
    built.fill("head.weight", (200, 10), out)
    assert torch.equal(out, materialize(run).head.weight[200:, 10:60])


@pytest.mark.parametrize(
    ("target", "args", "message"),
    [
        ("own_net.Net", {"width": 0}, r"own_net.py:9: ZeroDivisionError"),
        ("own_net.Net", {"widht": 2}, "widht.*Check model.args"),
        ("own_net.lazy", {}, "leaves weight without values"),
        ("own_net.nothing", {}, "must give an nn.Module"),
        ("transformers.LlamaForCausalLM", {"hiden_size": 8}, "Did you mean hidden_size"),
        ("transformers.AutoModelForCausalLM", {}, "model.args.model_type"),
    ],
)
def test_mistakes_are_named(own, target, args, message):
    with pytest.raises(InputError, match=message):
        model_from(own(target, **args))


def test_a_buffer_that_no_file_holds_needs_values(own, tmp_path):
    run = own("own_net.on_meta")
    with pytest.raises(InputError, match="leaves table without values"):
        model_from(replace(run, model=replace(run.model, pretrained=str(tmp_path))), weights=False)


@pytest.mark.parametrize(("name", "has_table"), [("GPT2LMHeadModel", True), ("LlamaForCausalLM", False)])
def test_a_sequence_must_fit_in_a_table_of_positions(own, name, has_table):
    shape = {"vocab_size": 255, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model_from(own(f"transformers.{name}", max_position_embeddings=256, **shape))
    refused = pytest.raises(InputError, match=r"only 255 positions.*Use train\.seq_len=255")
    with refused if has_table else nullcontext():
        model_from(own(f"transformers.{name}", max_position_embeddings=255, **shape))


def test_a_transformers_class_gets_its_own_initial_values(own):
    fields = {**SHAPE, "vocab_size": 4096, "initializer_range": 0.1, "tie_word_embeddings": True}
    model = materialize(own("transformers.Qwen2ForCausalLM", **fields))
    plain = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**fields))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.std().item() == pytest.approx(0.1, rel=0.02)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), rtol=0, atol=0)


def test_a_generator_that_the_constructor_makes_without_a_seed_follows_the_runs():
    def draw():
        return np.random.default_rng().random(), np.random.RandomState().rand(), random.Random().random()

    first, again, other = (construct(draw, seed)[0] for seed in (0, 0, 1))
    assert first == again and not set(first) & {*other, *draw()}
