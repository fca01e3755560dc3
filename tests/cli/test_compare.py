import json
import math
import re
import shutil
from pathlib import Path

import pytest

from hyperlaunch.config.stored import from_plain, save_run
from hyperlaunch.report.comparison import compare
from hyperlaunch.report.results import RunResults
from hyperlaunch.run_folder.lock import lock_folder

RELEASED = Path(__file__).parents[1] / "samples/0.1.0/run"


def write_run(name, losses, evaluations=(), data_id=1, **sections):
    Path(name).mkdir(parents=True)
    save_run(from_plain({"train": {"steps": 4}} | sections), f"{name}/config.yaml")
    rows = {
        "metrics": [
            {"step": step, "loss": loss, "tokens_per_s": 1000 * step, "step_s": 30}
            for step, loss in enumerate(losses, start=1)
        ],
        "eval": [{"step": step, "eval_loss": loss, "eval_data_id": data_id} for step, loss in evaluations],
    }
    for file, lines in rows.items():
        Path(f"{name}/{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in lines))


def tables(printed):
    """The table of results and that of the keys, as rows of cells."""
    return [[re.split(r"\s{2,}", row) for row in part.splitlines()] for part in printed.split("\n\n")[:2]]


def test_results_keys_and_curves(call):
    write_run("sweep/a", [4, 3, 2, 1], [(2, 2.5), (4, 2.75)], optimizer={"lr": 0.1})
    write_run("sweep/b", [4, 4, 4], optimizer={"lr": 0.2}, hardware={})
    printed = call("compare", "sweep/a", "sweep/b")
    results, keys = tables(printed)
    assert results == [
        ["run", "folder", "state", "steps", "loss", "eval loss", "best eval", "at step", "tokens/s", "time"],
        ["1", "a", "done", "4", "1.0000", "2.7500", "2.5000", "2", "2,500", "0:02:00"],
        ["2", "b", "stopped", "3", "4.0000", "-", "-", "-", "2,000", "0:01:30"],
    ]
    assert keys[:3] == [
        ["key", "run 1", "run 2"],
        ["optimizer.lr", "0.1", "0.2"],
        ["hardware.name", "null", "cpu"],
    ]
    top, *_, bottom = [line for line in printed.split("\n\n")[2].splitlines() if "|" in line]
    assert re.fullmatch(r"4 \| +2{30,}", top) and re.fullmatch(r"1 \| {60,}1+", bottom)
    assert call("compare", "sweep") == printed


def test_a_baseline_with_no_steps_shows_its_reward_and_no_loss(call):
    write_run("base", [])
    Path("base/eval.jsonl").write_text('{"step": 0, "eval_loss": -0.25, "eval_reward": 0.25}\n')
    printed = call("compare", "base")
    row = dict(zip(*tables(printed)[0], strict=True))
    assert (row["eval reward"], row["best eval"]) == ("0.2500", "0.2500") and "loss" not in printed


def test_folders_that_share_only_the_root_keep_it():
    folders = ["/shared/runs/a", "/scratch/b"]
    assert list(compare([RunResults(Path(folder)) for folder in folders]).names.values()) == folders


def test_a_run_of_the_first_release_differs_only_in_what_it_set(call):
    shutil.copytree(RELEASED, "old")
    shutil.copytree(RELEASED, "new")
    Path("new/config.yaml").write_text(
        call("+recipe=old/config.yaml", "run.seed=9", "--cfg") + "format_version: 1"
    )
    results, keys = tables(call("compare", "old", "new"))
    assert results[1][3:6] == ["3", "2.8928", "2.7963"]
    assert [row[0] for row in keys] == ["key", "run.seed"]


def test_running_and_broken_runs_are_shown_as_far_as_they_go(call):
    write_run("live", [3, 2], [(2, 2)])
    write_run("diverged", [3, 1e30, None], [(2, None)], data_id=2)
    write_run("torn", [3, 2, 1, 0.5])
    write_run("new", [])
    with Path("live/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    Path("torn/config.yaml").write_text("train: [")
    Path("torn/.lock").write_text("process 1 on a machine that is gone")
    Path("torn/metrics.jsonl").write_bytes(b"\0\xff\n[]\n" + Path("torn/metrics.jsonl").read_bytes())
    with lock_folder(Path("live").absolute()):
        printed = call("compare", "live", "diverged", "torn", "new", "--html", "page.html")
    assert [row[2:5] for row in tables(printed)[0][1:]] == [
        ["running", "2", "2.0000"],
        ["diverged", "3", "nan"],
        ["unknown", "4", "0.5000"],
        ["no steps", "0", "-"],
    ]
    notes = printed.split("\n\n")[-1].splitlines()
    assert len(notes) == 3 and "torn/config.yaml:1" in notes[0] and "torn/metrics.jsonl:1" in notes[1]
    assert "evaluated on different data" in notes[2] and "Training loss (cut at 6)" in printed


def test_the_page_stands_alone_and_keeps_text_as_text(call):
    name = "<script>[red]é"
    write_run(name, [math.exp(-step / 500) for step in range(5000)], log={"wandb_project": "<b>&"})
    write_run("other", [1, 0.5], [(2, 0.7)])
    assert name in call("compare", name, "other", "--html", "pages/runs.html")
    page = Path("pages/runs.html").read_text()
    assert "&lt;script&gt;[red]é" in page and "&lt;b&gt;&amp;" in page
    assert not re.search(r"<script|<b>|https?:|src=|url\(", page)
    long_curve, short_curve = re.findall(r'points="(.*?) "', page)[:2]
    assert len(long_curve.split()) <= 400 and short_curve == "0.02,0.0 0.04,50.0"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["a", "b"], "b is not a run folder: there is no such folder"),
        (["a", "--html", "a/metrics.jsonl"], "would replace a file that is no page"),
        ([], "RUN_DIR"),
    ],
)
def test_a_mistake_is_refused(args, message, call):
    write_run("a", [1])
    assert message in call("compare", *args, status=2)
