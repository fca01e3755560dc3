"""A loss that the model returns is the one that the run trains on, or it is refused."""

import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers.modeling_outputs import CausalLMOutput

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.distributed.world import World
from hyperlaunch.errors import InputError
from hyperlaunch.tasks.build import build_task
from tests.layouts import Case, assert_matches, run_cases
from tests.zoo import Doing


class Returning(Doing):
    """As many models do, it gives its loss only if it gets labels."""

    def forward(self, tokens, labels=None):
        logits = self.head(self.embed(tokens))
        return logits if labels is None else self.what(logits, labels)


class Always(Doing):
    def forward(self, tokens):
        return self.what(self.head(self.embed(tokens)), tokens)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), **options)


def masked(logits, labels):
    mask = (labels > 0).float()
    logprobs = logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
    return logits, -(logprobs * mask).sum() / mask.sum().clamp(min=1)


def filled_in(logits, _):
    losses = torch.zeros(2)
    losses[0] = logits.square().mean()
    return logits, losses.sum()


COVERED = {
    "tuple": lambda logits, labels: (logits, entropy(logits, labels)),
    "shifted": lambda logits, labels: {"loss": entropy(logits[:, :-1], labels[:, 1:]), "logits": logits},
    "masked": masked,
    "no weight": lambda logits, labels: (logits, entropy(logits, labels) + 0 * logits.square().mean()),
    "a figure": lambda logits, _: {"logits": logits, "size": logits.detach().norm(), "aux": torch.zeros(())},
}
MORE = {
    "sum": lambda logits, labels: (logits, entropy(logits, labels) + 0.1 * logits.square().mean()),
    "smoothed": lambda logits, labels: (logits, entropy(logits, labels, label_smoothing=0.1)),
    "weighted": lambda logits, labels: (logits, entropy(logits, labels, weight=torch.arange(257.0))),
    "other head": lambda logits, labels: (logits, entropy(logits.tanh(), labels)),
    "dict": lambda logits, _: {"logits": logits, "kl": logits.square().mean()},
    "nested": lambda logits, _: SimpleNamespace(logits=logits, losses={"z": logits.square().mean(-1)}),
    "object": lambda logits, _: CausalLMOutput(logits=logits, loss=logits.square().mean()),
    "filled in": filled_in,
}


def step_with(case, *keys):
    objective = build_task(Job(compose(keys)).task).objective(case.length)
    return case.step(World.join("cpu", 60), objective=objective)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [Returning, Always])
@pytest.mark.parametrize("name", COVERED)
def test_the_models_own_cross_entropy_is_ours(name, make):
    case = Case(make=make, shape={"what": COVERED[name]}, rows=2)
    assert_matches(run_cases(World.join("cpu", 60), {"": case})[""], case.reference())


@pytest.mark.long
@pytest.mark.parametrize("make", [Returning, Always])
@pytest.mark.parametrize("name", MORE)
def test_any_other_loss_is_refused_until_the_user_leaves_it_out(name, make):
    case = Case(make=make, shape={"what": MORE[name]}, rows=2)
    with pytest.raises(InputError, match=r"test_returned_losses.py:\d+: .* would not train on it") as refusal:
        case.graph()
    step = step_with(case, re.search(r"\S+=null", str(refusal.value))[0])
    assert step(*case.feed(step)).loss.item() == pytest.approx(case.reference()[0], rel=1e-5)


def test_a_loss_that_is_returned_alone_is_read_too():
    Case(make=Returning, shape={"what": entropy}).graph()
    with pytest.raises(InputError, match="the model's loss is a loss other than"):
        Case(make=Returning, shape={"what": lambda *args: MORE["sum"](*args)[1]}).graph()


def test_a_sum_whose_further_term_has_its_weight_trains_on_both():
    def what(logits, labels):
        size = logits.square().mean()
        return {"logits": logits, "size": size, "loss": entropy(logits, labels) + 0.1 * size}

    case = Case(make=Always, shape={"what": what}, rows=4)
    step, size = step_with(case, "+objective.aux_losses.size=0.1"), case.model()(case.data()[0])["size"]
    assert step(*case.feed(step)).loss.item() == pytest.approx(
        case.reference()[0] + 0.1 * size.item(), rel=1e-5
    )
