import os
import shutil
from dataclasses import replace

import pytest

from hyperlaunch.config.migrations import CHECKPOINT_FORMAT
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.run_folder.checkpoint.find import open_newest, open_together
from hyperlaunch.run_folder.checkpoint.manifest import Damaged, Manifest
from hyperlaunch.run_folder.checkpoint.read import open_weights
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from tests.run_folder.saving import SHARD, alone, empty, flip, read, store_with

DAMAGE = {
    "flipped byte": (lambda new, old: flip(new / SHARD), f"{SHARD} does not match its checksum"),
    "cut shard": (lambda new, old: os.truncate(new / SHARD, 100), f"{SHARD} has 100 bytes"),
    "missing shard": (lambda new, old: (new / SHARD).unlink(), f"{SHARD} is missing"),
    "another step's shard": (lambda new, old: shutil.copy(old / SHARD, new), f"{SHARD} does not match"),
    "flipped metadata": (lambda new, old: flip(new / ".metadata"), ".metadata does not match"),
    "flipped index": (lambda new, old: flip(new / "index.json"), "index.json does not match"),
    "cut manifest": (lambda new, old: os.truncate(new / "manifest.json", 50), "not valid JSON"),
    "empty folder": (lambda new, old: empty(new), "manifest.json is missing"),
    "another step's files": (lambda new, old: shutil.copytree(old, new, dirs_exist_ok=True), "of step 1"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_the_checkpoint_before_is_taken(tmp_path, caplog, kind):
    caplog.set_level("INFO", "hyperlaunch")
    store = store_with(tmp_path, 1, 2)
    spoil, message = DAMAGE[kind]
    spoil(store.final(2), store.final(1))
    reader = open_newest(store, alone())
    assert reader.step == 1 and read(reader, "weight").eq(1).all()
    (said,) = caplog.messages
    assert message in said and "kept as damaged-step-00000002" in said
    assert sorted(os.listdir(store.folder)) == ["damaged-step-00000002", "step-00000001"]


@pytest.mark.long
def test_every_flipped_byte_of_the_manifest_is_damage(tmp_path):
    folder = store_with(tmp_path, 1).final(1)
    for position in range((folder / "manifest.json").stat().st_size):
        flip(folder / "manifest.json", position)
        with pytest.raises(Damaged):
            Manifest.read(folder)
        flip(folder / "manifest.json", position)


def test_with_none_left_every_launch_stops(tmp_path):
    store = store_with(tmp_path, 1)
    flip(store.final(1) / SHARD)
    for _ in range(2):
        with pytest.raises(HyperlaunchError, match=r"Every checkpoint .* is damaged"):
            open_newest(store, alone())


def test_the_same_step_can_be_set_aside_twice(tmp_path):
    store = store_with(tmp_path, 1)
    for _ in range(2):
        flip(store_with(tmp_path, 2).final(2) / SHARD)
        assert open_newest(store, alone()).step == 1
    assert [folder.name for folder in store.damaged()] == ["damaged-step-00000002", "damaged-step-00000002.1"]


def test_a_save_that_was_killed_is_cleared_and_never_read(tmp_path):
    store = store_with(tmp_path, 1, 2)
    store.final(2).rename(store.partial(2))
    assert open_newest(store, alone()).step == 1
    assert os.listdir(store.folder) == ["step-00000001"]
    assert open_newest(CheckpointStore(tmp_path / "new"), alone()) is None


def test_a_newer_format_is_refused_and_stays(tmp_path):
    newer, store = CHECKPOINT_FORMAT + 1, store_with(tmp_path, 1)
    manifest = replace(Manifest.read(store.final(1)), format=newer)
    (store.final(1) / "manifest.json").write_text(manifest.to_text())
    with pytest.raises(InputError, match=f"checkpoint format {newer}"):
        open_newest(store, alone())
    assert list(store.steps()) == [1]


def test_a_file_that_cannot_be_read_is_not_damage(tmp_path):
    store = store_with(tmp_path, 1)
    (store.final(1) / SHARD).unlink()
    (store.final(1) / SHARD).symlink_to(SHARD)
    with pytest.raises(HyperlaunchError, match="Cannot read"):
        open_newest(store, alone())
    assert list(store.steps()) == [1]


def test_checkpoints_out_of_reach_are_not_taken_for_none(tmp_path):
    store = CheckpointStore(tmp_path)
    store.folder.symlink_to(tmp_path / "lost mount")
    with pytest.raises(HyperlaunchError, match=r"Cannot read .*checkpoints: No such file"):
        open_newest(store, alone())
    with pytest.raises(HyperlaunchError, match="Cannot read"):
        open_weights(tmp_path)


@pytest.mark.parametrize("opener", [open_weights, lambda source: open_together(source, alone())])
def test_readers_of_another_run_move_nothing(tmp_path, opener):
    store = store_with(tmp_path / "run [1], é", 1, 2)
    assert opener(store.run_dir).step == 2
    flip(store.final(2) / SHARD)
    with pytest.raises(HyperlaunchError, match=r"damaged.*Name the one before it, .*step-00000001"):
        opener(store.run_dir)
    assert list(store.steps()) == [2, 1]
    assert opener(store.final(1)).step == 1
    assert opener(store.final(1).rename(tmp_path / "best")).step == 1
    with pytest.raises(InputError, match="holds no checkpoint"):
        opener(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        opener(tmp_path / "nothing")


def test_a_folder_that_another_rank_makes_meanwhile_is_not_unreadable(tmp_path, monkeypatch):
    store, listdir = CheckpointStore(tmp_path), os.listdir

    def list_and_lose_the_race(folder):
        try:
            return listdir(folder)
        finally:
            store.folder.mkdir(exist_ok=True)

    monkeypatch.setattr(os, "listdir", list_and_lose_the_race)
    store.check_readable()
    assert store.steps() == {}
