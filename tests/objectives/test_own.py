"""An objective of the user's is exact or refused, and a data set of theirs is checked."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hyperlaunch import PassConfig, Term, parallelize, takes, token_logprobs
from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.graph.capture.forward import capture
from hyperlaunch.graph.ir.step import tensors, value
from hyperlaunch.graph.lowering.attention.formula_ops import FLEX
from hyperlaunch.passes.order import PassPipeline
from hyperlaunch.plan.estimate import make_plan, target_of
from hyperlaunch.plan.machine import machine_for
from hyperlaunch.tasks.build import build_task, model_of
from hyperlaunch.train.trainer import train
from tests.layouts import Case
from tests.models.hub_folders import save_random
from tests.objectives.pair_files import run_of, save
from tests.pairwise import slow
from tests.train.runs import rows, run_here

OWN = "tests.objectives.own"
RANKING = f"objective._target_={OWN}.ranking model._target_={OWN}.Scorer data._target_={OWN}.Rankings"


def step_for(term, micro_batch_size):
    @takes(x=(torch.float32, 5), labels=torch.int64)
    def objective(model, batch):
        return {"error": term(model(batch["x"]), batch["labels"])}

    torch.manual_seed(0)
    model, config = nn.Linear(5, 4), PassConfig(inductor={"mode": "none"})
    sizes = {"global_batch_size": 6, "micro_batch_size": micro_batch_size}
    return model, parallelize(model, config, objective=objective, device="cpu", **sizes)


EXACT = {
    "rows": lambda y, labels: Term(F.cross_entropy(y, labels, reduction="none"), "labels"),
    "mean": lambda y, labels: Term(y.square().mean()),
    "sum": lambda y, labels: Term(y.square().sum(), "labels", 0.5),
    "picked": lambda y, labels: Term(y.log_softmax(1)[torch.arange(len(y)), labels]),
    "merged": lambda y, labels: Term(y.flatten().exp().view(-1, 4)),
}


def assigned(y, labels):
    out = torch.zeros_like(y)
    out[:, :2] = (y - y.mean())[:, :2]
    return Term(out)


DEPENDENT = {
    "assigned": assigned,
    "weighted": lambda y, labels: Term(y.square(), weight=1 / len(y)),
    "reduced": lambda y, labels: Term(F.cross_entropy(y, labels)),
    "mean of a mean": lambda y, labels: Term(y.mean(0).square().mean()),
    "centred": lambda y, labels: Term(y - y.mean(0)),
    "contrastive": lambda y, labels: Term((y @ y.T).logsumexp(1)),
    "softmax": lambda y, labels: Term(y.softmax(0)),
    "neighbour": lambda y, labels: Term(y * y.roll(1, 0)),
    "first": lambda y, labels: Term(y * y[0]),
    "looked up": lambda y, labels: Term(y[labels * 0]),
    "divided": lambda y, labels: Term(y / len(y)),
    "numbered": lambda y, labels: Term(y * torch.arange(len(y))[:, None]),
    "counted": lambda y, labels: Term(y / (labels >= 0).sum()),
    "dealt anew": lambda y, labels: Term(y.T.reshape(-1, 4) * y),
    "normalized": lambda y, labels: Term(
        F.batch_norm(y[..., None].expand(-1, -1, 2), None, None, training=True)
    ),
    "looped": lambda y, labels: Term(torch.stack([row * place for place, row in enumerate(y)])),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_term_is_that_of_the_global_batch(name):
    model, step = step_for(EXACT[name], micro_batch_size=2)
    x, labels = torch.randn(6, 5), torch.randint(4, (6,))
    result, term = step({"x": x, "labels": labels}), EXACT[name](model(x), labels)
    mean = term.values.sum() / 6 if term.count else term.values.mean()
    (term.weight * mean).backward()
    torch.testing.assert_close((result.loss, result.terms["error"].float()), (term.weight * mean, mean))
    torch.testing.assert_close(step.gradients()["weight"], model.weight.grad)


@pytest.mark.parametrize("micro_batch_size", [1, 3])
@pytest.mark.parametrize("name", DEPENDENT)
def test_one_that_would_depend_on_the_micro_batch_is_refused_with_its_line(name, micro_batch_size):
    with pytest.raises(InputError, match=r"test_own.py:\d+.*depends? on .*the layout"):
        step_for(DEPENDENT[name], micro_batch_size)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (lambda y, labels: y, "is no Term"),
        (lambda y, labels: Term(y, "x"), r"Name one of the batch's tensors of integers \(labels"),
        (lambda y, labels: Term(y, labels.sum()), "must be known before the step runs"),
        (lambda y, labels: Term(y, weight=0), "No trainable parameter affects the loss"),
    ],
)
def test_a_malformed_term_is_refused(term, message):
    with pytest.raises(InputError, match=message):
        step_for(term, 2)


def test_a_label_beyond_the_logits_gives_no_finite_loss():
    _, step = step_for(lambda y, labels: Term(-token_logprobs(y, labels)), 2)
    for highest, is_finite in ((3, True), (4, False)):
        labels = torch.arange(6).clamp(max=highest).to(torch.uint16)
        assert step({"x": torch.randn(6, 5), "labels": labels}).loss.isfinite() == is_finite


@pytest.mark.long
def test_positions_that_an_objective_reads_or_hands_on_are_those_of_the_batch():
    def objective(model, batch):
        logits = model.lm_head(model.model(batch["tokens"], batch["positions"] if hands_on else None))
        labels = batch["labels"].where(batch["positions"] >= 2, -100)
        return {"late": Term(-token_logprobs(logits, labels))}

    case = Case(rows=4, packed=True)
    tokens, labels, positions = case.data()
    case.data = lambda: (tokens, labels.where(positions >= 2, -100), positions)
    expected = case.reference()[0] * (case.data()[1] >= 0).sum() / labels.numel()
    for hands_on in (True, False):  # noqa: B007
        sizes = {"global_batch_size": 4, "micro_batch_size": 2, "seq_len": 16, "packed": True}
        step = parallelize(case.model(), case.config, objective=objective, device="cpu", **sizes)
        assert step(tokens, labels, positions).loss.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            f"{RANKING} train.seq_len=32",
            r"takes tokens as torch.int64\[2, 32\] .* gives tokens int64\[2, 64\]",
        ),
        (f"objective._target_={OWN}.lengths data._target_={OWN}.Rankings model.vocab_size=9", "from 0 to 8"),
        (f"{RANKING} +data.args.size=0", "without samples"),
        (f"{RANKING} +data.args.typo=0", "unexpected keyword argument 'typo'"),
        (f"{RANKING} +objective.args.typo=0", "unexpected keyword argument 'typo'"),
        (f"{RANKING} data.tokenizer=bytes", "data.tokenizer has no effect with data._target_"),
        (f"{RANKING} objective.z_loss=1", "no effect with objective._target_"),
        ("objective.beta=1", "no effect with objective=next_token. Remove it, or use objective=dpo"),
        ("objective=dpo objective.margin=1", "no effect with objective.loss=sigmoid"),
        ("objective=dpo +objective.aux_losses.aux=1", "Llama.forward returns no such tensor"),
        ("objective=distill", "needs objective.teacher"),
        (
            "objective=distill objective.teacher=./nowhere",
            "objective.teacher=.*nowhere: there is no such folder",
        ),
        ("", r"pairs.jsonl:1: .* Use objective=dpo"),
    ],
)
def test_keys_that_cannot_work_are_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        run_here(train, run_of(tmp_path, "run", keys))


@pytest.mark.long
@pytest.mark.parametrize(
    "keys",
    [
        "objective=dpo",
        slow("objective.z_loss=1"),
        slow("objective=distill objective.teacher={folder} tp.size=2"),
        slow(f"objective._target_={OWN}.focal"),
    ],
)
def test_a_gpu_holds_neither_all_logits_nor_a_mask_and_plan_costs_every_op(tmp_path, keys):
    save_random(tmp_path)
    keys = f"{keys.format(folder=tmp_path)} hardware=h100 launch.nproc_per_node=2 loss.chunk_mb=0.1"
    run = run_of(tmp_path, "run", keys, "train.seq_len=200 inductor.mode=regional")
    job = Job(run)
    model, machine, batch = model_of(job, weights=False), machine_for(job), run.batch_shape(packed=True)
    assert make_plan(job, model, batch, machine).uncosted_ops == []
    step = capture(model.module, target_of(job, batch, machine), model.objective)
    passes = PassPipeline.from_config(run.pass_config, model.parallel_plan).passes
    PassPipeline([each for each in passes if each.name != "regional_inductor"]).run(step)
    for x in (x for node in step.nodes() for x in tensors(value(node))):
        assert not (200 in x.shape[:-1] and x.shape[-1] in (129, 192, 200, 257, 320))
    assert any(node.target is FLEX[0] for node in step.nodes()) == ("dpo" in keys)


def test_a_field_that_is_no_tensor_leaves_the_fingerprint_alone(tmp_path):
    job = Job(run_of(tmp_path, "run", f"data._target_={OWN}.with_remarks"))
    first, second = (build_task(job.task).load_data(job.data, None, None) for _ in range(2))
    assert first.fingerprint == second.fingerprint


@pytest.mark.long
def test_a_loss_that_the_model_returns_is_logged_beside_the_cross_entropy(tmp_path):
    texts = save(tmp_path / "texts.jsonl", [{"text": "Hello"}])
    keys = f"model._target_={OWN}.WithPenalty +objective.aux_losses.1=0.5 data.path={texts} train.steps=1"
    run_here(train, run_of(tmp_path, "run", keys))
    (row,) = rows(tmp_path / "run")
    assert row["aux_1"] > 0 and row["loss"] == pytest.approx(row["cross_entropy"] + 0.5 * row["aux_1"])
