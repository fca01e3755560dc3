"""Keep a frozen embedding of a quantized model in the host's memory, which has the tokens too.

    y = embedding(w, tokens)          y = look_up_on_host(w, tokens on the host)

Only the rows that a micro-batch picks travel to the GPU. No value changes, and nothing waits.
"""

import torch
from torch import Tensor
from torch.fx import Node

from hyperlaunch.graph.ir.ops import define_kernel
from hyperlaunch.graph.ir.recorder import NodeExpander
from hyperlaunch.graph.ir.step import InputKind, StepGraph, label, num_bytes, state_name, value
from hyperlaunch.passes.base import GraphPass


def _look_up(table: Tensor, tokens: Tensor, device: torch.device) -> Tensor:
    rows = torch.empty((*tokens.shape, table.shape[1]), dtype=table.dtype, pin_memory=True)
    torch.index_select(table, 0, tokens.flatten(), out=rows.flatten(0, -2))
    return rows.to(device, non_blocking=True)


look_up_on_host = define_kernel(
    "look_up_on_host",
    "(Tensor table, Tensor tokens, Device device) -> Tensor",
    _look_up,
    lambda table, tokens, device: table.new_empty((*tokens.shape, table.shape[1]), device=device),
)


class HostEmbedding(GraphPass):
    name = "host_embedding"
    requires = ("differentiate",)

    def run(self, step: StepGraph) -> str:
        config, mesh = step.target.config, step.target.mesh
        if step.target.hardware.device != "cuda" or not any(spec.quantize for spec in step.state.values()):
            return "only for a quantized model on GPUs"
        if config.inductor.cuda_graphs:
            return "a replayed graph does no work on the host"
        if config.fsdp.enabled and mesh.size(mesh.shard_axes) > 1:
            return "the ranks share the embedding"
        lookups = step.graph.find_nodes(op="call_function", target=torch.ops.aten.embedding.default)
        size = sum(_move(step, lookup) for lookup in lookups if _may_move(step, lookup))
        return f"{size / 2**20:.1f} MiB stay on the host"


def _may_move(step: StepGraph, lookup: Node) -> bool:
    table, tokens = lookup.all_input_nodes
    name, source = state_name(table), tokens.meta.get("input")
    if name is None or source is None or source.kind is not InputKind.FEED or source.name != "tokens":
        return False
    spec = step.state[name]
    is_whole = spec.is_parameter and not spec.splits and not spec.quantize
    return is_whole and not spec.trainable and len(table.users) == 1 and not label(lookup).block


def _move(step: StepGraph, lookup: Node) -> int:
    """Returns the table's bytes."""
    table, device = lookup.all_input_nodes[0], value(lookup).device
    step.state[table.meta["input"].name].on_host = True
    with step.fake_mode:
        table.meta["val"] = torch.empty_like(value(table), device="cpu")
    expander = NodeExpander(step)
    expander.expand(lookup, lambda rows, tokens, *_: look_up_on_host(rows, expander.on_host(tokens), device))
    return num_bytes(table)
