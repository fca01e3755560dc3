"""Models with a head pass `verify` on every axis, and resume on another layout."""

import pytest

from hyperlaunch.config.job import Job
from hyperlaunch.train.resolve import resolve
from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify, verify_on_random_tokens
from tests.data.making import write_records
from tests.heads.bases import labelled, pairs, run_of, save_base
from tests.ranks import on_ranks
from tests.train.runs import rows
from tests.train.test_layouts import in_turn

pytestmark = [pytest.mark.ranks, pytest.mark.slow]
AXES = ("fsdp.reshard_after_forward=true", "pp.stages=2", "tp.size=2", "cp.size=2")
SMALL = "model.dim=32 model.num_layers=2 model.ffn_dim=48"


def prepare(folder, kind, family, **fields):
    write_records(folder / "data.jsonl", pairs(30) if kind == "reward" else labelled(40))
    if family:
        save_base(folder / "base", family, **fields)
    return f"objective={kind} {'' if family else SMALL}"


def assert_verified(folder, keys, layouts, entry=verify):
    jobs = [(entry, resolve(Job(run_of(folder, "unused", keys, layout)))) for layout in layouts]
    for said in on_ranks(2, in_turn, jobs)[0]:
        assert said.endswith("The layout computes what one process would.\n")


@pytest.mark.parametrize(
    ("kind", "family", "fields"),
    [
        ("reward", None, {}),
        ("classify", "bert", {}),
        ("reward", "modernbert", {"classifier_pooling": "mean"}),
    ],
)
def test_it_passes_verify_on_every_axis(tmp_path, kind, family, fields):
    """A mean over the tokens matters only to the axes that divide them."""
    assert_verified(tmp_path, prepare(tmp_path, kind, family, **fields), AXES[2:] if fields else AXES)


def test_an_encoder_with_dropout_passes_verify(tmp_path):
    keys = prepare(
        tmp_path, "classify", "distilbert", dropout=0.1, attention_dropout=0.1, seq_classif_dropout=0.2
    )
    assert_verified(
        tmp_path, keys, ["cp.size=2 cp.mode=ring", "tp.size=2 lora.rank=2 train.micro_batch_size=2"]
    )


@pytest.mark.parametrize("kind", ["classify", "reward"])
def test_a_scaled_down_mixture_passes_verify(tmp_path, kind):
    keys = f"{prepare(tmp_path, kind, None)} model.num_experts=4"
    assert_verified(tmp_path, keys, ["ep.size=2"], verify_on_random_tokens)


@pytest.mark.parametrize(("kind", "family", "axis"), [("classify", "bert", 2), ("reward", "llama", 1)])
def test_a_new_head_is_the_same_on_every_layout_and_resumes_on_another(tmp_path, kind, family, axis):
    keys = f"{prepare(tmp_path, kind, family)} data.eval_fraction=0.2 optimizer.lr=0.001"

    def job(name, *more):
        return train, resolve(Job(run_of(tmp_path, name, keys, *more)))

    jobs = [job("whole", "train.steps=4"), job("parts", AXES[axis]), job("parts", "train.steps=4", AXES[3])]
    on_ranks(2, in_turn, jobs)
    for file, fields in (("metrics", ("loss", "accuracy")), ("eval", ("eval_loss", "eval_accuracy"))):
        whole, parts = (rows(tmp_path / name, file)[-1] for name in ("whole", "parts"))
        assert [parts[x] for x in fields] == pytest.approx([whole[x] for x in fields], rel=1e-4)
