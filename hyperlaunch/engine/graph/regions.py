"""Compile regions with Inductor: once for each machine, shared out among its ranks, and kept on disk."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch.fx import Graph, GraphModule, Node

from hyperlaunch.compat import cat_in_place, compile_to_file, inductor_settings, load_compiled, traced
from hyperlaunch.distributed.device import device_name
from hyperlaunch.engine.graph.strides import AS_RESHAPE
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.graph.ir.effects import base, op_name
from hyperlaunch.graph.ir.op_table import is_matmul
from hyperlaunch.graph.ir.regions import IN_REGIONS, Region
from hyperlaunch.graph.ir.step import label, tensors, value
from hyperlaunch.machine.cache import hold, recount
from hyperlaunch.machine.folders import cache_folder, replacing
from hyperlaunch.version import __version__

aten = torch.ops.aten
_INDEXING = ("gather", "scatter", "index", "embedding", "take")  # the beginnings of ops' names
_SHIFTS = ("add", "sub", "rsub", "neg")


def compile_regions(
    regions: Sequence[Region], device: torch.device
) -> tuple[dict[Region, Callable[..., Any]], int]:
    """A function for each region, and how many of them this rank had to compile."""
    if not regions:
        return {}, 0
    machine = (torch.__version__, device_name(device), device.index, torch.backends.cpu.get_cpu_capability())
    settings = (
        __version__,
        torch.get_num_threads(),
        torch.get_float32_matmul_precision(),
        inductor_settings(),
    )
    folder = cache_folder("regions") / hashlib.sha256(repr((machine, settings)).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    functions: dict[Region, Callable[..., Any]] = {}
    num_compiled = 0
    # The largest first. A rank takes whatever no other is working on, then waits for the rest.
    # Code for a GPU names its device, so GPUs share only Triton's binaries: each starts at another region.
    ordered = sorted(regions, key=lambda region: -len(region.graph.nodes))
    first = (device.index or 0) % len(ordered)
    for blocking in (False, True):
        for region in ordered[first:] + ordered[:first]:
            if region in functions:
                continue
            file = folder / region.digest
            hold(file)
            if not file.exists():
                try:
                    with FileLock(f"{file}.lock", blocking=blocking):
                        if not file.exists():
                            functions[region] = _compile(region, file)
                            num_compiled += 1
                except Timeout:
                    continue
            if blocking and region not in functions:
                try:
                    functions[region] = load_compiled(file)
                except Exception:  # a damaged entry can fail in any way, and it can be made again
                    functions[region] = _compile(region, file)
                    num_compiled += 1
    if num_compiled:
        recount()  # Inductor's own files have grown too.
    return functions, num_compiled


def _compile(region: Region, file: Path) -> Callable[..., Any]:
    try:
        with replacing(file) as draft:
            return compile_to_file(*module_of(region), draft, tunes_now=not shifts_indices(region.graph))
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A restart would only compile the same region again.
        place = label(region.graph.output_node().prev).block or "the model"
        reason = str(error).strip().partition("\n")[0]
        raise HyperlaunchError(
            f"Inductor could not compile a part of {place}: {type(error).__name__}: {reason.rstrip('.!')}. "
            "inductor.mode=none trains without it."
        ) from error


def shifts_indices(graph: Graph) -> bool:
    """Whether GPU kernels might read out of bounds if their integers were zeros, as in `x.gather(ends - 1)`.

    Inductor makes up such inputs to tune kernels, and a failed check of an index would end the CUDA context.
    """
    calls = [node for node in graph.nodes if node.op == "call_function"]
    shifted = [x for node in calls if op_name(node) in _SHIFTS for x in tensors(value(node))]
    is_shifting = any(x.is_cuda and not x.is_floating_point() for x in shifted)
    return is_shifting and any(op_name(node).startswith(_INDEXING) for node in calls)


def module_of(region: Region) -> tuple[GraphModule, list[torch.Tensor]]:
    """What Inductor gets, and tensors that are laid out as its inputs."""
    graph = Graph()
    graph.output(graph.graph_copy(region.graph, {}))
    likes = [value(node) for node in graph.find_nodes(op="placeholder")]
    for node in filter(_joins_for_a_matmul, graph.find_nodes(op="call_function", target=aten.cat.default)):
        node.target = cat_in_place()
    replacements = IN_REGIONS | AS_RESHAPE
    for node in graph.nodes:
        node.meta, node.target = {}, replacements.get(node.target, node.target)
    module = GraphModule(torch.nn.Module(), graph)
    has_functions = any(IN_REGIONS.get(x.target, x.target) is not x.target for x in region.graph.nodes)
    return (traced(module, likes) if has_functions else module), likes


def _joins_for_a_matmul(cat: Node) -> bool:
    """Whether equal parts, such as the gate's and up's gradients, are joined. A CPU needs no help."""
    kinds = {(x.shape, x.dtype) for x in map(value, cat.all_input_nodes)}
    if not value(cat).is_cuda or len(kinds) > 1:
        return False
    return any(base(x) is cat for node in cat.graph.nodes if is_matmul(node) for x in node.all_input_nodes)
