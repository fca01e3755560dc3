"""Lowering a few blocks and copying them gives the program that lowering every block gives."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.fx import map_arg

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.graph.ir.step import CompileSpec, label, relabel
from hyperlaunch.objectives.next_token import NEXT_TOKEN
from hyperlaunch.passes import order
from hyperlaunch.passes.folding.repeats import layout_of
from hyperlaunch.passes.joint.cheap_recompute import CheapRecompute
from hyperlaunch.passes.order import PassPipeline
from hyperlaunch.plan.estimate import target_of
from hyperlaunch.plan.machine import machine_for
from hyperlaunch.tasks.build import model_of

pytestmark = pytest.mark.long
slow = pytest.mark.slow


def program(step):
    """All that runs, without the names of nodes and the order of inputs."""
    lines = []
    for graph in step.graphs:
        calls = [node for node in graph.nodes if node.op == "call_function"]
        names = {node: (node.meta["input"], layout_of(node)) for node in graph.find_nodes(op="placeholder")}
        lines += sorted(map(repr, names.values()))
        names |= {node: f"%{number}" for number, node in enumerate(calls)}
        for node in calls:
            arguments = map_arg((node.args, node.kwargs), names.__getitem__)
            lines.append(f"{node.target} {arguments} {layout_of(node)} {label(node)}")
    lines += [repr(each) for each in step.state.items()]
    found = step.parallel_plan, step.cp_modes, step.expert_layers, step.kept, step.cuts, step.modules
    return [*lines, repr(sorted(step.joined)), repr(sorted(step.constants)), *map(repr, found)]


def num_copies(monkeypatch, module, target, objective=NEXT_TOKEN, parallel_plan=None):
    """The blocks that were copied, in each span of passes. The program must be that of the whole model."""
    pipeline = PassPipeline.from_config(target.config, parallel_plan)
    copied, whole = (pipeline.capture(module, target, objective)[0] for _ in range(2))
    reports = pipeline.run(copied)
    with monkeypatch.context() as patch:
        patch.setattr(order, "find_repeats", lambda step: [])
        pipeline.run(whole)
    for got, expected in zip(program(copied), program(whole), strict=True):
        assert got == expected
    return [int(each.effect.split()[0]) for each in reports if each.name == "copy_blocks"]


def copies_of_run(monkeypatch, *overrides, packed=False, training=True, trees=False):
    job = Job(compose(["train.seq_len=64", "train.global_batch_size=16", *overrides]))
    model = model_of(job, weights=False)
    model = model.with_trees(True) if trees else model
    target = replace(target_of(job, job.recipe.batch_shape(packed), machine_for(job)), training=training)
    return num_copies(monkeypatch, model.module, target, model.objective, model.parallel_plan)


LLAMA = "model.dim=128 model.num_heads=4 model.num_kv_heads=2 model.vocab_size=256 model.num_layers=7"
MIXTURE = "+recipe=tiny_moe model.num_layers=8 model.num_dense_layers=2 launch.nproc_per_node=8"


@pytest.mark.parametrize(
    ("keys", "copies"),
    [
        (f"{LLAMA} tp.size=2 cp.size=2 recompute.policy=full", [3]),
        pytest.param(f"{LLAMA} lora.rank=4 lora.dropout=0.1 model.quantize=nf4", [3], marks=slow),
        pytest.param(
            f"{LLAMA} precision=fp8 train.micro_batch_size=1 recompute.policy=auto", [3], marks=slow
        ),
        pytest.param(f"{LLAMA} recompute.slice_tokens=16 offload.weights=true", [3], marks=slow),
        pytest.param(f"{LLAMA} recompute.budget_mb=2 offload.activations=true", [3], marks=slow),
        pytest.param(f"{LLAMA} model.tie_embeddings=true fsdp.replicas=2 precision=fp16", [3], marks=slow),
        pytest.param(f"{LLAMA} objective=dpo data.path=examples/pairs.jsonl cp.size=2", [3], marks=slow),
        # The first dense layers are not copies of the others, nor these of them.
        pytest.param(f"{MIXTURE} ep.size=2 moe.aux_loss_weight=0.01", [3], marks=slow),
        # Stages are placed on the whole model. Then each has its own repeat.
        pytest.param(f"{LLAMA} model.num_layers=12 pp.stages=2 tp.size=2", [8, 5], marks=slow),
        pytest.param(f"{LLAMA} model.num_layers=12 pp.stages=2 pp.schedule=zero_bubble", [8, 5], marks=slow),
    ],
)
def test_each_layout_gets_the_program_of_the_whole_model(monkeypatch, keys, copies):
    assert copies_of_run(monkeypatch, "hardware=h100", *keys.split(), packed=True) == copies


@slow
@pytest.mark.parametrize("blocks", ["[!3]", "3", "1"])
def test_a_parallel_plan_that_names_single_blocks_makes_them_differ(monkeypatch, blocks):
    job = Job(compose(["hardware=h100", "tp.size=2", "train.seq_len=64", *LLAMA.split()]))
    styles = {"gate_proj": "column", "up_proj": "column", "down_proj": "row"}
    plan = {f"model.layers.{blocks}.mlp.{name}": style for name, style in styles.items()}
    target = target_of(job, job.recipe.batch_shape(False), machine_for(job))
    assert num_copies(monkeypatch, model_of(job, weights=False).module, target, parallel_plan=plan) == []


@slow
@pytest.mark.parametrize("training", [True, False])
def test_on_cpus_and_in_evaluation(monkeypatch, training):
    keys = f"{LLAMA} launch.nproc_per_node=2 inductor.mode=regional".split()
    assert copies_of_run(monkeypatch, *keys, training=training) == [3]


_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"


@slow
@pytest.mark.parametrize(
    ("family", "kinds", "copies"),
    [
        ("gemma2", [_SLIDING, _FULL] * 5, [4]),
        ("gemma3_text", [_SLIDING, _SLIDING, _FULL] * 5, [6]),
        # One window among blocks that are otherwise the same.
        ("gemma2", [*[_FULL] * 5, _SLIDING, *[_FULL] * 5], [4]),
        ("qwen3_5_text", [_LINEAR, _LINEAR, _FULL] * 5, [6]),
    ],
)
def test_windows_and_hybrids_repeat_by_their_pattern(monkeypatch, tmp_path, family, kinds, copies):
    config = {"model_type": family, "num_hidden_layers": len(kinds), "layer_types": kinds, **_SIZES}
    config |= {"vocab_size": 256, "head_dim": 16, "sliding_window": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    keys = f"model.pretrained={tmp_path}", "hardware=h100", "lora.rank=4"
    assert copies_of_run(monkeypatch, *keys, packed=True) == copies


@slow
@pytest.mark.parametrize("keys", ["hardware=h100", "launch.nproc_per_node=2 cp.size=2"])
def test_with_prefix_trees(monkeypatch, keys):
    assert copies_of_run(monkeypatch, *f"{LLAMA} {keys}".split(), packed=True, trees=True) == [3]


@slow
def test_a_teacher_has_a_repeat_of_its_own(monkeypatch, tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 8, "vocab_size": 256, **_SIZES}
    (tmp_path / "config.json").write_text(json.dumps(config))
    keys = f"{LLAMA} hardware=h100 tp.size=2 objective=distill objective.teacher={tmp_path}"
    assert copies_of_run(monkeypatch, *keys.split(), packed=True) == [3 + 4]


class _Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.linear, self.gain = nn.Linear(8, 8), gain

    def forward(self, x, shared):
        return x + self.linear(x * shared).tanh() * self.gain


class _Stack(nn.Module):
    def __init__(self, gains=(2,) * 9, tied=(), frozen=(), tapped=()):
        super().__init__()
        self.embedding, self.head, self.tapped = nn.Embedding(16, 8), nn.Linear(8, 16), tapped
        self.shared = nn.Parameter(torch.ones(8))
        self.blocks = nn.ModuleList(map(_Block, gains))
        for index in tied:
            self.blocks[index].linear.weight = self.blocks[tied[0]].linear.weight
        for index in frozen:
            self.blocks[index].requires_grad_(False)

    def forward(self, tokens):
        x, taps = self.embedding(tokens), []
        for index, block in enumerate(self.blocks):
            x = block(x, self.shared)
            taps += [x] if index in self.tapped else []
        return self.head(sum(taps, x))


_TARGET = CompileSpec.of(PassConfig(), BatchShape(2, 1, 4), 1, Hardware(), torch.device("cpu"))


@pytest.mark.parametrize(
    ("differences", "copies"),
    [
        ({}, [5]),
        ({"gains": (2, 2, 2, 2, 3, 2, 2, 2, 2)}, [2]),
        ({"gains": range(9)}, []),
        ({"frozen": [4]}, [2]),
        pytest.param({"gains": (2, 2, 2, 2, 2.0, 2, 2, 2, 2)}, [2], marks=slow),
        pytest.param({"tied": [4, 8]}, [2], marks=slow),
        pytest.param({"tapped": [3]}, [1], marks=slow),
        pytest.param({"tapped": range(9)}, [], marks=slow),
    ],
    ids=str,
)
def test_blocks_that_only_look_alike_are_not_copied(monkeypatch, differences, copies):
    assert num_copies(monkeypatch, _Stack(**differences), _TARGET) == copies


def test_a_pass_that_treats_one_block_apart_sends_the_whole_model_through_again(monkeypatch):
    def tag_one_block(self, step):
        for node in step.nodes():
            if label(node).block == "blocks.1" and node.target is torch.ops.aten.tanh.default:
                relabel(node, recompute=True)

    monkeypatch.setattr(CheapRecompute, "run", tag_one_block)
    assert num_copies(monkeypatch, _Stack(), _TARGET) == []
