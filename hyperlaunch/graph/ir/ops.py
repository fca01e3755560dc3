"""The ops that a step's graph holds besides torch's own.

Each collective's gradient is its true adjoint. The loss is then the sum of every rank's share, and the
gradient of a value that several ranks hold is the sum of theirs.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hyperlaunch.config.collectives import (
    KINDS,
    AllGather,
    AllReduce,
    Collective,
    Permute,
    RaggedAllToAll,
    ReduceScatter,
)
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.nn.experts.routed import Activation, Experts, mix_plainly


def _define(signature: str, fake: Callable[..., Any], adjoint: Callable[..., Tensor] | None = None) -> Any:
    name = signature.partition("(")[0]
    torch.library.define(f"hyperlaunch::{name}", signature.removeprefix(name))
    torch.library.register_fake(f"hyperlaunch::{name}", fake)

    def remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.arguments = inputs[1:]

    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        assert adjoint is not None
        return (adjoint(gradient, *ctx.arguments), *[None] * len(ctx.arguments))

    if adjoint:
        torch.library.register_autograd(f"hyperlaunch::{name}", backward, setup_context=remember)
    return getattr(torch.ops.hyperlaunch, name).default


def define_kernel(name: str, signature: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An op that runs by itself, and not through the executor."""
    torch.library.define(f"hyperlaunch::{name}", signature)
    torch.library.impl(f"hyperlaunch::{name}", "default", run)
    torch.library.register_fake(f"hyperlaunch::{name}", fake)
    return getattr(torch.ops.hyperlaunch, name).default


def _same(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _joined(x: Tensor, axes: str, size: int) -> Tensor:
    return x.new_empty((x.shape[0] * size, *x.shape[1:]))


def _split(x: Tensor, axes: str, size: int) -> Tensor:
    return x.new_empty((x.shape[0] // size, *x.shape[1:]))


def _product(a: Tensor, b: Tensor, is_wide: bool = True) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]), dtype=torch.float32 if is_wide else a.dtype)


def _nothing(*_: Any) -> None:
    return None


def _define_collective(kind: type[Collective]) -> Any:
    """The op `kind(x, axes, size, ...)`. `axes` is text, as in "fsdp+cp", and `size` counts their ranks."""

    def result(x: Tensor, axes: str, size: int, *details: Any) -> Tensor:
        collective = kind(axes_of(axes), *details)
        return x.new_empty(collective.result_shape(x.shape, size), dtype=collective.result_dtype(x.dtype))

    def backward(gradient: Tensor, axes: str, size: int, *details: Any) -> Tensor:
        adjoint = kind(axes_of(axes), *details).adjoint()
        _, *own_fields = [getattr(adjoint, field.name) for field in fields(adjoint) if not field.kw_only]
        return OP_OF[type(adjoint)](gradient, axes, size, *own_fields)

    arguments = ", ".join(["Tensor x", "str axes", "int size", *kind.arguments])
    return _define(f"{kind.kind}({arguments}) -> Tensor", result, backward)


OP_OF: dict[type[Collective], Any] = {kind: _define_collective(kind) for kind in KINDS}
ragged_all_to_all: Any = _define(
    "ragged_all_to_all(Tensor x, str axes, int size, int usual_rows, int input_rows, int result_rows, "
    "bool is_return, Tensor table) -> Tensor",
    lambda x, axes, size, usual, rows, result_rows, *_: x.new_empty((result_rows, *x.shape[1:])),
    lambda gradient, axes, size, usual, rows, result_rows, is_return, table: ragged_all_to_all(
        gradient, axes, size, usual, result_rows, rows, not is_return, table
    ),
)
COLLECTIVES = {op: kind for kind, op in OP_OF.items()} | {ragged_all_to_all: RaggedAllToAll}
all_gather = OP_OF[AllGather]
reduce_scatter = OP_OF[ReduceScatter]
all_reduce = OP_OF[AllReduce]
permute = OP_OF[Permute]

# This rank's share of dim 0, and that share back in its place among zeros.
own_rows: Any = _define(
    "own_rows(Tensor x, str axes, int size) -> Tensor", _split, lambda *args: spread_rows(*args)
)
spread_rows: Any = _define("spread_rows(Tensor x, str axes, int size) -> Tensor", _joined)

