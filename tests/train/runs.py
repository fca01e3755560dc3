"""Very small runs, and an eager stand-in for the compiled step that lets a test train in milliseconds."""

import io
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F

from hyperlaunch.config.compose import compose
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.graph.ir.step import StateSpec
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.objectives.next_token import NEXT_TOKEN
from hyperlaunch.runtime.state import LocalShard, Piece
from hyperlaunch.runtime.totals import Totals
from hyperlaunch.runtime.world import World

SMALL = [
    *("model.vocab_size=33", "model.dim=16", "model.num_layers=2", "model.num_heads=2", "model.ffn_dim=24"),
    *("train.seq_len=8", "train.global_batch_size=6", "train.steps=6", "optimizer.lr=0.01"),
    *("inductor.mode=none", "launch.device=cpu"),
]


def token_file(file, num_samples, seed=0):
    np.save(file, np.random.RandomState(seed).randint(0, 33, 8 * num_samples + 1).astype(np.uint8))
    return file


def small_overrides(folder, name, *overrides):
    """An epoch has 20 samples, so it ends inside step 4."""
    data = folder / "train.npy"
    if not data.exists():
        token_file(data, 20)
    keys = dict(override.split("=", 1) for override in (*SMALL, f"data.path={data}", *overrides))
    return [f"run.dir={folder / name}", *(f"{key}={value}" for key, value in keys.items())]


def small_run(folder, name, *overrides):
    return compose(small_overrides(folder, name, *overrides))


def run_here(entry, run, supervisor=None):
    """Run as a world of one, and return what the user would see."""
    supervisor = supervisor or Supervisor(io.StringIO())
    entry(run, World(torch.device("cpu"), 60), supervisor)
    return supervisor.console.getvalue()


def rows(folder, name="metrics"):
    return [json.loads(line) for line in (Path(folder) / f"{name}.jsonl").read_text().splitlines()]


def column(folder, key="loss"):
    return [row[key] for row in rows(folder)]


class WholeShards:
    """What an optimizer needs of a step, for whole tensors in one process."""

    mesh, dtype, index, loss_scale = Mesh(), torch.float32, 0, None

    def hold(self, tensors, config, saved=()):
        self.shards, state = {}, {}
        for name, x in tensors.items():
            whole, roles = Piece((0,) * x.dim(), (slice(None),) * x.dim()), (x.requires_grad, name in saved)
            self.shards[name] = LocalShard(name, tuple(x.shape), (whole,), x, *roles, owner=True)
            state[name] = StateSpec(tuple(x.shape), x.dtype, x.requires_grad, True, name in saved)
        self.world = SimpleNamespace(device=x.device)
        target = SimpleNamespace(config=config, mesh=self.mesh, device=x.device, hardware=Hardware())
        self.graph = SimpleNamespace(state=state, kept=(), target=target)
        return self

    def take_gradients(self):
        gradients = {name: x.tensor.grad for name, x in self.shards.items() if x.tensor.grad is not None}
        for name in gradients:
            self.shards[name].tensor.grad = None
        return gradients


class EagerStep(WholeShards):
    """`build_step` for one process. `on_step` may spoil a result, or send a signal."""

    flops = 7e6

    def __init__(self, model, config, batch, world, *, fill, **options):
        self.model, self.rows, tensors = model, range(batch.global_batch_size), {}
        self.inputs = NEXT_TOKEN.inputs(batch)
        for name, meta in (*model.named_parameters(), *model.named_buffers()):
            tensors[name] = torch.empty_like(meta, device="cpu")
            fill(name, (0,) * meta.dim(), tensors[name])
            tensors[name].requires_grad_(meta.requires_grad)
        self.hold(tensors, config, saved=model.state_dict())
        self.num_parameters = sum(parameter.numel() for parameter in model.parameters())

    def parameters(self):
        return [shard.tensor for shard in self.shards.values() if shard.tensor.requires_grad]

    def measure(self, batch):
        tensors, labels = {name: shard.tensor for name, shard in self.shards.items()}, batch["labels"]
        logits = torch.func.functional_call(self.model, tensors, (batch["tokens"],))
        logits = getattr(logits, "logits", logits)
        total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return Totals({}, {"": total.double()}, {"labels": (labels >= 0).sum()})

    def __call__(self, batch, *, index):
        totals, tokens = self.measure(batch), batch["tokens"]
        loss_sum, count = totals.sums[""].float(), totals.num_tokens
        (loss_sum / count).backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in self.parameters()])
        result = SimpleNamespace(loss=loss_sum.detach() / count, grad_norm=norm, num_tokens=count, terms={})
        result.loss_scale = None
        self.on_step(index, tokens, result)
        return result

    @staticmethod
    def on_step(index, tokens, result):
        pass
