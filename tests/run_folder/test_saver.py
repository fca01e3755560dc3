import errno
import os
import resource
import threading
from contextlib import contextmanager

import pytest
import torch

from hyperlaunch.distributed.world import World
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.run_folder.checkpoint import write
from hyperlaunch.run_folder.checkpoint.read import open_weights
from hyperlaunch.run_folder.checkpoint.saver import Saver
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from tests.run_folder.saving import alone, read, save, store_with


@contextmanager
def files_limited_to(num_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_background_save_holds_the_values_of_its_own_step(tmp_path, monkeypatch, device):
    go, write_slices = threading.Event(), write.write_slices
    monkeypatch.setattr(write, "write_slices", lambda *args: go.wait(60) and write_slices(*args))
    saver = Saver(CheckpointStore(tmp_path), 1, World(torch.device(device), 60))
    weight = torch.zeros(4, 4, device=device)
    for step in (1, 2):
        go.clear()
        save(saver, step, background=True, weight=weight.fill_(step))
        weight.fill_(-1)
        assert list(saver.store.steps()) == [1][: step - 1]  # The older one outlives the start of a save.
        go.set()
        saver.wait()
        assert list(saver.store.steps()) == [step]
        assert read(open_weights(tmp_path), "weight").eq(step).all()


def test_a_blocking_save_copies_only_into_buffers_that_exist(tmp_path, monkeypatch):
    written, write_slices = [], write.write_slices

    def note(boxes, *args):
        written.append(boxes["weight"][0].values)
        return write_slices(boxes, *args)

    monkeypatch.setattr(write, "write_slices", note)
    saver, weight = Saver(CheckpointStore(tmp_path), 1, alone()), torch.zeros(4)
    for step, background in ((1, False), (2, True), (3, False)):
        save(saver, step, background, weight=weight.fill_(step))
    assert written[0] is weight and written[1] is not weight and written[2] is written[1]
    assert read(open_weights(tmp_path), "weight").eq(3).all()


@pytest.mark.parametrize(("keep", "left"), [(0, [10, 9, 2]), (2, [10, 9])])
def test_the_newest_are_kept(tmp_path, keep, left):
    store = store_with(tmp_path, 2, 9, 10, keep=keep)
    assert list(store.steps()) == left and len(os.listdir(store.folder)) == len(left)


@pytest.mark.parametrize("background", [False, True])
def test_a_disk_that_fills_up_leaves_the_last_checkpoint_whole(tmp_path, background):
    saver = Saver(store_with(tmp_path, 1), 1, alone())
    message = rf"step 2 .*{os.strerror(errno.EFBIG)}. The one of step 1 is whole"
    with pytest.raises(HyperlaunchError, match=message), files_limited_to(2**23):
        save(saver, 2, background, weight=torch.ones(2**22))
        saver.wait()
    assert os.listdir(saver.store.folder) == ["step-00000001"]
    assert read(open_weights(tmp_path), "weight").eq(1).all()


def test_a_disk_that_fills_up_at_the_commit(tmp_path):
    def fill_up():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    saver = Saver(store_with(tmp_path, 1), 1, alone(), before_commit=fill_up)
    with pytest.raises(HyperlaunchError, match="No space left on device"):
        save(saver, 2)
    assert os.listdir(saver.store.folder) == ["step-00000001"]
