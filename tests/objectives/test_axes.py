"""Each objective passes `verify` on every axis, and resumes on another layout."""

import pytest

from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify
from tests.models.hub_folders import save_random
from tests.objectives.pair_files import random_pairs, run_of, save
from tests.pairwise import USUAL_AXIS, slow
from tests.ranks import on_ranks
from tests.train.runs import rows
from tests.train.test_layouts import in_turn

pytestmark = pytest.mark.ranks
AXES = {"fsdp": "fsdp.reshard_after_forward=true", "pp": "pp.stages=2", "tp": "tp.size=2", "cp": "cp.size=2"}
OWN = "tests.objectives.own"
TEXTS, CHUNKS = "data.path={folder}/texts.jsonl", "loss.chunk_mb=0.03"
DISTILL = f"objective=distill objective.teacher={{folder}}/teacher {TEXTS} {CHUNKS}"
OBJECTIVES = {
    "smoothed": f"objective.z_loss=0.01 objective.label_smoothing=0.1 {TEXTS} {CHUNKS}",
    "dpo": f"objective=dpo objective.cross_entropy_weight=0.2 {CHUNKS}",
    "distill": f"{DISTILL} objective.temperature=2 objective.cross_entropy_weight=0.3",
    "own": f"objective._target_={OWN}.ranking model._target_={OWN}.Scorer data._target_={OWN}.Rankings",
}
FEATURES = {
    "smoothed": "a smoothed loss",
    "dpo": "dpo",
    "distill": "distillation",
    "own": "a custom objective",
}
VARIANTS = [
    "objective=dpo objective.loss=orpo lora.rank=2 cp.size=2 cp.mode=ring train.micro_batch_size=2",
    "objective=dpo model.pretrained={folder}/teacher cp.size=2 cp.mode=all_to_all recompute.policy=full",
    f"{DISTILL} objective.divergence=reverse tp.size=2",
    f"{DISTILL} pp.stages=2 pp.schedule=zero_bubble lora.rank=2 lora.dropout=0.1",
    f"objective._target_={OWN}.focal {TEXTS} tp.size=2",
    f"model._target_={OWN}.WithPenalty +objective.aux_losses.1=0.5 {TEXTS} cp.size=2",
]


@pytest.fixture
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objectives")
    save(
        folder / "texts.jsonl", [{"prompt": x["prompt"], "completion": x["chosen"]} for x in random_pairs(60)]
    )
    save_random(folder / "teacher", "mistral", sliding_window=8)
    return folder


def assert_verified(folder, layouts):
    jobs = [(verify, run_of(folder, "unused", keys.format(folder=folder))) for keys in layouts]
    for said in on_ranks(2, in_turn, jobs)[0]:
        assert said.endswith("The layout computes what one process would.\n")


@pytest.mark.parametrize("is_usual", [pytest.param(True, id="usual"), slow(False, id="others")])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_it_passes_verify_on_every_axis(folder, name, is_usual):
    axes = [keys for axis, keys in AXES.items() if (axis == USUAL_AXIS[FEATURES[name]]) == is_usual]
    assert_verified(folder, [f"{OBJECTIVES[name]} {keys}" for keys in axes])


@pytest.mark.slow
def test_variants_pass_verify(folder):
    assert_verified(folder, VARIANTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "axis"), [("smoothed", "cp"), ("dpo", "pp"), ("distill", "tp"), ("own", "pp")]
)
def test_it_resumes_on_another_layout(folder, name, axis):
    """The last batch of an epoch has padding, and the resume reads sequences that are new to the run."""
    keys = f"{OBJECTIVES[name].format(folder=folder)} data.eval_fraction=0.2 train.epochs=9 eval.per_epoch=0"

    def job(run, *more):
        return train, run_of(folder, f"{name}-{run}", keys, "optimizer.lr=0.003", *more)

    on_ranks(
        2,
        in_turn,
        [
            job("whole", "train.steps=7"),
            job("parts", "train.steps=2"),
            job("parts", "train.steps=7", AXES[axis]),
        ],
    )
    for file in ("metrics", "eval"):
        whole, parts = (rows(folder / f"{name}-{run}", file)[-1] for run in ("whole", "parts"))
        for field in whole.keys() - {"tokens_per_s", "real_tokens_per_s", "step_s", "peak_memory_bytes"}:
            assert parts[field] == pytest.approx(whole[field], rel=1e-4, abs=1e-5), field
        assert len(whole) > 4
