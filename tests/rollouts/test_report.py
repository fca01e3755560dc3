import html
import io
import json
import re
from types import SimpleNamespace

import pytest

from hyperlaunch.cli.compare import main as compare
from hyperlaunch.config.schema.training import TrainConfig
from hyperlaunch.config.stored import from_plain, save_run
from hyperlaunch.data.run_length import RunLength
from hyperlaunch.report.display import Display
from hyperlaunch.report.metrics_log import MetricsLog
from hyperlaunch.rollouts.metrics import rollout_metrics
from hyperlaunch.rollouts.rollout import Rollout
from hyperlaunch.rollouts.store import RolloutStore

ODD = "<script>[bold]\x1b[2J\u202e\nstep 9/9"
STEP = {
    "loss": 0.0,
    "grad_norm": 1.0,
    "lr": 0.1,
    "step_s": 1.0,
    "real_tokens_per_s": 9.0,
    "peak_memory_bytes": 1,
}


def rollouts(step):
    """The first group's rewards are equal."""
    return [
        Rollout(
            group,
            group,
            [1],
            [2, 3],
            [-1, None],
            reward == 0,
            0,
            f"ask {group}",
            text,
            reward,
            {"a": reward, "b": 0.5},
        )
        for group, text, reward in [
            (0, "x", 0),
            (0, "y", 0),
            (1, "worst", 0),
            (1, f"best {step} {ODD}", step),
        ]
    ]


def write_run(folder, answers_every=2):
    """Returns what the terminal and a tracker got."""
    folder.mkdir()
    save_run(from_plain({"train": {"steps": 5}}), folder / "config.yaml")
    terminal, tables, store = io.StringIO(), [], RolloutStore(folder)
    tracker = SimpleNamespace(log=lambda row: None, log_texts=tables.append)
    with Display(terminal) as display:
        logs = MetricsLog(RunLength(TrainConfig(steps=5), 100), display, folder, [tracker], answers_every)
        for step in range(1, 6):
            store.write(step, rollouts(step))
            logs.record_step(
                {"step": step, "entropy": 2.0, "sampler_gap": 1e-6} | STEP | rollout_metrics(rollouts(step))
            )
        store.write(5, rollouts(8), held_out=True)
        measured = {f"eval_{name}": value for name, value in rollout_metrics(rollouts(8)).items()}
        logs.record_evaluation(5, measured | {"eval_loss": -2.0}, 1)
        row = {"step": 5, "prompt": "Hi", "completion": ODD, "is_cut_off": True}
        (folder / "answers.jsonl").write_text(json.dumps(row) + "\n")
        logs.record_answers(5, [row])
    return terminal.getvalue(), tables


def test_the_terminal_and_the_trackers_show_rewards_and_answers(tmp_path):
    printed, tables = write_run(tmp_path / "a")
    figures = "(a 1, b 0.5)  length 1.0  cut off 75%  entropy 2.000  sampler gap 1.0e-06"
    assert f"step 4/5  reward 1.0000  {figures}" in printed
    assert "step 5  eval reward 2.0000  (a 2, b 0.5)  length 1.0  cut off 75%\n" in printed
    assert (
        "Sampled answers at step 4:\n  prompt: ask 1\n"
        r"  answer (reward 4): best 4 <script>[bold]\x1b[2J\u202e\nstep 9/9"
        "\n  answer (reward 0, cut off): worst\nstep 5/5"
    ) in printed
    names = [*(("rollouts", step) for step in (1, 2, 4, 5)), ("eval_rollouts", 5), ("answers", 5)]
    assert [(table.name, table.step) for table in tables] == names
    assert [row["completion"] for row in tables[0].rows] == [f"best 1 {ODD}", "worst", "x"]
    assert [table.name for table in write_run(tmp_path / "b", answers_every=0)[1]] == ["answers"]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_compare_shows_them_and_its_page_opens_with_charts(tmp_path, capsys, is_damaged):
    write_run(tmp_path / "a")
    if is_damaged:
        (tmp_path / "a/rollouts/step-5.jsonl").write_text("{")
    capsys.readouterr()
    compare([str(tmp_path / "a"), "--html", str(tmp_path / "page.html")])
    printed, page = capsys.readouterr().out, (tmp_path / "page.html").read_text()
    assert re.search(r"reward +eval reward +best eval.*\n.* 1.2500 +2.0000 +2.0000 ", printed)
    assert re.search(r"reward of a +reward of b +length +cut off +entropy +sampler gap\n1 +1.25", printed)
    assert ("step-5.jsonl is damaged" in printed, "best 5" in page) == (is_damaged, not is_damaged)
    headings = re.findall(r"<h2>([^<]+)", page)
    assert headings[:3] == ["Reward", "Held-out reward", "Results"]
    assert {"Reward of a", "Reward of b", "Tokens of an answer", "Entropy"} < set(headings)
    assert html.escape("best 1 <script>[bold]\\x1b[2J\\u202e\nstep 9/9") in page
    assert not re.search("<script|\x1b|\u202e", page) and "\x1b" not in printed
