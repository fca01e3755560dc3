"""A model packs only if no value crosses from one document to another."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hyperlaunch.compat import TorchDispatchMode
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.distributed.world import World
from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis.document_leaks import CannotPack
from hyperlaunch.graph.sharding.mixing import confine_to_documents
from hyperlaunch.tasks.build import model_of
from tests.layouts import Case, assert_matches, run_cases
from tests.pairwise import slow
from tests.zoo import HalfGradient, Noisy


class WithPositions(nn.Module):
    def __init__(self, what):
        super().__init__()
        self.embed, self.head, self.what = nn.Embedding(257, 8), nn.Linear(8, 257), what
        self.gate = nn.Parameter(torch.zeros(8))
        self.register_buffer("causal", torch.ones(16, 16, dtype=torch.bool).tril())

    def forward(self, tokens, positions=None):
        if positions is None:
            positions = torch.arange(tokens.shape[1]).expand(tokens.shape)
        x = self.embed(tokens)
        x = x + (positions == 0)[..., None]  # a boolean of the positions, which masks nothing
        return self.head(x + self.gate * self.what(self, x, positions))


def shifted(x, by):
    return F.pad(x, (0, 0, by, 0))[:, :-by]


def scores(model, x, visible):
    causal = model.causal[: x.shape[1], : x.shape[1]]
    return (x @ x.transpose(1, 2)).masked_fill(~(visible & causal), -torch.inf).softmax(-1) @ x


def since_the_start(positions):
    places = torch.arange(positions.shape[1])
    return places >= (places - positions)[..., None]


def sum_in_document(_, x, positions):
    before = shifted(x.cumsum(1), 1)
    starts = (torch.arange(x.shape[1]) - positions)[..., None].expand_as(x)
    return x.cumsum(1) - before.gather(1, starts)


MASKED = {
    "shift": lambda _, x, positions: shifted(x, 2) * (positions >= 2)[..., None],
    "shift without a boolean": lambda _, x, positions: shifted(x, 1) * positions.clamp(max=1)[..., None],
    "scores": lambda model, x, positions: scores(model, x, since_the_start(positions)),
    "scores that the pass confines": lambda model, x, positions: scores(model, x, positions[:, None] >= 0),
    "relu, then a mask": lambda _, x, positions: shifted(x, 1).relu() * (positions >= 1)[..., None],
    "a mask, then a comparison": lambda _, x, positions: (
        x * (shifted(x, 1) * (positions >= 1)[..., None] > 0)
    ),
    "running sum": sum_in_document,
    "autograd.Function": lambda _, x, positions: HalfGradient.apply(x),
}
LEAKING = {
    "shift": lambda _, x, positions: shifted(x, 1),
    "shift with too short a mask": lambda _, x, positions: shifted(x, 2) * (positions >= 1)[..., None],
    "scores without softmax": lambda _, x, positions: torch.einsum("btd,bsd,bse->bte", x, x, x),
    "faint mean": lambda _, x, positions: 1e-5 * x.mean(1, keepdim=True),
    "a capacity that is seldom reached": lambda _, x, positions: x * ((x > 0).cumsum(1) <= 15),
    "a rare value": lambda _, x, positions: shifted(x, 1) * (x > 50),
    "a rare value anywhere": lambda _, x, positions: x * (x > 50).any(1, keepdim=True),
    "a clamp": lambda _, x, positions: x / x.amax(1, keepdim=True).clamp(min=50),
    "a gate that is shut": lambda model, x, positions: shifted(x, 1) * (model.gate - 2).relu(),
    "only the gradient": lambda _, x, positions: x + shifted(x, 1) - shifted(x, 1).detach(),
    "first token": lambda _, x, positions: x[:, :1],
    "next token": lambda _, x, positions: x[:, torch.arange(1, 17).clamp(max=15)],
    "fft": lambda _, x, positions: torch.fft.fft(x, dim=1).real,
    "pooling": lambda _, x, positions: F.avg_pool1d(x.transpose(1, 2), 3, 1, 1).transpose(1, 2),
    "group_norm": lambda _, x, positions: F.group_norm(x.transpose(1, 2), 2).transpose(1, 2),
    "transposed": lambda _, x, positions: x.transpose(1, 2).reshape(x.shape),
}


@pytest.mark.long
@pytest.mark.parametrize("name", MASKED)
def test_a_model_that_keeps_documents_apart_trains(name):
    case = Case(make=WithPositions, shape={"what": MASKED[name]}, rows=2, packed=True)
    assert_matches(run_cases(World.join("cpu", 60), {"": case})[""], case.reference())


@pytest.mark.parametrize("name", LEAKING)
def test_a_model_that_does_not_is_refused(name):
    with pytest.raises(InputError, match=r"test_pack_documents.py:\d+: \w+ would mix packed documents"):
        Case(make=WithPositions, shape={"what": LEAKING[name]}, packed=True).graph(until="pack_documents")


def test_a_model_that_cannot_be_tried_is_refused():
    def what(_, x, positions):
        return x[torch.arange(len(x))[:, None], positions + 100]

    with pytest.raises(InputError, match=r"may mix packed documents, .* index fails on made-up values"):
        Case(make=WithPositions, shape={"what": what}, packed=True).graph(until="pack_documents")


def test_a_model_that_takes_one_rows_positions_for_all_cannot_pack():
    shape = {"what": lambda _, x, positions: x * positions[0, :, None]}
    with pytest.raises(
        CannotPack, match=r"test_pack_documents.py:\d+: select takes the positions of one row"
    ):
        Case(make=WithPositions, shape=shape, packed=True).graph()


def of_transformers(family):
    sizes = {"vocab_size": 257, "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1}
    args = [f"+model.args.{name}={size}" for name, size in {"model_type": family, **sizes}.items()]
    keys = ["model._target_=transformers.AutoModelForCausalLM", "train.seq_len=16", *args]
    with torch.device("cpu"):
        return model_of(Job(compose(keys))).module


@pytest.mark.long
@pytest.mark.parametrize(
    "make", [Case().make, slow(Noisy), lambda: of_transformers("gpt2"), lambda: of_transformers("llama")]
)
def test_usual_models_need_no_test_run(make):
    assert confine_to_documents(Case(make=make, packed=True).graph(until="check_regions")) == []


class Large(nn.Module):
    """One block as wide as the 70B's, between its embedding and its output layer."""

    def __init__(self, what):
        super().__init__()
        self.embed, self.head, self.what = nn.Embedding(128256, 8192), nn.Linear(8192, 128256), what
        self.up, self.down = nn.Linear(8192, 28672), nn.Parameter(torch.empty(8192, 28672))

    def forward(self, tokens, positions):
        x = self.embed(tokens)
        x = x + self.up(self.what(self, x, positions)).relu() @ self.down.T
        return 30 * (self.head(x) / 30).tanh()


class LargestRealTensor(TorchDispatchMode):
    num_bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta:
            self.num_bytes = max(self.num_bytes, result.nbytes)
        return result


def large(what):
    case = Case(make=Large, shape={"what": what}, rows=1, micro=1, length=8192, packed=True)
    return case.graph(until="pack_documents")


@pytest.mark.slow
def test_a_large_model_is_tried_without_its_weights():
    with LargestRealTensor() as largest:
        large(MASKED["shift"])
    assert 2**20 < largest.num_bytes <= 2**27


@pytest.mark.long
@pytest.mark.parametrize(
    ("what", "message"),
    [
        (LEAKING["shift with too short a mask"], "would mix packed documents"),
        (lambda _, x, positions: x.roll(1024, 1), "would mix packed documents"),
        (lambda _, x, positions: shifted(x, 1000), "too large to run .* pad reaches too far"),
        (lambda _, x, positions: shifted(x, 1) if x.shape[1] > 4096 else x, "it runs other ops"),
        (lambda model, x, positions: shifted(x, 1) * model.down.mean(), "too large to make up"),
    ],
)
def test_a_shorter_test_run_hides_no_leak_of_a_large_model(what, message):
    with pytest.raises(InputError, match=message):
        large(what)
