"""Ranks are threads here: these checks need no collective but `gather`."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from hyperlaunch.config.job import Job
from hyperlaunch.data.load import load_data
from hyperlaunch.distributed.world import World
from hyperlaunch.errors import InputError
from hyperlaunch.launch.ranks import stop_poll
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.run_folder.access import check_shared_folder
from hyperlaunch.train.agreement import check_same_data, check_same_setup
from tests.train.runs import small_run, token_file


def on_two_ranks(work):
    """The finished futures of `work(world)`."""
    barrier, slots = threading.Barrier(2, timeout=30), [None, None]

    def start(rank):
        def gather(value):
            slots[rank] = json.loads(json.dumps(value))
            barrier.wait()
            values = list(slots)
            barrier.wait()
            return values

        world = SimpleNamespace(rank=rank, size=2, device=torch.device("cpu"), gather=gather)
        world.describe_rank = partial(World.describe_rank, world)
        return work(world)

    with ThreadPoolExecutor(2) as pool:
        return [pool.submit(start, rank) for rank in range(2)]


def all_refuse(futures, message):
    for future in futures:
        with pytest.raises(InputError, match=message):
            future.result()


def test_configs_may_differ_only_in_what_belongs_to_a_node(tmp_path):
    runs = [small_run(tmp_path, "a"), small_run(tmp_path, "b", "launch.nproc_per_node=2", "data.path=b.npy")]
    for future in on_two_ranks(lambda world: check_same_setup(Job(runs[world.rank]), world)):
        assert future.exception() is None
    runs[1] = small_run(tmp_path, "a", "optimizer.lr=0.5")
    futures = on_two_ranks(lambda world: check_same_setup(Job(runs[world.rank]), world))
    all_refuse(futures, r"optimizer.lr is 0.01 on rank 0 \(.*\) and 0.5 on rank 1")


@pytest.mark.parametrize(("key", "named"), [("data.path", "training"), ("data.eval_path", "evaluation")])
def test_other_data_of_the_same_length_is_refused(tmp_path, key, named):
    files = [token_file(tmp_path / f"{seed}.npy", 4, seed) for seed in range(2)]
    data = [load_data(Job(small_run(tmp_path, "run", f"{key}={file}")).data, None, None) for file in files]
    futures = on_two_ranks(lambda world: check_same_data(data[world.rank], world))
    all_refuse(futures, rf"The nodes differ\. The fingerprint of the {named} data is \w+ on rank 0")


def test_a_folder_must_be_shared_under_any_name(tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    all_refuse(on_two_ranks(lambda world: check_shared_folder(folders[world.rank], world, 0)), "not shared")
    folders[1].symlink_to(folders[0])
    for future in on_two_ranks(lambda world: check_shared_folder(folders[world.rank], world, 0)):
        assert future.exception() is None
    assert not os.listdir(folders[0])


@pytest.mark.parametrize(("step_s", "stop_step"), [(10, 20), (0.0625, 22), (0.001, 34)])
def test_one_ranks_signal_stops_all_at_one_step_and_fast_steps_share_a_poll(monkeypatch, step_s, stop_step):
    clock = threading.local()
    monkeypatch.setattr(stop_poll, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def work(world):
        poll = stop_poll.StopPoll(world, Supervisor())
        for step in range(1, 100):
            clock.now = step * step_s / (1 + world.rank)
            if world.rank == 1 and step == 20:
                poll.supervisor.stop_signal = 15
            poll.beat()
            if poll.signal:
                return step, poll.signal

    first, second = (future.result() for future in on_two_ranks(work))
    assert first == second == (stop_step, 15)
