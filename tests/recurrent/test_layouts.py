"""Recurrent layers on real ranks, against one plain process that runs each document alone."""

import pytest

from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify
from tests.layouts import Case, assert_matches, run_cases
from tests.objectives.pair_files import random_pairs, run_of, save
from tests.pairwise import slow
from tests.ranks import on_ranks
from tests.recurrent.hybrids import OwnHybrid, save_hybrid
from tests.train.runs import rows
from tests.train.test_layouts import in_turn

pytestmark = pytest.mark.ranks
TP, CP = {"tp": {"size": 2}}, {"cp": {"size": 2}}
FULL = {"recompute": {"policy": "full"}}


def own(keys, length=150, packed=True, micro=2, **shape):
    return Case(keys, OwnHybrid, shape, {}, rows=4, micro=micro, length=length, packed=packed)


ON_TWO = {
    "tp, with one group": own(TP, length=36, groups=1),
    "cp, with a head and a token left over": own(CP | FULL, length=35, heads=3, groups=1),
    "fsdp": own({"recompute": {"policy": "selective"}, "fsdp": {"reshard_after_forward": True}}),
    "zero bubble": own({"pp": {"stages": 2, "schedule": "zero_bubble"}}, micro=1),
    "tp": own(TP | FULL, micro=1),
    "tp, with three groups": own(TP, heads=6, groups=3),
    "tp, which does not divide the heads": own(TP, heads=3, groups=3),
    "cp": own(CP, micro=1),
    "cp, unpacked": own(CP, packed=False, groups=1),
    "cp, on fewer tokens than the window": own(CP, length=4),
}
USUAL = list(ON_TWO)[:2]
ON_FOUR = {
    "tp x cp": own(TP | CP),
    "cp, with more ranks than groups": own({"cp": {"size": 4}}),
    "tp, with more ranks than groups": own({"tp": {"size": 4}}, length=148),
}


@pytest.mark.parametrize(
    ("size", "cases"),
    [
        (2, {name: ON_TWO[name] for name in USUAL}),
        slow(2, {name: case for name, case in ON_TWO.items() if name not in USUAL}),
        slow(4, ON_FOUR),
    ],
    ids=["two", "more on two", "four"],
)
def test_each_layout_gives_the_gradients_of_one_process(size, cases):
    outcomes = on_ranks(size, run_cases, cases)[0]
    for name, case in cases.items():
        try:
            assert_matches(outcomes[name], case.reference())
        except AssertionError as error:
            error.add_note(f"in the case {name}")
            raise


DPO = "objective=dpo objective.cross_entropy_weight=0.2"
TEXTS = "data.path={folder}/texts.jsonl"
RUNS = {
    "qwen3_5_text": [
        f"{DPO} cp.size=2 train.micro_batch_size=2",
        f"{DPO} tp.size=2 lora.rank=2 recompute.policy=full",
        f"{DPO} pp.stages=2 data.pack=false",
        f"{TEXTS} tp.size=2 lora.rank=2 model.quantize=nf4",
        f"{TEXTS} cp.size=2 optimizer=muon recompute.slice_tokens=32",
        f"{TEXTS} engine=eager recompute.policy=selective lora.rank=2",
    ],
    "qwen3_next": [f"{DPO} ep.size=2 lora.rank=2", f"{TEXTS} tp.size=2 precision=bf16"],
    "granitemoehybrid": [
        f"{DPO} cp.size=2 recompute.policy=selective",
        f"{TEXTS} tp.size=2 lora.rank=2 model.quantize=nf4",
        f"{DPO} engine=eager precision=bf16 lora.rank=2",
    ],
    "falcon_h1": [f"{DPO} tp.size=2 lora.rank=2", f"{TEXTS} cp.size=2 precision=fp16"],
    "mamba2": [f"{TEXTS} tp.size=2 optimizer=muon", f"{DPO} cp.size=2"],
    "zamba2": [f"{TEXTS} tp.size=2", f"{DPO} cp.size=2"],
    "olmo_hybrid": [f"{TEXTS} tp.size=2", f"{DPO} cp.size=2"],
    "lfm2": [
        f"{DPO} cp.size=2",
        f"{TEXTS} objective=distill objective.teacher={{folder}}/base lora.rank=2"
        " objective.cross_entropy_weight=0.5 tp.size=2",
    ],
}


def long_pairs(count):
    """Prompts and answers of up to 80 tokens, so that some cross a chunk's end."""
    return [{name: text * 5 for name, text in pair.items()} for pair in random_pairs(count)]


def run_on(folder, name, keys):
    model = f"model.pretrained={folder}/base data.tokenizer=bytes train.seq_len=256"
    return run_of(folder, name, model, keys.format(folder=folder))


@pytest.fixture
def folder(tmp_path):
    pairs = long_pairs(40)
    save(tmp_path / "pairs.jsonl", pairs)
    save(tmp_path / "texts.jsonl", [{"prompt": x["prompt"], "completion": x["chosen"]} for x in pairs])
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("family", RUNS)
def test_a_hybrid_passes_verify(folder, family):
    """Its reference runs the functions of transformers, on each document and each answer alone."""
    save_hybrid(family, folder / "base")
    jobs = [(verify, run_on(folder, "unused", keys)) for keys in RUNS[family]]
    for keys, said in zip(RUNS[family], on_ranks(2, in_turn, jobs)[0], strict=True):
        assert said.endswith("The layout computes what one process would.\n"), keys


@pytest.mark.slow
def test_a_hybrid_resumes_on_other_layouts(folder):
    save_hybrid("bamba", folder / "base")
    launches = [("whole", 3, ""), ("parts", 1, "tp.size=2"), ("parts", 2, "cp.size=2"), ("parts", 3, "")]
    jobs = [(train, run_on(folder, name, f"{TEXTS} train.steps={n} {axis}")) for name, n, axis in launches]
    on_ranks(2, in_turn, jobs)
    whole, parts = ([row["loss"] for row in rows(folder / name, "metrics")] for name in ("whole", "parts"))
    assert len(whole) == 3 and parts == pytest.approx(whole, rel=1e-5)
