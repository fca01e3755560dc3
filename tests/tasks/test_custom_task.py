"""A task that reads its own kind of record."""

import csv
import json
from pathlib import Path

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.errors import InputError
from hyperlaunch.train.trainer import train
from tests.train.runs import column, rows, run_here

EXAMPLES = Path(__file__).parents[2] / "examples"
RECORDS = list(csv.DictReader((EXAMPLES / "ratings.csv").read_text().splitlines()))


def go(folder, *keys):
    recipe = f"+recipe={EXAMPLES / 'rating_task.yaml'}"
    return run_here(train, compose([recipe, f"run.dir={folder}", "inductor.mode=none", *keys]))


def saved(file, records):
    file.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return f"data.path={file}"


@pytest.mark.long
def test_the_example_learns_on_both_engines_and_from_any_format(tmp_path):
    said = go(tmp_path / "eager", "engine=eager")
    assert "ratings.csv: 48 samples, and 12 to evaluate on" in said
    errors = [row["eval_distance"] for row in rows(tmp_path / "eager", "eval")]
    assert errors[-1] < errors[0] / 2
    go(tmp_path / "graph", saved(tmp_path / "ratings.jsonl", RECORDS), "train.steps=3")
    assert column(tmp_path / "graph") == pytest.approx(column(tmp_path / "eager")[:3], rel=1e-4)


@pytest.mark.long
def test_a_resume_notices_any_record_that_has_changed(tmp_path):
    keys = "engine=eager", f"data.eval_path={EXAMPLES / 'ratings.csv'}"
    go(tmp_path / "run", *keys, saved(tmp_path / "a.jsonl", RECORDS), "train.steps=1")
    assert "Resuming" in go(tmp_path / "run", *keys, saved(tmp_path / "b.jsonl", RECORDS), "train.steps=2")
    edited = [*RECORDS[:9], {"text": "other", "rating": 0.4}, *RECORDS[10:]]
    with pytest.raises(InputError, match="the training data differs"):
        go(tmp_path / "run", *keys, saved(tmp_path / "b.jsonl", edited), "train.steps=3")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a", "ratings": 1}, r"bad\.jsonl:3: Rating needs the field rating.*Did you mean ratings"),
        ({"text": "a", "rating": "high"}, r"bad\.jsonl:3: .*rating_task\.py:\d+: ValueError"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(tmp_path, record, message):
    with pytest.raises(InputError, match=message):
        go(tmp_path / "run", "engine=eager", saved(tmp_path / "bad.jsonl", [*RECORDS[:2], record]))
