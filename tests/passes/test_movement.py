"""Bucketing and overlap move collectives, and never change a result."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.fx import map_arg

from hyperlaunch.graph.analysis.timeline import Timeline, wait_of
from hyperlaunch.graph.ir import ops, verifier
from hyperlaunch.graph.ir.op_table import is_compute_bound
from hyperlaunch.graph.ir.step import label, value
from hyperlaunch.passes.rank.bucketing import Bucketing
from hyperlaunch.passes.rank.launch_and_wait import LaunchAndWait
from hyperlaunch.passes.rank.overlap import Overlap
from tests.graph.building import Builder
from tests.layouts import Case, launches

pytestmark = pytest.mark.long

aten = torch.ops.aten


def random_step(seed):
    pick = random.Random(seed)
    keys = {
        "bucketing": {"size_mb": pick.choice([None, 2e-4, 1.0])},
        "overlap": {"prefetch_mb": pick.choice([2e-4, 9.0])},
    }
    build = Builder(keys, fsdp=2, tp=2)
    values = [build.state(f"x{index}") for index in range(4)]
    for _ in range(40):
        a, b, kind = pick.choice(values), pick.choice(values[-4:]), pick.random()
        if kind < 0.15:
            build.label = replace(build.label, unit=build.label.unit + 1)
        elif kind < 0.4:
            values.append(
                build(pick.choice([aten.mm.default, aten.sub.Tensor]), build(aten.sin.default, a), b)
            )
        elif kind < 0.52:
            values.append(build(aten.t.default, a))
        elif kind < 0.58:
            build(aten.add_.Tensor, build(aten.select.int, a, 0, pick.randrange(4)), 1.0)
        elif kind < 0.7:
            values.append(build(ops.permute, a, "tp", 2, 1))
        else:
            values.append(build(ops.all_reduce, pick.choice([a, b]), pick.choice(["tp", "fsdp"]), 2, "sum"))
    for index, node in enumerate(values):
        build(ops.set_gradient, node, "x0") if index % 2 else build(ops.add_loss, node)
    LaunchAndWait().run(build.step)
    return build.step


def interpret(step, reads_late):
    """A collective may read its inputs at any time from its launch to its wait."""
    torch.manual_seed(0)
    inputs = {name: torch.randn(4, 4) for name in sorted(step.state)}
    values, results = {}, {}

    def exchange(collective, tensors):
        return [x.flip(0).contiguous() * (2 + len(repr(collective))) for x in tensors]

    for node in step.nodes():
        args = map_arg(node.args, values.__getitem__)
        if node.op == "placeholder":
            values[node] = inputs[node.meta["input"].name]
        elif node.target is ops.launch:
            values[node] = args if reads_late else exchange(*args)
        elif node.target is ops.wait:
            values[node] = exchange(*args[0]) if reads_late else args[0]
        elif node.target in (ops.set_gradient, ops.add_loss):
            results[node.name] = args[0].clone()
        elif node.op != "output":
            values[node] = node.target(*args)
    return results


def test_random_graphs_keep_their_results():
    num_merged = num_overlapping = 0
    for seed in range(60):
        step = random_step(seed)
        expected, before = interpret(step, False), len(launches(step))
        for graph_pass in (Bucketing(), Overlap()):
            graph_pass.run(step)
            assert not list(verifier.faults(step, Counter())), seed
            for reads_late in (False, True):
                found = interpret(step, reads_late)
                assert all(torch.equal(found[name], expected[name]) for name in expected), seed
        num_merged += before - len(launches(step))
        num_overlapping += len(overlapping(step))
    assert num_merged > 100
    assert num_overlapping > 30


def overlapping(step):
    """The launches with a matmul or attention before their wait."""
    found = []
    for timeline in map(Timeline, step.graphs):
        for launch in timeline.launches:
            if any(
                map(
                    is_compute_bound, timeline.anchors[timeline.slot[launch] : timeline.slot[wait_of(launch)]]
                )
            ):
                found.append(launch)
    return found


def tiny(world_size=2, **keys):
    shape = {"dim": 128, "ffn_dim": 384, "num_layers": 4, "tie_embeddings": False}
    return Case(keys, shape=shape, length=128, rows=8).graph(world_size)


def test_bucketing_cuts_collectives_fivefold():
    assert len(launches(tiny(bucketing={"enabled": False}))) >= 5 * len(launches(tiny()))


def test_a_bucket_keeps_to_its_size():
    step = tiny(bucketing={"size_mb": 0.25})
    sizes = [
        x.args[0].num_bytes(step.target.mesh, list(map(value, x.args[1])))
        for x in launches(step)
        if x.args[1][1:]
    ]
    assert 2**17 < max(sizes) <= 2**18


@pytest.mark.parametrize("keys", [{"overlap": {"enabled": False}}, {"overlap": {"prefetch_mb": 0}}])
def test_without_overlap_each_wait_follows_its_launch(keys):
    assert not overlapping(tiny(**keys))


def test_only_what_begins_or_ends_the_step_is_exposed():
    step = tiny(fsdp={"reshard_after_forward": True})
    exposed = [(x.args[0].kind, label(x).block) for x in launches(step) if x not in overlapping(step)]
    assert exposed == [("all_gather", ""), ("reduce_scatter", "model.layers.0"), ("reduce_scatter", "")]


def test_each_pipeline_stage_buckets_and_overlaps():
    step = tiny(4, pp={"stages": 2})
    assert {(label(x).virtual_stage, x.args[0].kind) for x in overlapping(step)} >= {
        (virtual_stage, kind) for virtual_stage in (0, 1) for kind in ("all_gather", "reduce_scatter")
    }
    assert {label(x).when for x in launches(step, "all_gather")} == {"first"}
    assert {label(x).when for x in launches(step, "reduce_scatter")} == {"last"}
