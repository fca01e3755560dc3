"""Lowered programs are kept, and an entry serves only the step that it was made for."""

import sys

import pytest
import torch
from torch import nn

from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.layout import BatchShape, Mesh
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.graph.ir import attention
from hyperlaunch.graph.ir.printing import describe
from hyperlaunch.graph.ir.step import CompileSpec
from hyperlaunch.objectives.next_token import NEXT_TOKEN
from hyperlaunch.passes import cache
from hyperlaunch.passes.order import PassPipeline
from hyperlaunch.train.trainer import train
from tests.launch.launchers import Launcher
from tests.train.runs import column, run_here, small_run
from tests.zoo import HalfGradient


class Model(nn.Module):
    def __init__(self, change=torch.tanh, width=8):
        super().__init__()
        self.embedding, self.head, self.change = nn.Embedding(16, width), nn.Linear(width, 16), change

    def forward(self, tokens):
        return self.head(self.change(self.embedding(tokens)))


def lower(model, ranks=2, **keys):
    """Whether it came from the cache, and the program."""
    config, reports = PassConfig(**keys), []
    batch = BatchShape(4, 1, 8)
    target = CompileSpec(config, Mesh(fsdp=ranks), batch, Hardware(), torch.float32, torch.device("cpu"))
    pipeline = PassPipeline.from_config(config)
    step, _, _ = pipeline.capture(model, target, NEXT_TOKEN)
    cache.run_or_load(pipeline, step, reports.append)
    assert reports[-1].name == "audit"
    return "cache" in [each.name for each in reports], describe(step.graph)


def test_any_change_to_the_step_gets_an_entry_of_its_own(monkeypatch):
    def frozen():
        model = Model()
        model.embedding.requires_grad_(False)
        return model

    def with_constant(first):
        constant = torch.tensor([first, *[1.0] * 7])
        return Model(lambda x: x * constant)

    cases = [
        lambda: lower(Model()),
        lambda: lower(Model(torch.sigmoid)),
        lambda: lower(Model(lambda x: x * 2)),
        lambda: lower(Model(lambda x: x * 3)),
        lambda: lower(with_constant(2.0)),
        lambda: lower(with_constant(3.0)),
        lambda: lower(Model(width=4)),
        lambda: lower(frozen()),
        lambda: lower(Model(), ranks=4),
        lambda: lower(Model(), overlap={"enabled": False}),
    ]
    first = [case() for case in cases]
    assert not any(is_loaded for is_loaded, _ in first)
    assert [case() for case in cases] == [(True, program) for _, program in first]
    monkeypatch.setattr(cache, "_SOURCE_DIGEST", "of another release")
    assert not cases[0]()[0]


def test_a_backward_of_the_users_is_never_kept():
    assert not any(lower(Model(HalfGradient.apply))[0] for _ in range(2))


def test_a_damaged_entry_is_made_again():
    _, program = lower(Model())
    (file,) = cache.programs_folder().iterdir()
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert [lower(Model()) for _ in range(2)] == [(False, program), (True, program)]


@pytest.mark.long
def test_a_run_from_the_cache_has_the_same_losses(tmp_path, monkeypatch):
    run_here(train, small_run(tmp_path, "first", "lora.rank=2", "lora.dropout=0.1"))
    monkeypatch.setattr("hyperlaunch.passes.forward.differentiate.Differentiate.run", None)
    run_here(train, small_run(tmp_path, "second", "lora.rank=2", "lora.dropout=0.1"))
    assert column(tmp_path / "first") == column(tmp_path / "second")


def test_an_entry_brings_the_descriptions_of_its_attention(tmp_path, monkeypatch):
    """Passes after `pack_documents` make new ones, which another process knows only from the entry."""
    keys = "data.path=examples/chat.jsonl", "model.vocab_size=256", "train.seq_len=128", "train.steps=1"
    run_here(train, small_run(tmp_path, "first", *keys))
    load = cache._load
    monkeypatch.setattr(attention, "_BY_NAME", {})
    monkeypatch.setattr(cache, "_load", lambda *args: attention._BY_NAME.clear() or load(*args))
    monkeypatch.setattr("hyperlaunch.passes.forward.differentiate.Differentiate.run", None)
    run_here(train, small_run(tmp_path, "second", *keys))
    assert column(tmp_path / "first") == column(tmp_path / "second")


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.fresh
@pytest.mark.parametrize(
    "layout", ["pp.stages=2", "tp.size=2 inductor.mode=regional model.num_layers=1", "cp.size=2 cp.mode=ring"]
)
def test_another_launch_finds_the_entry(tmp_path, layout):
    for name in ("first", "second"):
        keys = ["+recipe=tiny", "train.steps=3", "launch.device=cpu", f"run.dir={tmp_path / name}"]
        command = [sys.executable, "-m", "hyperlaunch", *keys, *layout.split()]
        with Launcher(command, HYPERLAUNCH_CACHE=str(tmp_path / "cache")) as launcher:
            assert launcher.wait() == 0
        assert ("passes spared" in (tmp_path / name / "logs/rank0.log").read_text()) == (name == "second")
    assert column(tmp_path / "first") == column(tmp_path / "second")
