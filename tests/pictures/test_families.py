"""Packed chats with none to three pictures train as in `transformers` with each chat alone."""

import copy
import io

import pytest

from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import write_export
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.train.resolve import after_trial
from hyperlaunch.train.trainer import train
from tests.pictures.families import FAMILIES
from tests.pictures.reference import (
    assert_same_updates,
    encoded_chats,
    is_of_text,
    load_whole,
    noise,
    picture_run,
    train_alone,
    write_chats,
    write_records,
)
from tests.ranks import on_ranks
from tests.train.runs import column, run_here

CAPTURED = [name for name in FAMILIES if name not in ("llava_next", "llava_onevision")]
ON_EACH_AXIS = [x for x in FAMILIES if x not in ("smolvlm", "qwen2_vl", "qwen3_5_moe", "llava_onevision")]
AXES = {
    "fsdp": [],
    "ddp": ["fsdp.enabled=false"],
    "tp": ["tp.size=2", "train.micro_batch_size=2"],
    "cp": ["cp.size=2"],
    "pp": ["pp.stages=2"],
    "eager": ["engine=eager"],
}


def assert_as_alone(folder, data, run_dir, train_vision):
    model = load_whole(folder)
    start = copy.deepcopy(model.state_dict())
    losses = train_alone(model, encoded_chats(folder, data), lambda name: train_vision or is_of_text(name))
    assert column(run_dir) == pytest.approx(losses, rel=1e-5)
    write_export(run_dir, run_dir / "export", check=False)
    assert_same_updates(load_whole(run_dir / "export").state_dict(), model.state_dict(), start)
    moved = [name for name, x in model.state_dict().items() if not x.equal(start[name])]
    assert any(not is_of_text(name) for name in moved) == train_vision


def _cases():
    quick = {("qwen3_vl", True), ("gemma3", False)}
    for case in ((family, train_vision) for family in FAMILIES for train_vision in (False, True)):
        yield pytest.param(*case, marks=pytest.mark.long if case in quick else pytest.mark.slow)


@pytest.mark.parametrize(("family", "train_vision"), list(_cases()))
def test_one_process_trains_as_transformers_does(tmp_path, checkpoint, family, train_vision):
    data, keys = write_chats(tmp_path), [f"model.train_vision={train_vision}", "train.micro_batch_size=2"]
    job = after_trial(Job(picture_run(checkpoint(family), data, tmp_path / "run", *keys)))
    assert job.recipe.data.pack and job.engine.is_eager == (family not in CAPTURED)
    run_here(train, job)
    assert_as_alone(checkpoint(family), data, tmp_path / "run", train_vision)


@pytest.mark.slow
def test_a_cut_that_changes_a_pictures_tokens_is_refused(tmp_path, checkpoint):
    noise(0, (30, 20)).save(tmp_path / "a.png")
    turn = [{"role": "user", "content": "<image>"}, {"role": "assistant", "content": "A"}]
    data = write_records(tmp_path / "a.jsonl", [{"messages": turn * 2, "images": ["a.png"] * 2}])
    run = picture_run(checkpoint("llava_onevision"), data, tmp_path / "run", "train.seq_len=56")
    with pytest.raises(InputError, match=r"a\.jsonl:1: the processor gives these pictures other tokens"):
        run_here(train, after_trial(Job(run)))


def train_each(world, runs):
    for run in runs:
        train(after_trial(Job(run)), world, Supervisor(io.StringIO()))


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("train_vision", [False, True])
@pytest.mark.parametrize("family", ON_EACH_AXIS)
def test_each_axis_trains_as_transformers_does(tmp_path, checkpoint, family, train_vision):
    axes = AXES if family in CAPTURED else {"eager": []}
    axes = {"ep": ["ep.size=2"]} if family.endswith("moe") else axes
    data, key = write_chats(tmp_path), f"model.train_vision={train_vision}"
    runs = [picture_run(checkpoint(family), data, tmp_path / axis, key, *axes[axis]) for axis in axes]
    on_ranks(2, train_each, runs)
    for axis in axes:
        assert_as_alone(checkpoint(family), data, tmp_path / axis, train_vision)


@pytest.mark.ranks
@pytest.mark.parametrize("engine", ["graph", pytest.param("eager", marks=pytest.mark.slow)])
def test_a_rank_without_a_picture_does_not_hang_and_changes_no_gradient(tmp_path, checkpoint, engine):
    data, folder = write_chats(tmp_path, counts=(2, 1, 0, 0)), checkpoint("llava")
    keys = ["model.train_vision=true", "data.pack=false", "data.shuffle=false", f"engine={engine}"]
    on_ranks(2, train_each, [picture_run(folder, data, tmp_path / "run", *keys)])
    assert_as_alone(folder, data, tmp_path / "run", train_vision=True)
