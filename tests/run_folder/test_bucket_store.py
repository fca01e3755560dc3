import threading

import pytest

from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.machine.outages import PATIENCE_VARIABLE, Unreachable
from hyperlaunch.machine.urls import Url
from hyperlaunch.run_folder.checkpoint.bucket_store import BucketStore
from hyperlaunch.run_folder.checkpoint.files import share_of
from hyperlaunch.run_folder.checkpoint.find import open_newest
from hyperlaunch.run_folder.checkpoint.saver import Saver
from tests.run_folder.saving import SHARD, alone, read, save

pytestmark = pytest.mark.long

DAMAGE = {
    "flipped byte": (SHARD, lambda old: old[:-1] + bytes([old[-1] ^ 1]), "does not match its checksum"),
    "cut shard": (SHARD, lambda old: old[:100], "has 100 bytes"),
    "missing shard": (SHARD, None, "is missing"),
    "cut manifest": ("manifest.json", lambda old: old[:50], "is not valid JSON"),
    "missing manifest": ("manifest.json", None, "is missing"),
}


def store_with(url, *steps, keep=0):
    saver = Saver(BucketStore(Url(url)), keep, alone())
    for step in steps:
        save(saver, step)
    return saver.store


def names(store):
    return [folder.name for folder in store.folder.children()]


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_the_checkpoint_before_is_taken(bucket, caplog, kind):
    caplog.set_level("INFO", "hyperlaunch")
    store, (name, spoil, message) = store_with(bucket.url, 1, 2), DAMAGE[kind]
    key = f"checkpoints/step-00000002/{name}"
    bucket.put(key, spoil(bucket.get(key))) if spoil else bucket.remove(key)
    reader = open_newest(store, alone())
    assert reader.step == 1 and read(reader, "weight").eq(1).all()
    assert f"is damaged: {name} {message}" in caplog.text and "kept as damaged-step-00000002" in caplog.text
    assert names(store) == ["damaged-step-00000002", "step-00000001"]


@pytest.mark.slow
def test_a_save_may_end_at_any_write(bucket, caplog):
    caplog.set_level("INFO", "hyperlaunch")
    store_with(f"{bucket.url}/model", 1)
    for num_writes in range(100):
        for key in bucket.keys("model/"):
            bucket.put(key.replace("model", f"run{num_writes}"), bucket.get(key))
        url, left = Url(f"{bucket.url}/run{num_writes}"), [None] * num_writes

        def count(left=left):
            if not left:
                raise HyperlaunchError("killed")
            left.pop()

        try:
            save(Saver(BucketStore(Url(url.text, before_write=count)), 1, alone()), 2)
        except HyperlaunchError:
            is_saved = False
        else:
            is_saved = True
        reader = open_newest(store := BucketStore(url), alone())
        assert read(reader, "weight").eq(reader.step).all() and not caplog.text
        assert names(store) == [folder.name for folder in reversed(store.steps().values())]
        if is_saved:
            break
    assert num_writes > 10 and names(store) == ["step-00000002"]


def test_an_outage_is_not_damage(bucket, monkeypatch):
    store, before = store_with(bucket.url, 1), bucket.keys()
    monkeypatch.setenv(PATIENCE_VARIABLE, "0")
    bucket.before = lambda method, key: 503 if SHARD in key else None
    with pytest.raises(Unreachable):
        open_newest(store, alone())
    assert bucket.keys() == before


@pytest.mark.parametrize("background", [True, False])
def test_training_does_not_wait_for_the_upload(bucket, background, monkeypatch):
    saver, answers = Saver(BucketStore(Url(bucket.url)), 0, alone()), threading.Event()
    bucket.before = lambda method, key: None if answers.wait(60) else 500
    plain_save = saver.save
    monkeypatch.setattr(saver, "save", lambda *args: plain_save(*args, waits_for_upload=False))
    save(saver, 1, background)
    assert not bucket.keys()
    answers.set()
    saver.wait()
    assert list(saver.store.steps()) == [1]


def test_a_scheme_with_real_folders(tmp_path):
    store = store_with(f"local://{tmp_path}", 1, 2, keep=1)
    assert read(open_newest(store, alone()), "weight").eq(2).all()
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["step-00000002"]


@pytest.mark.parametrize(("num_ranks", "writers"), [(12, [10]), (3, [8, 9, 10, 11]), (24, [])])
def test_a_rank_checks_the_files_that_hold_its_shards(num_ranks, writers):
    files = ["index.json", *(f"__{rank}_0.distcp" for rank in range(12))]
    shares = [share_of(files, rank, num_ranks) for rank in range(num_ranks)]
    assert sorted(name for share in shares for name in share) == sorted(files)
    rank = {12: 10, 3: 2, 24: 1}[num_ranks]
    assert set(shares[rank]) == {f"__{writer}_0.distcp" for writer in writers}
