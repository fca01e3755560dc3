import json
from pathlib import Path

import pytest

from hyperlaunch.errors import InputError


@pytest.fixture
def launched(monkeypatch):
    """Stands in for the ranks: a run logs its rate as its loss, and ends with its seed as its status."""
    runs = []

    def launch(job, entry, preflight):
        run = job.recipe
        runs.append(run)
        if run.run.seed == 2:
            raise InputError("too large")
        Path(run.run.dir).mkdir(parents=True, exist_ok=True)
        row = {"step": 5, "loss": run.optimizer.lr, "tokens_per_s": 1234.0}
        Path(run.run.dir, "metrics.jsonl").write_text(json.dumps(row) + '\n{"step": 6, "lo')
        return run.run.seed

    monkeypatch.setattr("hyperlaunch.launch.start.launch", launch)
    return runs


def table(text):
    return [line.split() for line in text.partition("\n\n")[2].splitlines()[1:]]


def test_every_combination_gets_a_folder_and_a_row(call, launched):
    rows = table(call("optimizer.lr=0.1,0.2", "-m", "+model=tiny,shift", "run.dir=a,b"))
    assert [(run.optimizer.lr, run.model.kind) for run in launched] == [
        *((0.1, "llama"), (0.1, "shift"), (0.2, "llama"), (0.2, "shift"))
    ]
    assert rows[2] == ["0.2", "tiny", "done", "5", "0.2000", "-", "1,234", "a,b/optimizer.lr=0.2,model=tiny"]


def test_values_that_are_no_folder_names_stay_apart_in_one_new_folder(call, launched, tmp_path):
    call("-m", "log.wandb_project=../a,..:a,..:a")
    first, second = (Path(run.run.dir) for run in launched)
    assert first != second and first.parent == second.parent and first.parent.parent == tmp_path / "runs"


def test_a_failure_does_not_stop_the_sweep_but_a_signal_does(call, launched):
    text = call("-m", "run.seed=1,2,0,143,3", status=143)
    assert [row[1] for row in table(text)] == ["failed", "refused", "done", "stopped", "not"]
    assert "too large" in text
    call("-m", "run.seed=1,0", status=1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+recipe=tiny", "pp.stages=2,3"], "With pp.stages=3: "),
        (["run.seed=1,2", "run.seed=3"], "swept and also set"),
        ([f"{key}={','.join(map(str, range(17)))}" for key in ("run.seed", "train.steps")], "limit is 256"),
    ],
)
def test_a_bad_sweep_is_refused_before_its_first_run(overrides, message, call, launched):
    assert message in call("-m", *overrides, status=2)
    assert launched == []
