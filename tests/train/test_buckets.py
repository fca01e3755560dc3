"""Runs whose folder is a URL, in this process. tests/launch/test_buckets.py starts real ranks."""

import io
import json
import signal

import pytest
import torch
from safetensors.torch import load_file

from hyperlaunch.cli.main import main
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.stored import run_to_evaluate
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.machine.outages import PATIENCE_VARIABLE
from hyperlaunch.machine.scratch import new_scratch_folder
from hyperlaunch.machine.urls import Url
from hyperlaunch.run_folder.working_copy import WorkingCopy
from hyperlaunch.train.evaluate import evaluate_run
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.trainer import train
from tests.bucket_server import SECRET_KEY
from tests.launch.launchers import ROOT, SMALL_TRAINING
from tests.run_folder.saving import SHARD, alone
from tests.train.runs import column, run_here, small_overrides, token_file

EXAMPLES = ROOT / "examples"

pytestmark = [pytest.mark.usefixtures("eager"), pytest.mark.long]


@pytest.fixture
def in_bucket(bucket, tmp_path):
    """The recipe of `go`, with its folder in the bucket."""

    def run(name, *overrides):
        return compose([f"run.dir={bucket.url}/{name}", *small_overrides(tmp_path, name, *overrides)[1:]])

    return run


def losses(bucket, name="run"):
    return [json.loads(line)["loss"] for line in bucket.get(f"{name}/metrics.jsonl").splitlines()]


def folders(bucket, name="run"):
    return sorted({key.split("/")[2] for key in bucket.keys(f"{name}/checkpoints/")})


def test_a_run_resumes_from_the_bucket_and_leaves_nothing_else(bucket, in_bucket, go, tmp_path):
    own = "checkpoint.every=2", "checkpoint.keep=2"
    go("disk", *own)
    run_here(train, in_bucket("run", *own, "train.steps=3"))
    written = [x.key for x in bucket.requests if x.method == "PUT" and ".lease" not in x.key]
    manifest = written.index("run/checkpoints/step-00000002/manifest.json")
    assert "run/metrics.jsonl" in written[:manifest]
    assert not [key for key in written[manifest + 1 :] if "/step-00000002/" in key]

    shown = run_here(train, preflight(Job(in_bucket("run", *own)), 1))
    assert f"Resuming after step 3, from {bucket.url}/run/checkpoints/step-00000003." in shown
    assert f"Done. The run is in {bucket.url}/run." in shown
    assert losses(bucket) == column(tmp_path / "disk")
    on_disk = [str(x.relative_to(tmp_path / "disk")) for x in (tmp_path / "disk").rglob("*") if x.is_file()]
    assert bucket.keys() == sorted(f"run/{name}" for name in on_disk)
    assert not any(SECRET_KEY.encode() in bucket.get(key) for key in bucket.keys(""))
    assert not [x for x in new_scratch_folder().parent.rglob("*") if x.suffix in (".distcp", ".jsonl")]


@pytest.mark.slow
def test_a_run_may_be_copied_to_a_bucket_and_back(bucket, in_bucket, go, tmp_path):
    go("whole")
    go("run", "train.steps=2")
    for file in filter(lambda file: file.is_file(), (tmp_path / "run").rglob("*")):
        bucket.put(str(file.relative_to(tmp_path)), file.read_bytes())
    run_here(train, in_bucket("run", "train.steps=4"))
    bucket.put("run/checkpoints/.step-00000005.partial/unfinished", b"")
    bucket.put(f"run/checkpoints/step-00000005/{SHARD}", b"half")
    for key in bucket.keys("run/"):
        (tmp_path / "back" / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "back" / key).write_bytes(bucket.get(key))
    shown = go("back/run")
    assert "Resuming after step 4" in shown and "damaged" not in shown
    assert column(tmp_path / "back/run") == column(tmp_path / "whole")


@pytest.mark.slow
def test_going_back_keeps_what_followed(bucket, in_bucket):
    run_here(train, in_bucket("run", "checkpoint.every=2"))
    before = losses(bucket)
    run_here(train, in_bucket("run", "checkpoint.every=2", "checkpoint.resume_from=4", "optimizer.lr=0.1"))
    assert losses(bucket)[:5] == before[:5] and losses(bucket)[5] != before[5]
    assert losses(bucket, "run/checkpoints/abandoned-1") == before
    assert "run/checkpoints/abandoned-1/step-00000006/manifest.json" in bucket.keys("run/")


