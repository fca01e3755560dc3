"""The examples and the CPU recipe learn, on two ranks and through the launcher."""

from pathlib import Path

import pytest

from tests.pairwise import slow
from tests.train.runs import rows
from tests.train.test_fine_tuning import hyperlaunch

pytestmark = pytest.mark.ranks
KEYS = ("run.dir=run", "launch.device=cpu", "inductor.mode=none")


@pytest.mark.parametrize("name", [slow("reward_model"), "classifier"])
def test_an_example_learns(tmp_path, name):
    said = hyperlaunch(tmp_path, f"+recipe={Path(__file__).parents[2] / 'examples' / name}.yaml", *KEYS)
    assert "2 x cpu" in said and rows(tmp_path / "run", "eval")[-1]["eval_accuracy"] > 0.9


@pytest.mark.slow
def test_smollm2s_accuracy_on_held_out_pairs_rises(tmp_path):
    hyperlaunch(
        tmp_path,
        "+recipe=smollm2_135m_dpo",
        "launch.nproc_per_node=2",
        "eval.every=1",
        "train.steps=3",
        *KEYS,
    )
    first, *_, last = rows(tmp_path / "run", "eval")
    start = rows(tmp_path / "run")[0]
    assert (start["loss"], start["accuracy"]) == (pytest.approx(0.693147, rel=1e-5), 0)
    assert (
        last["eval_accuracy"] >= max(first["eval_accuracy"], 0.9) and last["eval_loss"] < first["eval_loss"]
    )
