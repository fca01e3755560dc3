import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from hyperlaunch.distributed.world import World
from hyperlaunch.errors import InputError
from hyperlaunch.graph.capture.model_layout import find_blocks
from hyperlaunch.graph.lowering.dropout import dropout
from hyperlaunch.graph.lowering.random_bits import RandomBits
from hyperlaunch.models.deferred import construct
from tests.layouts import Case, assert_matches, run_cases, small_llama
from tests.zoo import Doing, HalfGradient, Mixing


def through_views(_, x):
    first = x[..., :4]
    x[:, 0] = 1.0
    x.transpose(0, 1)[2].mul_(3)
    x.narrow(-1, 0, 4).add_(x[..., 4:].clone())
    x.view(-1, 8)[:, 1].zero_()
    return x + first.sum(-1, keepdim=True)


def into_a_new_tensor(_, x):
    out = torch.zeros_like(x)
    out[..., ::2] = x[..., :4]
    out += x.tanh()
    return out.unsqueeze_(0).squeeze_(0)


def without_gradient(_, x):
    with torch.no_grad():
        size = x.abs()
        size[..., 0] += 1
    return x * size + x.detach().sin()


def no_op_without_gradient(model, x):
    with torch.no_grad():
        size = x.float().abs() + model.head.weight.to(x.dtype)[0] + HalfGradient.apply(x)
    return x * size


def checkpointed(model, x):
    return checkpoint(lambda y: y.tanh() * model.head.weight[0], x, use_reentrant=True)


def custom_backward(_, x):
    return HalfGradient.apply(x) if x.requires_grad and not x.detach().requires_grad else x


def backward_that_mutates(_, x):
    return (
        F.normalize(x, dim=-1)
        + F.group_norm(x.flatten(0, 1), 2).view_as(x)
        + x[..., [1, 1, 2, 3, 5, 7, 0, 0]]
    )


@pytest.mark.parametrize(
    "what",
    [
        through_views,
        into_a_new_tensor,
        without_gradient,
        no_op_without_gradient,
        checkpointed,
        custom_backward,
        backward_that_mutates,
    ],
)
def test_eager_code_keeps_its_meaning(what):
    case = Case(make=Doing, shape={"what": what})
    assert_matches(run_cases(World.join("cpu", 60), {"": case})[""], case.reference())


def hooked(_, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * 2)
    return x


def hooked_late(model, x):
    model.head.weight.register_post_accumulate_grad_hook(print)
    return x


def through_data(_, x):
    x.data = x.data.sign()
    return x


def behind_autograd(_, x):
    with torch.no_grad():
        x.clamp_(-1, 1)
    return x


def assigning(model, x):
    model.count = model.count + 1
    return x


@pytest.mark.parametrize(
    ("what", "message"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, r"test_capture.py:\d+: .* needs a tensor's values"),
        (lambda _, x: x * x[x > 0].mean(), r"test_capture.py:\d+: .* needs a tensor's values"),
        (lambda _, x: x @ x, r"test_capture.py:\d+: the model can't be captured: RuntimeError"),
        (lambda model, x: x + model.count.add_(1), r"test_capture.py:\d+: add_ changes count in place"),
        (assigning, "assigns to count"),
        (hooked, r"test_capture.py:\d+: a gradient hook"),
        (hooked_late, r"test_capture.py:\d+: a gradient hook"),
        (through_data, r"test_capture.py:\d+: assigning to .data"),
        (behind_autograd, r"test_capture.py:\d+: clamp_ changes a value behind autograd's back"),
        (lambda _, x: x[:, 0], r"returns shape \[2, 257\]"),
    ],
)
def test_what_cannot_be_captured_is_named(what, message):
    with pytest.raises(InputError, match=message):
        Case(make=Doing, shape={"what": what}).graph()


@pytest.mark.parametrize(
    "register",
    [
        lambda head: head.register_full_backward_hook(lambda *_: None),
        lambda head: head.weight.register_hook(lambda _: None),
        lambda head: head.weight.register_post_accumulate_grad_hook(lambda _: None),
    ],
)
def test_a_hook_that_the_constructor_registers_is_refused(register):
    def make():
        model = Doing(lambda _, x: x)
        register(model.head)
        return model

    for built in (make(), construct(make, seed=0)[0]):
        with pytest.raises(InputError, match=r"test_capture.py:\d+: head has a gradient hook"):
            Case(make=lambda model: model, shape={"model": built}).graph()


def test_a_stored_apply_keeps_its_backward_or_is_refused():
    stored = HalfGradient.apply
    case = Case(make=Doing, shape={"what": lambda _, x: stored(x)})
    if torch.__version__ >= "2.14":
        with pytest.raises(InputError, match="stored `apply`"):
            case.graph()
    else:
        assert_matches(run_cases(World.join("cpu", 60), {"": case})[""], case.reference())


def test_a_table_that_forward_caches_does_not_spoil_evaluation():
    def cached(model, x):
        if not hasattr(model, "table"):
            model.table = torch.arange(8, device=x.device) / 8
        return x * model.table

    case = Case(make=Doing, shape={"what": cached})
    step = case.step(World.join("cpu", 60))
    total, count = step.evaluate(*case.feed(step))
    assert (total / count).item() == pytest.approx(case.reference()[0], rel=1e-5)


@pytest.mark.long
def test_a_recurrent_layer_trains():
    def make():
        model = Doing(lambda model, x: model.lstm(x)[0])
        model.lstm = nn.LSTM(8, 8, batch_first=True)
        return model

    case = Case(make=make, length=4)
    assert_matches(run_cases(World.join("cpu", 60), {"": case})[""], case.reference())


def test_flex_attention_that_cannot_be_fused_is_refused():
    from torch.nn.attention.flex_attention import flex_attention

    def what(_, x):
        return flex_attention(*[x[:, None]] * 3, lambda score, b, h, q, k: score - score.mean())[:, 0]

    with pytest.raises(InputError, match=r"test_capture.py:\d+: this FlexAttention would run unfused"):
        Case(make=Doing, shape={"what": what}).graph()


def test_a_model_without_positions_cannot_pack_if_it_shifts_tokens():
    with pytest.raises(InputError, match=r"roll may mix .* takes no `positions`.* data.pack=false"):
        Case(make=Doing, shape={"what": lambda _, x: x.roll(1, 1)}, packed=True).graph()


@pytest.mark.parametrize("way", ["conv", "rotate", "zeros", "cumsum"])
def test_packing_refuses_a_model_that_would_mix_documents(way):
    with pytest.raises(InputError, match=r"zoo.py:\d+ .* would mix packed documents"):
        Case(make=Mixing, shape={"way": way}, packed=True).graph()


def test_repeated_blocks_are_found():
    assert list(find_blocks(small_llama())) == ["model.layers.0", "model.layers.1"]
    assert list(
        find_blocks(nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)))
    ) == ["1", "3"]
    assert not list(find_blocks(Doing(None)))


def test_dropout_drops_its_share_and_no_pattern():
    def mask(key, first_row=0):
        return dropout(
            torch.ones(4, 250, 100), 0.25, RandomBits(torch.tensor(key), first_row + torch.arange(4))
        )

    assert mask(7).mean() == pytest.approx(1, abs=0.01)
    assert (mask(7) == 0).float().mean() == pytest.approx(0.25, abs=0.005)
    for other in (mask(8), mask(7, 4), mask(7).roll(1)):
        assert torch.corrcoef(torch.stack([mask(7).flatten(), other.flatten()]))[0, 1].abs() < 0.015
    assert torch.equal(mask(7)[2:], mask(7, 2)[:2])