@pytest.mark.slow
def test_the_commands_take_the_url(bucket, in_bucket, go, tmp_path, capsys):
    held_out = f"data.eval_path={token_file(tmp_path / 'eval.npy', 6, seed=1)}"
    own = held_out, "eval.every=2", "checkpoint.keep_best=true", "checkpoint.keep=1"
    go("disk", *own)
    run_here(train, in_bucket("runs/a", *own))
    url, writes = (
        f"{bucket.url}/runs/a",
        lambda: [x for x in bucket.requests if x.method in ("PUT", "DELETE")],
    )
    before = writes()

    last = json.loads(bucket.get("runs/a/eval.jsonl").splitlines()[-1])
    for source in (url, f"{url}/checkpoints/step-00000006"):
        shown = run_here(evaluate_run, run_to_evaluate(source, ["eval.max_samples=6"]))
        assert f"eval loss {last['eval_loss']:.6f}" in shown
    for name, source in (("ours", url), ("theirs", tmp_path / "disk")):
        assert main(["export", str(source), str(tmp_path / name), "--step", "best", "--no-check"]) == 0
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    capsys.readouterr()
    assert main(["compare", f"{bucket.url}/runs", str(tmp_path / "disk")]) == 0
    assert capsys.readouterr().out.count("done") == 2
    go("from-bucket", f"checkpoint.init_from={url}", "train.steps=1")
    go("from-disk", f"checkpoint.init_from={tmp_path / 'disk'}", "train.steps=1")
    assert column(tmp_path / "from-bucket") == column(tmp_path / "from-disk")
    assert writes() == before


@pytest.mark.slow
def test_dpo_keeps_its_reference_in_the_bucket(bucket, tmp_path):
    def dpo(folder, *overrides):
        pairs = f"data.path={EXAMPLES}/pairs.jsonl", f"data.eval_path={EXAMPLES}/pairs.jsonl"
        own = "objective=dpo", *pairs, "eval.max_samples=4", f"checkpoint.init_from={bucket.url}/first"
        return run_here(train, compose([*tiny, *own, f"run.dir={folder}", *overrides]))

    tiny = *SMALL_TRAINING, "launch.nproc_per_node=1", "train.seq_len=512"
    run_here(train, compose([*tiny, "train.steps=1", f"run.dir={bucket.url}/first"]))
    dpo(tmp_path, "train.steps=4")
    dpo(f"{bucket.url}/run", "train.steps=2")
    bucket.remove(*bucket.keys("first/"))
    dpo(f"{bucket.url}/run", "train.steps=4")
    assert losses(bucket) == column(tmp_path)
    shown = run_here(evaluate_run, run_to_evaluate(f"{bucket.url}/run", []))
    assert "eval loss" in shown and "Computing the starting model's" not in shown


def test_what_is_no_run_is_refused(bucket, in_bucket, capsys):
    for command in (["eval"], ["compare"], ["chat"], ["export", "out"]):
        assert main([command[0], f"{bucket.url}/none", *command[1:]]) == 2
        assert f"{bucket.url}/none is not a run folder" in capsys.readouterr().err
    assert main(["eval", "s3://absent/run"]) == 2
    assert "a bucket that does not exist" in capsys.readouterr().err
    bucket.put("theirs/config.yaml", b"model: other\n")
    with pytest.raises(
        InputError, match=f"holds a config.yaml.*{bucket.url}/theirs/config.yaml has no format"
    ):
        preflight(Job(in_bucket("theirs")), 1)
    with pytest.raises(InputError, match=rf"checkpoint\.init_from: {bucket.url}/none does not exist"):
        preflight(Job(in_bucket("run", f"checkpoint.init_from={bucket.url}/none")), 1)


@pytest.mark.slow
def test_a_signal_waits_for_the_bucket(bucket, in_bucket, on_step):
    supervisor, failures = Supervisor(io.StringIO()), [503] * 6

    def stop_in_an_outage(index, *_):
        if index == 2:
            supervisor.stop_signal = signal.SIGTERM
            bucket.before = lambda method, key: failures.pop() if failures and SHARD in key else None

    on_step(stop_in_an_outage)
    with pytest.raises(Stopped):
        run_here(train, in_bucket("run"), supervisor)
    shown = supervisor.console.getvalue()
    assert shown.index("Cannot reach") < shown.index("Reached") < shown.index("Saved checkpoints/step-")
    assert folders(bucket) == [f"step-{len(losses(bucket)):08d}"] and not bucket.keys("run/.lease")


@pytest.mark.slow
def test_a_checkpoint_that_does_not_arrive_is_not_reported(bucket, in_bucket, monkeypatch):
    monkeypatch.setenv(PATIENCE_VARIABLE, "0")
    bucket.before = lambda method, key: 503 if key.endswith("00004/manifest.json") else None
    supervisor, run = Supervisor(io.StringIO()), in_bucket("run", "checkpoint.every=2")
    with pytest.raises(HyperlaunchError, match=r"checkpoint of step 4\. .* could not be reached"):
        run_here(train, run, supervisor)
    assert supervisor.console.getvalue().count("Saved") == 1
    bucket.before = lambda method, key: None
    shown = run_here(train, run)
    assert "Resuming after step 2" in shown and "damaged" not in shown and len(losses(bucket)) == 6


