"""All that the compiler knows about an op: what it costs, how it shards, and which dims it mixes.

An op that is not in the table gets what torch's tags and its FLOP registry say. Where they say nothing, the
op is never run on a shard, is taken to mix positions, and is named by `plan` as one that it could not cost.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.utils.flop_counter import FlopCounterMode

from hyperlaunch.compat import FLOP_FORMULAS, OpOverload, fake_mode_of, is_composite
from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.ir.step import named_arguments, tensors, value

Arguments = dict[str, Any]  # of a call, by name


class Kernel(Enum):
    """What an op's time is spent on."""

    MATMUL = auto()  # arithmetic at the rate of matmuls, as in convolutions too
    ATTENTION = auto()
    POINTWISE = auto()  # fuses into its neighbours
    FILL = auto()  # makes or pads a tensor, and fuses into its readers
    LOOKUP = auto()  # reads only the rows that it picks
    REDUCTION = auto()
    MEMORY = auto()  # reads its inputs and writes its result, once each
    UNKNOWN = auto()


class Sharding(Enum):
    """How an op runs on a shard. `sharding/rules.py` has the rewrite for each."""

    ELEMENTWISE = auto()  # broadcasts its operands against each other
    KEEP_DIMS = auto()  # keeps the dims of its first operand; another lends only its type
    NEW = auto()  # takes only the type and device of its operand
    RESHAPE = auto()
    EXPAND = auto()
    TRANSPOSE = auto()
    PRODUCT = auto()
    ADD_PRODUCT = auto()
    ALONG = auto()  # works along the dims that it `mixes`, and on each other index alone
    CAT = auto()
    STACK = auto()
    SCATTER = auto()  # writes its second operand into a part of its first
    BY_INDEX = auto()  # like ALONG, with further operands that have an entry for each of those other indices
    TABLE = auto()  # looks up each of its indices in its first operand, which is whole
    BY_AXIS = auto()  # the pass of each axis has its own way


def _any_dim(call: Arguments, num_dims: int) -> list[int]:
    return []


@dataclass(frozen=True)
class OpRule:
    kernel: Kernel
    sharding: Sharding | None = None  # without one, a composite op is decomposed before it is sharded
    mixes: Callable[[Arguments, int], list[int]] = _any_dim  # an empty list means that it may be any dim
    flops: Callable[[Node], float] | None = None
    needs_one_dtype: bool = False  # it does not promote its operands
    copies_input: bool = False  # outside a region, it makes a temporary of its input's size
    compiles_to_atomics: bool = False  # on a GPU, Inductor's kernel would add in no fixed order
    chooses: bool = False  # a change in its input's last bit may change its result wholly
    random_only_for_dropout: bool = False  # capture takes dropout out, so it then draws nothing

    @property
    def is_compute_bound(self) -> bool:
        """Nothing fuses into such a kernel, and its result is worth keeping for backward."""
        return self.kernel in (Kernel.MATMUL, Kernel.ATTENTION)


# The dims that ops mix.


def _dim_argument(call: Arguments, num_dims: int) -> list[int]:
    dims = call.get("dim", call.get("dims"))
    return [dims] if isinstance(dims, int) else list(dims or [])


def _last_dims(count: int) -> Callable[[Arguments, int], list[int]]:
    return lambda call, num_dims: list(range(-count, 0))


def _normalized_dims(call: Arguments, num_dims: int) -> list[int]:
    return list(range(-len(call["normalized_shape"]), 0))


