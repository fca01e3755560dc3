"""Keep what the passes have made of a step, so that a later launch need not run them.

An entry's key is the captured step itself, the passes, all of hyperlaunch's source and torch's build. The
model is captured in each launch, so no edit of it, of its config or of a library can go unnoticed. A step
with a pass, an op or an `autograd.Function` of somebody else's is not kept.
"""

import hashlib
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from hyperlaunch.graph.ir.pickling import NotPicklable, dumps, load_into
from hyperlaunch.graph.ir.step import StepGraph
from hyperlaunch.machine.cache import added, hold
from hyperlaunch.machine.folders import cache_folder, replacing
from hyperlaunch.passes.base import GraphPass, PassReport
from hyperlaunch.passes.forward.pack_documents import PackDocuments
from hyperlaunch.passes.order import PassPipeline
from hyperlaunch.passes.rank.audit import Audit

_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()  # as they were imported


def run_or_load(pipeline: PassPipeline, step: StepGraph, on_pass: Callable[[PassReport], None]) -> None:
    """As `pipeline.run`. The pass that reads the buffers runs always, as does that which asks other ranks."""
    if step.target.config.passes.extra:
        pipeline.run(step, on_pass)
        return
    names = [each.name for each in pipeline.passes]
    first = names.index(PackDocuments.name) + 1
    end = names.index(Audit.name) if Audit.name in names else len(names)
    pipeline.run(step, on_pass, part=slice(first))
    started, file = time.perf_counter(), _file_of(step, pipeline.passes[first:end])
    if file and _load(step, file):
        num_nodes = sum(len(graph.nodes) for graph in step.graphs)
        on_pass(PassReport("cache", time.perf_counter() - started, f"{end - first} passes spared", num_nodes))
    else:
        pipeline.run(step, on_pass, part=slice(first, end))
        if file:
            _store(step, file)
    pipeline.run(step, on_pass, part=slice(end, None))


def programs_folder() -> Path:
    return cache_folder("programs")


def _file_of(step: StepGraph, passes: Sequence[GraphPass]) -> Path | None:
    of_torch = torch.__version__, torch.version.git_version, torch.get_default_dtype()
    try:
        content = dumps(step, passes, _of_objective(step), of_torch, _SOURCE_DIGEST)
    except NotPicklable:
        return None
    return programs_folder() / hashlib.sha256(content).hexdigest()


def _of_objective(step: StepGraph) -> Any:
    """What is not in the graph already."""
    objective, tower = step.objective, step.objective.tower
    plain = vars(objective) | {"function": None, "teacher": objective.teacher is not None, "tower": None}
    return plain, step.inputs, tower and (tower.trains, [name for name in step.state if tower.holds(name)])


def _load(step: StepGraph, file: Path) -> bool:
    hold(file)
    try:
        load_into(step, zlib.decompress(file.read_bytes()))  # zlib has a checksum
    except Exception:  # a damaged entry can fail in any way, and it can be made again
        return False
    return True


def _store(step: StepGraph, file: Path) -> None:
    with suppress(OSError, NotPicklable):  # The cache may be full or read-only.
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as draft:
            draft.write_bytes(zlib.compress(dumps(step), 1))
        added(file)