def test_rollouts_leave_the_disk_and_only_later_ones_come_back(bucket, in_bucket):
    url = Job(in_bucket("run")).folder
    with (first := WorkingCopy(url, alone())).uploading():
        (first.path / "rollouts").mkdir()
        for name in ("step-1.jsonl", "step-2.jsonl", "step-3.jsonl", "step-4.jsonl.7.partial"):
            (first.path / "rollouts" / name).write_text(name)
        (first.path / "wandb_id").write_text("id")
        first.sync()
        first.free_before(2)
        assert not (first.path / "rollouts/step-1.jsonl").exists()
    with (second := WorkingCopy(url, alone())).uploading():
        second.fetch(resumed_step=2)
        assert sorted(x.name for x in second.path.rglob("*.jsonl")) == ["step-2.jsonl", "step-3.jsonl"]
        assert (second.path / "wandb_id").read_text() == "id"
        (second.path / "rollouts/set-aside-1").mkdir()
        (second.path / "rollouts/step-3.jsonl").rename(second.path / "rollouts/set-aside-1/step-3.jsonl")
    names = ["set-aside-1/step-3.jsonl", "step-1.jsonl", "step-2.jsonl"]
    assert bucket.keys("run/rollouts") == [f"run/rollouts/{name}" for name in names]


def test_other_files_come_back_within_a_bound_and_are_never_lost(bucket, in_bucket, monkeypatch):
    monkeypatch.setattr("hyperlaunch.run_folder.working_copy._MOST_OTHER_BYTES", 10)
    for name, size in {"notes": 0, "notes/small": 6, "notes/large": 7, "data/deep/shard": 100}.items():
        bucket.put(f"run/{name}", b"x" * size)
    with (copy := WorkingCopy(Job(in_bucket("run")).folder, alone())).uploading():
        copy.fetch(resumed_step=2)
        assert sorted(copy.path.rglob("*")) == [copy.path / "notes", copy.path / "notes/small"]
        for name in ("small", "large"):
            with (copy.path / "notes" / name).open("ab") as file:
                file.write(b"y")
    assert [bucket.get(key) for key in bucket.keys("run/notes/")] == [b"y", b"x" * 7, b"xxxxxxy"]


def test_a_download_that_breaks_off_does_not_replace_the_object(bucket, monkeypatch):
    def break_off(url, file, size):
        file.write_bytes(b"wh")
        raise HyperlaunchError("cut off")

    bucket.put("metrics.jsonl", b"whole")
    monkeypatch.setattr(Url, "download", break_off)
    copy = WorkingCopy(Url(bucket.url), alone())
    with pytest.raises(HyperlaunchError, match="cut off"), copy.uploading():
        copy.fetch(resumed_step=2)
    assert bucket.get("metrics.jsonl") == b"whole"


def test_a_run_that_may_not_delete_is_refused_before_its_first_save(bucket):
    bucket.before = lambda method, key: 403 if method == "DELETE" else None
    copy = WorkingCopy(Url(bucket.url), alone())
    with pytest.raises(InputError, match="this machine's credentials"), copy.uploading():
        copy.check_writable()


def test_a_callback_may_append_to_a_file_beside_the_ranks_logs(bucket):
    bucket.put("logs/own.txt", b"a")
    bucket.put("logs/rank0-20270101-000000.log", b"")
    with (copy := WorkingCopy(Url(bucket.url), alone())).uploading():
        copy.fetch(resumed_step=2)
        assert [file.name for file in (copy.path / "logs").iterdir()] == ["own.txt"]
        with (copy.path / "logs/own.txt").open("ab") as file:
            file.write(b"b")
    assert bucket.get("logs/own.txt") == b"ab"


def test_a_large_file_that_grows_goes_up_less_often_and_holds_back_no_other(bucket, monkeypatch):
    monkeypatch.setattr("hyperlaunch.run_folder.working_copy._GROWING_BYTES_PER_S", 1e-3)
    names = "metrics.jsonl", "wandb/run.wandb", "own.txt"
    with (copy := WorkingCopy(Url(bucket.url), alone())).uploading():
        (copy.path / "wandb").mkdir()
        for content in (b"a", b"ab"):
            for name in names:
                (copy.path / name).write_bytes(content)
            copy.sync(paced=True)
        assert [bucket.get(name) for name in names] == [b"a", b"a", b"ab"]
    assert [bucket.get(name) for name in names] == [b"ab"] * 3