def _padded_dims(call: Arguments, num_dims: int) -> list[int]:
    return [-1 - index // 2 for index, amount in enumerate(call["pad"]) if amount]


def _repeated_dims(call: Arguments, num_dims: int) -> list[int]:
    if len(call["repeats"]) != num_dims:
        return []
    return [dim for dim, times in enumerate(call["repeats"]) if times != 1]


# The multiplies and adds that ops do.


def _operands(node: Node) -> list[Tensor]:
    return [x for x in map_arg(node.args, value) if isinstance(x, Tensor)]


def _flops_by_torch(node: Node) -> float:
    """What torch's registry counts for the op, or for the ops that it is made of."""
    op: Any = node.target
    args, kwargs = map_arg((node.args, node.kwargs), value)
    if op.overloadpacket in FLOP_FORMULAS:
        return float(FLOP_FORMULAS[op.overloadpacket](*args, **kwargs, out_val=value(node)))
    with fake_mode_of(tensors(value(node))), torch.no_grad(), FlopCounterMode(display=False) as counter:
        op(*args, **kwargs)
    return float(counter.get_total_flops())


def _product_flops(node: Node) -> float:
    """The last two operands that are no scalars are the factors."""
    return 2.0 * value(node).numel() * [x for x in _operands(node) if x.dim()][-2].shape[-1]


def _ring_flops(node: Node) -> float:
    """Those of one rank's tokens."""
    rows, matrix = _operands(node)[-2:]
    return 2.0 * len(rows) * rows.shape[-2] * matrix.numel()


def _linear_flops(node: Node) -> float:
    return 2.0 * value(node).numel() * _operands(node)[0].shape[-1]


def _adapted_flops(node: Node) -> float:
    ups: Any = map_arg(node.args[3], value)
    return _linear_flops(node) + 2.0 * len(value(node)) * sum(up.numel() for up in ups)


def _grouped_product_flops(node: Node) -> float:
    """The groups share out a dim of an operand that is a matrix, so they add no work."""
    left, right = _operands(node)[:2]
    num_products = len(left) if left.dim() == right.dim() == 3 else 1
    return 2.0 * num_products * left.shape[-2] * left.shape[-1] * right.shape[-1]


def _output_layer_flops(node: Node) -> float:
    hidden, weight = _operands(node)[:2]
    return 2.0 * hidden.numel() * len(weight)


def _scores_flops(node: Node) -> float:
    sides: Any = map_arg(node.args[:2], value)
    return sum(2.0 * side[0].numel() * len(side[1]) for side in sides if len(side) > 1)


def _experts_flops(node: Node) -> float:
    """Under even routing. A row is multiplied by each matrix, and in backward again if that learns."""
    op: Any = node.target
    call = named_arguments(op, map_arg(node.args, value), node.kwargs)
    gate_up, down = ([weight[0].numel() for weight in call[name]] for name in ("gate_up", "down"))
    if "indices" in call:
        return 2.0 * call["indices"].numel() * (sum(gate_up) + sum(down))
    sizes = down if "kept" in call else gate_up
    if "learns" in call:
        learned = [size for size, learns in zip(gate_up + down, call["learns"], strict=False) if learns]
        sizes = gate_up + down + learned
    return 2.0 * call["schedule"][0] * sum(sizes)


def _scan_kernel_flops(node: Node) -> float:
    """In chunks of 64 tokens, whose own matmuls come on top. Backward computes the states again."""
    call = named_arguments(node.target, map_arg(node.args, value), node.kwargs)
    _, key, values, _, *beta = call["inputs"]
    with_states, in_chunks = (3, 4) if beta else (2, 2)
    num_passes = 3 if "gradient" in call else 1
    return 2.0 * num_passes * values.numel() * (with_states * key.shape[3] + in_chunks * 64)


def _convolution_backward_flops(node: Node) -> float:
    """Twice forward's. torch's own formula counts the weight's gradient as if there were no groups."""
    call = named_arguments(node.target, map_arg(node.args, value), node.kwargs)
    slid_over = call["input"] if call["transposed"] else call["grad_output"]
    return 4.0 * slid_over.numel() * call["weight"][0].numel()


def _attention_flops(node: Node) -> float:
    """Only the keys that a query sees count. torch's own formulas take all of them."""
    op: Any = node.target
    call = named_arguments(op, map_arg(node.args, value), node.kwargs)
    is_backward = "backward" in op.__name__
    query, key, values = _operands(node)[is_backward : is_backward + 3]
    if "num_keys" in call:
        num_keys = call["num_keys"]
    elif "attention" in call:
        num_keys = Attention.named(call["attention"]).mean_keys
    else:
        left = call.get("window_size_left")
        length, window = call.get("max_k") or key.shape[-2], None if left is None else left + 1
        num_keys = Attention(length, 1.0, bool(call.get("is_causal")), window).mean_keys
    # Backward computes the scores again, and then four products.
    widths = (3, 2) if is_backward else (1, 1)
    num_queries = query.numel() // query.shape[-1]
    return 2.0 * num_queries * num_keys * (widths[0] * query.shape[-1] + widths[1] * values.shape[-1])


def _scan_flops(node: Node) -> float:
    """A token writes to its head's state and reads from it. The delta rule also reads before it writes."""
    inputs = _operands(node)
    is_delta_rule = inputs[1].dim() == 4
    num_products, key = (3, inputs[1]) if is_delta_rule else (2, inputs[3])
    return 2.0 * num_products * value(node).numel() * key.shape[3]


def _along(kernel: Kernel, mixes: Callable[[Arguments, int], list[int]] = _dim_argument) -> OpRule:
    return OpRule(kernel, Sharding.ALONG, mixes)


_POINTWISE = OpRule(Kernel.POINTWISE, Sharding.ELEMENTWISE)
_ATTENTION = OpRule(Kernel.ATTENTION, flops=_attention_flops, random_only_for_dropout=True)
_MATMUL = OpRule(Kernel.MATMUL, flops=_product_flops, needs_one_dtype=True)
_LINEAR = replace(_MATMUL, sharding=Sharding.ALONG, mixes=_last_dims(1), flops=_linear_flops)
_COUNTED_BY_TORCH = replace(_MATMUL, flops=_flops_by_torch)

# A row holds for each overload that torch does not tag as pointwise, and those tags differ between releases.
# A name without a namespace is one of `aten`, and one with a dot is that overload alone.
_TABLE = {
    # Bound by arithmetic.
    "matmul mm bmm": replace(_MATMUL, sharding=Sharding.PRODUCT),
    "addmm": replace(_MATMUL, sharding=Sharding.ADD_PRODUCT, mixes=_last_dims(1)),
    "baddbmm hyperlaunch::add_product hyperlaunch::accumulate_product hyperlaunch::wide_product "
    "hyperlaunch::counted_product": _MATMUL,
    "hyperlaunch::put_product hyperlaunch::product_for": OpRule(Kernel.MATMUL, flops=_ring_flops),
    "linear": _LINEAR,
    "hyperlaunch::adapted_product": OpRule(Kernel.MATMUL, flops=_adapted_flops),
    "_scaled_mm": OpRule(Kernel.MATMUL, flops=_linear_flops),
    "hyperlaunch::expand_weight hyperlaunch::weight_in_float8": OpRule(Kernel.MEMORY),
    "_grouped_mm": OpRule(Kernel.MATMUL, flops=_grouped_product_flops),
    "hyperlaunch::routed_experts": OpRule(Kernel.MATMUL, Sharding.BY_INDEX, _last_dims(1), _experts_flops),
    "hyperlaunch::experts_features hyperlaunch::experts_output hyperlaunch::experts_backward": OpRule(
        Kernel.MATMUL, flops=_experts_flops
    ),
    "einsum conv2d conv3d": _COUNTED_BY_TORCH,
    "conv1d": replace(_COUNTED_BY_TORCH, sharding=Sharding.ALONG, mixes=_last_dims(2)),
    "convolution_backward": OpRule(Kernel.MATMUL, flops=_convolution_backward_flops),
    "scaled_dot_product_attention hyperlaunch::attend": replace(
        _ATTENTION, sharding=Sharding.BY_AXIS, needs_one_dtype=True
    ),
    "hyperlaunch::gated_delta_rule hyperlaunch::ssd_scan": OpRule(
        Kernel.MATMUL, Sharding.BY_AXIS, flops=_scan_flops
    ),
    "hyperlaunch::causal_conv": OpRule(Kernel.MEMORY, Sharding.BY_AXIS),
    "hyperlaunch::scan hyperlaunch::scan_backward": OpRule(Kernel.MATMUL, flops=_scan_kernel_flops),
    # It ends an attention that ran in pieces, so its result is the one that is worth keeping.
    "hyperlaunch::merge_pieces": OpRule(Kernel.ATTENTION, flops=lambda node: 0.0),
    "hyperlaunch::chunked_cross_entropy": OpRule(Kernel.MEMORY, flops=_output_layer_flops),
    "hyperlaunch::token_scores": OpRule(Kernel.MEMORY, flops=_scores_flops),
    # Each element alone. Those that torch tags as pointwise need no row.
    "_to_copy clone masked_fill silu gelu": _POINTWISE,
    "contiguous detach alias where full_like empty_like rsub floor_divide leaky_relu elu softplus hardtanh "
    "hardswish hardsigmoid log_sigmoid mish __and__ __or__ __xor__ __rshift__ __lshift__ "
    "max.other min.other": OpRule(Kernel.MEMORY, Sharding.ELEMENTWISE),
    "to type_as view_as_real": OpRule(Kernel.MEMORY, Sharding.KEEP_DIMS),
    # New tensors.
    "zeros_like ones_like": OpRule(Kernel.FILL, Sharding.ELEMENTWISE),
    "new_zeros": OpRule(Kernel.FILL, Sharding.NEW),
    "new_ones new_full new_empty": OpRule(Kernel.MEMORY, Sharding.NEW),
    "arange full zeros ones scalar_tensor slice_backward select_backward silu_backward": OpRule(Kernel.FILL),
    # Other shapes.
    "reshape unsqueeze squeeze flatten unflatten": OpRule(Kernel.MEMORY, Sharding.RESHAPE),
    "expand": OpRule(Kernel.MEMORY, Sharding.EXPAND),
    "permute transpose t numpy_T mT movedim swapaxes": OpRule(Kernel.MEMORY, Sharding.TRANSPOSE),
    "view_as_complex": _along(Kernel.MEMORY, _last_dims(1)),
    # Along some dims.
    "slice narrow select split split_with_sizes chunk unbind roll flip repeat_interleave softmax log_softmax "
    "cumsum glu": _along(Kernel.MEMORY),
    "topk sort argsort": replace(_along(Kernel.MEMORY), chooses=True),
    "max min argmax argmin": replace(_along(Kernel.REDUCTION), chooses=True),
    "sum mean amax amin var std var_mean linalg_vector_norm": _along(Kernel.REDUCTION),
    "logsumexp": replace(_along(Kernel.REDUCTION), copies_input=True),
    "layer_norm": replace(_along(Kernel.MEMORY, _normalized_dims), needs_one_dtype=True),
    "pad": _along(Kernel.MEMORY, _padded_dims),
    "constant_pad_nd": _along(Kernel.FILL, _padded_dims),
    "repeat": _along(Kernel.MEMORY, _repeated_dims),
    "cat": OpRule(Kernel.MEMORY, Sharding.CAT, _dim_argument),
    "stack": OpRule(Kernel.MEMORY, Sharding.STACK, _dim_argument),
    "slice_scatter select_scatter": OpRule(Kernel.MEMORY, Sharding.SCATTER, _dim_argument),
    # Rows by index.
    "embedding": OpRule(Kernel.LOOKUP, Sharding.BY_AXIS),
    "index_select": _along(Kernel.LOOKUP),
    "gather": OpRule(Kernel.LOOKUP, Sharding.BY_INDEX, _dim_argument),
    "scatter scatter_add": OpRule(Kernel.MEMORY, Sharding.BY_INDEX, _dim_argument),
    "hyperlaunch::read_on_host": OpRule(Kernel.MEMORY, chooses=True),
    "index": OpRule(Kernel.LOOKUP, Sharding.TABLE),
    "hyperlaunch::take_rows hyperlaunch::own_rows hyperlaunch::add_rows": OpRule(Kernel.LOOKUP),
    "hyperlaunch::look_up_on_host": OpRule(Kernel.LOOKUP),
    "embedding_dense_backward index_put": OpRule(Kernel.MEMORY, compiles_to_atomics=True),
    # Bound by memory. Those of torch's core set of ops need no row.
    "_safe_softmax _softmax_backward_data _log_softmax_backward_data glu_backward unfold_backward tril triu "
    "cumprod index_add searchsorted eye linspace reflection_pad1d_backward replication_pad1d "
    "replication_pad1d_backward softplus_backward log_sigmoid_forward log_sigmoid_backward "
    "hyperlaunch::cross_entropy hyperlaunch::accumulate hyperlaunch::spread_rows "
    "hyperlaunch::kernel_calls hyperlaunch::visible_blocks hyperlaunch::count_labels "
    "hyperlaunch::in_rank_order hyperlaunch::ancestors hyperlaunch::label_logprobs": OpRule(Kernel.MEMORY),
    # In the core set, but not bound by memory.
    "_cdist_forward _pdist_forward _fft_r2c _fft_c2r _fft_c2c": OpRule(Kernel.UNKNOWN),
}
_RULES = {
    name if "::" in name else f"aten::{name}": rule
    for names, rule in _TABLE.items()
    for name in names.split()
}


@cache
def rule_of(op: Any) -> OpRule:
    """The rule for a node's target."""
    if not isinstance(op, OpOverload):
        return OpRule(Kernel.UNKNOWN)
    name, tags = op.name().partition(".")[0], {tag.name for tag in op.tags}
    if "pointwise" in tags:
        return _POINTWISE
    name = op.name() if op.name() in _RULES else name
    if name in _RULES and _RULES[name].kernel is not Kernel.UNKNOWN:
        return _RULES[name]
    by_torch = _flops_by_torch if op.overloadpacket in FLOP_FORMULAS or is_composite(op) else None
    if "attention" in name.partition("::")[2]:  # torch has a pair of these for each kernel
        is_known = op.namespace in ("aten", "hyperlaunch")
        return _ATTENTION if is_known else OpRule(Kernel.ATTENTION, flops=by_torch)
    if op.overloadpacket in FLOP_FORMULAS:
        return OpRule(Kernel.MATMUL, flops=by_torch)
    if "reduction" in tags:
        return OpRule(Kernel.REDUCTION)
    is_memory_bound = "core" in tags and name not in _RULES
    return OpRule(Kernel.MEMORY if is_memory_bound else Kernel.UNKNOWN, flops=by_torch)


def flops(node: Node) -> float:
    formula = rule_of(node.target).flops
    return formula(node) if formula else 0.0


def is_costed(node: Node) -> bool:
    rule = rule_of(node.target)
    return rule.flops is not None or not (rule.kernel is Kernel.UNKNOWN or rule.is_compute_bound)


def is_compute_bound(node: Node) -> bool:
    return rule_of(node.target).is_compute_bound


def is_matmul(node: Node) -> bool:
    return rule_of(node.target).kernel is Kernel.MATMUL


def is_attention(node: Node) -> bool:
    return rule_of(node.target).kernel is Kernel.ATTENTION


def is_pointwise(node: Node) -> bool:
    return rule_of(node.target).kernel is Kernel.POINTWISE