# A value that crosses into a virtual stage of the pipeline from the one before, or its gradient going back.
handoff: Any = _define("handoff(Tensor x, int virtual_stage) -> Tensor", _same, lambda *args: handoff(*args))

# In fp32, the sum of x, or of a @ b, over the step's micro-batches so far.
accumulate = _define("accumulate(Tensor x) -> Tensor", _same)
accumulate_product = _define("accumulate_product(Tensor a, Tensor b) -> Tensor", _product)
# total + a @ b, and total with rows added at an index. Both use up `total`: the result takes its memory.
# With `count`, which is on the host, the rows of b from `count - start` on add nothing, and may be skipped.
add_product = _define(
    "add_product(Tensor? total, Tensor a, Tensor b, Tensor? count=None, int start=0, bool is_wide=False) "
    "-> Tensor",
    lambda total, a, b, count=None, start=0, is_wide=False: _product(a, b, is_wide),
)
add_rows = _define("add_rows(Tensor total, Tensor index, Tensor rows) -> Tensor", _same)
# For rings, where `shift` counts the places from this rank to the one whose tokens are meant.
# `total` is [batch, ranks, tokens, features]. It gets x @ matrix as that rank's part, and is used up.
put_product = _define(
    "put_product(Tensor? total, Tensor x, Tensor matrix, str axes, int size, int shift) -> Tensor",
    lambda total, x, matrix, axes, size, shift: x.new_empty((len(x), size, x.shape[1], matrix.shape[1])),
)
# That rank's part of x, which is [batch, ranks, tokens, features], times the matrix.
product_for = _define(
    "product_for(Tensor x, Tensor matrix, str axes, int size, int shift) -> Tensor",
    lambda x, matrix, *_: x.new_empty((len(x), x.shape[2], matrix.shape[1])),
)
# What a gather gives, from the parts of the ranks 0, 1, 2, ... places on.
in_rank_order = _define(
    "in_rank_order(Tensor[] parts, str axes, int size) -> Tensor",
    lambda parts, *rest: _joined(parts[0], *rest),
)
# A copy of some rows. It stays outside regions, so that every chunk of the loss is the same region.
take_rows = _define(
    "take_rows(Tensor x, int start, int stop) -> Tensor",
    lambda x, start, stop: x.new_empty((stop - start, *x.shape[1:])),
)

# Copies in the host's memory. On a GPU the host waits here, once for all of them.
read_on_host: Any = define_kernel(
    "read_on_host",
    "(Tensor[] tensors) -> Tensor[]",
    lambda tensors: [
        part.view(x.shape).clone()
        for part, x in zip(
            torch.cat([x.flatten() for x in tensors]).cpu().split([x.numel() for x in tensors]),
            tensors,
            strict=True,
        )
    ],
    lambda tensors: [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in tensors],
)

# The step's results.
set_gradient = _define("set_gradient(Tensor x, str name) -> ()", _nothing)
# `total` is a feed that outlasts the step. A tower gets the gradient of its features this way.
add_to_feed = _define("add_to_feed(Tensor total, Tensor x) -> ()", _nothing)
# `term` names one of the objective's. Without it, x is added to the cross entropy.
add_loss = _define('add_loss(Tensor x, str term="") -> ()', _nothing)

# Backward begins at x, with this gradient. `lower_loss` adds these, and `differentiate` uses them up.
backward_from = _define("backward_from(Tensor x, Tensor gradient) -> ()", _nothing)

