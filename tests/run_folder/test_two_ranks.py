"""Ranks save together without sending each other a pickle."""

from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed import distributed_c10d

from hyperlaunch.run_folder.checkpoint.manifest import Progress
from hyperlaunch.run_folder.checkpoint.read import open_weights
from hyperlaunch.run_folder.checkpoint.saver import Saver
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot, TensorSlice
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from tests.ranks import on_ranks
from tests.run_folder.saving import read

pytestmark = pytest.mark.ranks
WEIGHT = torch.arange(24.0).view(6, 4)


def save_halves(world, folder):
    start = 3 * world.rank
    boxes = {"weight": [TensorSlice((6, 4), (start, 0), WEIGHT[start : start + 3])]}
    boxes["on_both"] = [TensorSlice((), (), torch.tensor(7.0))]
    with mock.patch.object(distributed_c10d, "_tensor_to_object", side_effect=AssertionError("unpickled")):
        progress = Progress(1, 8, "data", {f"of rank {world.rank}": 1})
        Saver(CheckpointStore(folder), 0, world).save(Snapshot(progress, tensors=boxes), background=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_nothing_that_a_rank_receives_is_unpickled(tmp_path):
    on_ranks(2, save_halves, tmp_path)
    saved = open_weights(tmp_path)
    assert read(saved, "weight").equal(WEIGHT) and read(saved, "on_both") == 7
    assert saved.progress.num_updates == {"of rank 0": 1, "of rank 1": 1}
    state = {"weight": torch.zeros(6, 4)}
    dcp.load(state, checkpoint_id=saved.folder, no_dist=True)
    assert state["weight"].equal(WEIGHT)
