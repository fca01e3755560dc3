"""Merge the collectives of one kind, group and type. A bucket is a list of tensors: nothing is copied.

    launch(all_gather, [a]); launch(all_gather, [b])          launch(all_gather, [a, b])

Gathers join at the first one's place, and reductions at the last one's.

Gradients in buckets are those of PyTorch's data parallelism (Li et al., 2020, arXiv:2006.15704).
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, cast

from torch.fx import Node

from hyperlaunch.config.collectives import AllGather, ReduceScatter
from hyperlaunch.graph.analysis.cost import link_bytes_per_second
from hyperlaunch.graph.analysis.timeline import Timeline, wait_of
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.step import CompileSpec, StepGraph, label, restore_order, value
from hyperlaunch.passes.base import GraphPass
from hyperlaunch.passes.rank.launch_and_wait import start


@dataclass
class _Bucket:
    launches: list[Node] = field(default_factory=list)
    num_bytes: int = 0
    earliest: int = 0
    latest: int = 2**62


class Bucketing(GraphPass):
    name = "bucketing"
    requires = ("launch_and_wait",)

    def run(self, step: StepGraph) -> str:
        before = sum(node.target is ops.launch for node in step.nodes())
        for graph in step.graphs if before > 1 else ():
            # One depth at a time: collectives that feed each other can then never wait for each other.
            timeline = Timeline(graph)
            for depth in range(1, max(timeline.depth.values(), default=0) + 1):
                if _merge(timeline, depth, step.target):
                    restore_order(graph)
                    timeline = Timeline(graph)
        return f"{before} collectives to {sum(node.target is ops.launch for node in step.nodes())}"


def _merge(timeline: Timeline, depth: int, target: CompileSpec) -> bool:
    """Whether any were merged."""
    buckets: dict[tuple[Any, ...], list[_Bucket]] = defaultdict(lambda: [_Bucket()])
    for launch in timeline.launches:
        if timeline.depth[launch] != depth or ops.tables_of(launch):
            continue
        collective, inputs = ops.launched(launch)
        earliest = max([timeline.earliest[launch], *(timeline.slot.get(x, 0) for x in inputs)])
        latest, size = timeline.latest[launch], collective.num_bytes(target.mesh, [value(x) for x in inputs])
        kin = buckets[collective, value(inputs[0]).dtype, label(launch).when, label(launch).phase]
        fits = max(kin[-1].earliest, earliest) <= min(kin[-1].latest, latest)
        if kin[-1].launches and not (fits and _has_room(kin[-1], launch, size, target)):
            kin.append(_Bucket())
        bucket = kin[-1]
        bucket.launches.append(launch)
        bucket.num_bytes += size
        bucket.earliest, bucket.latest = max(bucket.earliest, earliest), min(bucket.latest, latest)
    merged = [bucket for kin in buckets.values() for bucket in kin if bucket.launches[1:]]
    for bucket in merged:
        first, last = (timeline.slot[bucket.launches[i]] for i in (0, -1))
        _join(
            bucket.launches, timeline.anchors[last if last <= bucket.latest else max(first, bucket.earliest)]
        )
    return bool(merged)


def _join(launches: list[Node], before: Node) -> None:
    inputs, results, sections = [], [], []
    for launch in launches:
        collective, own = ops.launched(launch)
        for result in wait_of(launch).users:
            index = cast(int, result.args[1])
            inputs.append(own[index])
            results.append(result)
            sections.append((getattr(collective, "sections", ()) or [()] * len(own))[index])
    if isinstance(collective, AllGather | ReduceScatter):
        collective = replace(collective, sections=sections)
    if results:
        start(collective, inputs, results, before, label(launches[0]))
    for launch in launches:
        launch.graph.erase_node(wait_of(launch))
        launch.graph.erase_node(launch)


def _has_room(bucket: _Bucket, launch: Node, size: int, target: CompileSpec) -> bool:
    limit_mb = target.config.bucketing.size_mb
    if limit_mb is not None:
        return bucket.num_bytes + size <= limit_mb * 2**20
    if label(launch).unit == label(bucket.launches[-1]).unit:
        return True
    members = ops.launched(launch)[0].members(target.mesh, 0)
    return bucket.num_bytes < 1e-6 * target.hardware.latency_us * link_bytes_per_second(members, target)
