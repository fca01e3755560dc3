import io
import json
import os
import pickle
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp

from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.run_folder.checkpoint.manifest import Checksum, Manifest
from hyperlaunch.run_folder.checkpoint.read import open_weights
from hyperlaunch.run_folder.checkpoint.saver import Saver
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from tests.run_folder.saving import SHARD, alone, read, save, store_with

TENSORS = {
    "matrix": torch.arange(35.0).view(5, 7),
    "strided": torch.arange(48.0).view(6, 8)[1:5, 2:5].T,
    "frozen": torch.arange(6.0).bfloat16(),
    "count": torch.tensor(7),
    "mask": torch.tensor([True, False]),
    "nothing": torch.zeros(0, 3),
}


@pytest.fixture(params=[False, True], ids=["blocking", "background"])
def folder(tmp_path, request):
    saver = Saver(CheckpointStore(tmp_path), 0, alone())
    save(saver, 3, request.param, **TENSORS, **{"optimizer/exp_avg/matrix": torch.ones(5, 7)})
    saver.wait()
    return saver.store.final(3)


def test_every_tensor_and_any_box_comes_back(folder):
    reader = open_weights(folder)
    assert reader.shapes == {name: tuple(tensor.shape) for name, tensor in TENSORS.items()}
    for name, tensor in TENSORS.items():
        assert torch.equal(read(reader, name, tensor.dtype), tensor)
    assert torch.equal(read(reader, "frozen"), torch.arange(6.0))
    out = torch.zeros(3, 4)
    reader.fill("matrix", (2, 3), out[:2, :3])
    assert torch.equal(out[:2, :3], TENSORS["matrix"][2:4, 3:6]) and not out[2].any()
    reader.fill("matrix", (5, 0), torch.empty(0, 7))
    with pytest.raises(ValueError, match="no box"):
        reader.fill("matrix", (4, 0), torch.empty(2, 7))


def test_torch_itself_loads_it(folder):
    state = {"matrix": torch.zeros(5, 7)}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    assert torch.equal(state["matrix"], TENSORS["matrix"])


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_runs_no_code_even_under_valid_checksums(tmp_path):
    folder, proof = store_with(tmp_path, 1).final(1), tmp_path / "ran"
    (folder / ".metadata").write_bytes(pickle.dumps(MakesFolder(proof)))
    torch.save(MakesFolder(proof), chunk := io.BytesIO())
    (folder / SHARD).write_bytes(chunk.getvalue())
    index = {"weight": {"shape": [1], "chunks": [[[0], [1], SHARD, 0, len(chunk.getvalue())]]}}
    (folder / "index.json").write_text(json.dumps(index))
    manifest = Manifest.read(folder)
    files = {name: Checksum.of(folder / name) for name in manifest.files}
    (folder / "manifest.json").write_text(replace(manifest, files=files).to_text())
    with pytest.raises(HyperlaunchError, match="more than tensors"):
        read(open_weights(folder), "weight")
    assert not proof.exists()
