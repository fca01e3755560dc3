"""The ops whose effect on each dimension is known, and rewriting the others in terms of them."""

from typing import Any

import torch

from hyperlaunch.compat import OpOverload, is_composite
from hyperlaunch.graph.capture.mutations import remove_mutations
from hyperlaunch.graph.ir.recorder import Recorder
from hyperlaunch.graph.ir.step import StepGraph


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _names(
    "to type_as contiguous detach alias masked_fill where zeros_like ones_like full_like empty_like "
    "leaky_relu elu softplus hardtanh hardswish hardsigmoid mish rsub floor_divide view_as_real"
)
RESHAPES = _names("reshape unsqueeze squeeze flatten unflatten")
TRANSPOSES = _names("permute transpose t numpy_T mT movedim swapaxes")
# These work along the dims that their `dim` or `dims` argument names, and on each other index alone.
_ALONG = _names(
    "slice narrow select split split_with_sizes chunk unbind cat stack softmax log_softmax sum "
    "mean amax amin "
    "max min var std var_mean logsumexp linalg_vector_norm cumsum roll flip glu topk sort "
    "argmax index_select "
    "repeat_interleave slice_scatter select_scatter"
)
NEW = _names("new_zeros new_ones new_full new_empty")
PRODUCTS = _names("matmul mm bmm")
_OTHERS = _names(
    "linear embedding scaled_dot_product_attention layer_norm pad constant_pad_nd conv1d expand addmm "
    "view_as_complex repeat"
)
_KNOWN = ELEMENTWISE | RESHAPES | TRANSPOSES | _ALONG | NEW | PRODUCTS | _OTHERS


def touched_dims(name: str, call: dict[str, Any], num_dims: int) -> list[int]:
    """The dims along which an op mixes or moves elements. An empty list means that it may be any."""
    if name in _ALONG:
        dims = call.get("dim", call.get("dims"))
        return [dims] if isinstance(dims, int) else list(dims or [])
    if name in ("pad", "constant_pad_nd"):
        return [-1 - index // 2 for index, amount in enumerate(call["pad"]) if amount]
    if name == "repeat" and len(call["repeats"]) == num_dims:
        return [dim for dim, times in enumerate(call["repeats"]) if times != 1]
    if name == "layer_norm":
        return list(range(-len(call["normalized_shape"]), 0))
    return {"linear": [-1], "addmm": [-1], "view_as_complex": [-1], "conv1d": [-2, -1]}.get(name, [])


class _Decomposer(Recorder):
    def handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.__name__.partition(".")[0]
        with self:
            if name in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype):
                return args[0].reshape(args[1])
            if isinstance(func, OpOverload) and _needs_decomposing(func):
                return func.decompose(*args, **kwargs)
        return super().handle(func, args, kwargs)


def _needs_decomposing(op: OpOverload) -> bool:
    is_known = op.__name__.partition(".")[0] in _KNOWN or torch.Tag.pointwise in op.tags
    return not is_known and is_composite(op)


def decomposed(step: StepGraph) -> torch.fx.Graph:
    """The graph with the composite ops that have no rule written out, since their parts may have one."""
    graph = step.graph
    if any(isinstance(node.target, OpOverload) and _needs_decomposing(node.target) for node in graph.nodes):
        recorder = _Decomposer(step)
        with recorder.recording():
            recorder.replay(graph, recorder.run)
        remove_mutations(step)
    return step.graph
