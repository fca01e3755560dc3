"""Small checkpoints, written by a world of one, and the ways that disks damage them."""

import shutil

import torch

from hyperlaunch.distributed.world import World
from hyperlaunch.run_folder.checkpoint.manifest import Progress
from hyperlaunch.run_folder.checkpoint.saver import Saver
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot, TensorSlice
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore

SHARD = "__0_0.distcp"


def alone():
    return World(torch.device("cpu"), timeout_s=60)


def save(saver, step, background=False, **tensors):
    tensors = tensors or {"weight": torch.full((32, 32), float(step))}
    boxes = {
        name: [TensorSlice(tuple(tensor.shape), (0,) * tensor.dim(), tensor)]
        for name, tensor in tensors.items()
    }
    saver.save(Snapshot(Progress(step, 8 * step, "data", {}), tensors=boxes), background)


def store_with(folder, *steps, keep=0):
    saver = Saver(CheckpointStore(folder), keep, alone())
    for step in steps:
        save(saver, step)
    return saver.store


def read(reader, name, dtype=torch.float32):
    out = torch.empty(reader.shapes[name], dtype=dtype)
    reader.fill(name, (0,) * out.dim(), out)
    return out


def flip(file, position=None):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    file.write_bytes(content)


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()