# Ops of the forward graph alone: `lower_attention`, `lower_experts` and `lower_loss` write them out.
# Of [batch, heads, sequence, width] inputs, the output and each query's log-sum-exp. `attention` names an
# `Attention`. A head's sink is a further score that has no value. `positions` restart with each document.
attend: Any = _define(
    "attend(Tensor q, Tensor k, Tensor v, str attention, Tensor[] operands, Tensor? sinks, "
    "Tensor? positions) -> (Tensor, Tensor)",
    lambda q, k, v, *_: (
        q.new_empty((len(q), q.shape[2], q.shape[1], v.shape[3])).transpose(1, 2),
        q.new_empty(q.shape[:3], dtype=torch.float32),
    ),
)
# The fields of `Experts`, for x of [tokens, width]. `form` has those of the activation, and LoRA's scale.
routed_experts: Any = define_kernel(
    "routed_experts",
    "(Tensor x, Tensor indices, Tensor weights, Tensor[] gate_up, Tensor[] down, Tensor? bias, float[] form) "
    "-> Tensor",
    lambda x, indices, weights, *rest: mix_plainly(x, indices, weights, experts_of(*rest)),
    _same,
)
# The summed loss. With `columns`, the logits are those columns of a vocabulary that is sharded over tp,
# -1 where padded. `share` is this rank's part of a loss that several ranks compute.
cross_entropy = _define(
    "cross_entropy(Tensor logits, Tensor labels, Tensor? columns, float share) -> Tensor",
    lambda logits, *_: logits.new_empty((), dtype=torch.float32),
)
# The logits are `gain * linear(hidden, weight, bias)`, and with `cap` they are `cap * tanh` of that.
chunked_cross_entropy = _define(
    "chunked_cross_entropy(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor? columns, "
    "float share, int num_chunks, float gain, float? cap) -> Tensor",
    lambda hidden, *_: hidden.new_empty((), dtype=torch.float32),
)
# `objectives/scores.py` has the `kinds`, which make the last dim. `own` and `teacher` each hold logits, or a
# linear layer's input, weight and bias. `forms` then has a gain, a cap or 0, and an added constant for each.
token_scores = _define(
    "token_scores(Tensor[] own, Tensor[] teacher, Tensor labels, Tensor? columns, str[] kinds, "
    "float temperature, float[] forms, int num_chunks) -> Tensor",
    lambda own, teacher, labels, columns, kinds, *_: labels.new_empty(
        (*labels.shape, len(kinds)), dtype=torch.float32
    ),
)


def _marker(name: str) -> Any:
    """A node's target that only the runtime can run."""

    def marker(*_: Any) -> Any:
        raise NotImplementedError(f"{name} runs only inside a step.")

    marker.__name__ = marker.__qualname__ = name
    return marker


launch = _marker("launch")  # launch(Collective, [tensors], *tables) starts it
wait = _marker("wait")  # wait(launch) gives its results
send = _marker("send")  # send(Message, [tensors])
receive = _marker("receive")  # receive(Message) gives the tensors
pause = _marker("pause")  # pause(phase): other micro-batches may run before this phase begins
region = _marker("region")  # region(Region, [tensors]) gives its results


def experts_of(gate_up: list[Tensor], down: list[Tensor], bias: Tensor | None, form: list[float]) -> Experts:
    is_gelu, alpha, limit, shift, is_interleaved, has_gate, lora_scale = form
    activation = Activation(bool(is_gelu), alpha, limit, shift, bool(is_interleaved), bool(has_gate))
    return Experts(list(gate_up), list(down), bias, activation, lora_scale)


def axes_of(text: str) -> tuple[str, ...]:
    return tuple(text.split("+"))


def group(mesh: Mesh, axes: Sequence[str]) -> tuple[str, int]:
    """The `axes` and `size` arguments of a collective's op."""
    return "+".join(axes), mesh.size(axes)


def collective_of(node: Node) -> Collective:
    """What a call of one of COLLECTIVES asks for."""
    kind: Any = COLLECTIVES[node.target]
    details = node.args[3 : len(node.args) - len(tables_of(node))]
    collective = kind(axes_of(str(node.args[1])), *details, **node.kwargs)
    rows = getattr(collective, "sections", ())
    return replace(collective, sections=[rows]) if rows else collective


def tables_of(node: Node) -> tuple[Any, ...]:
    """The host's tensors that a collective, or its `launch`, takes last."""
    return node.args[2:] if node.target is launch else node.args[-1:] * (node.target is ragged_all_to_all)


def launched(node: Node) -> tuple[Collective, list[Node]]:
    """The arguments of a `launch`. A `send` and a `region` also have their tensors second."""
    arguments: Any = node.args
    return arguments[0], list(arguments[1])
