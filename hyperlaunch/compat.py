"""The one module that touches private torch names."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._higher_order_ops.flex_attention import create_fw_bw_graph, flex_attention
from torch._higher_order_ops.flex_attention import flex_attention_backward as flex_backward_op
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.autograd.function import _SingleLevelFunction
from torch.fx import Graph, Node, map_arg
from torch.fx.graph import _snake_case
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "TorchDispatchMode",
    "tree_leaves",
    "tree_map_only",
]

DEPENDS_ON_DATA = (DataDependentOutputException, DynamicOutputShapeException)
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
SCALED_MM = torch.ops.aten._scaled_mm.default
CAST = torch.ops.aten._to_copy.default
FLOP_FORMULAS = flop_registry  # by packet of overloads; `register_flop_formula` adds to it
FLASH_ATTENTION = torch.ops.aten._flash_attention_forward.default
FLASH_ATTENTION_BACKWARD = torch.ops.aten._flash_attention_backward.default
CUDNN_ATTENTION = torch.ops.aten._scaled_dot_product_cudnn_attention.default
CUDNN_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default
SAFE_SOFTMAX = torch.ops.aten._safe_softmax.default
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
# The matmuls and the attention kernels that an eager model reaches.
EXPENSIVE_OPS = [
    *(torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default),
    *(CPU_ATTENTION, CUDNN_ATTENTION, torch.ops.aten._scaled_dot_product_flash_attention.default),
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
]
FLEX_ATTENTION: Callable[..., Any] = flex_attention
_META = torch.device("meta")


# A fake tensor's op logs its traceback before it raises. Capture gives a message of its own.
logging.getLogger(FakeTensor.__module__).addFilter(
    lambda record: "failed while attempting" not in str(record.msg)
)


def schema(op: OpOverload) -> Any:
    return op._schema


def fake_mode_of(fakes: Sequence[Tensor]) -> Any:
    return detect_fake_mode(list(fakes)) or nullcontext()


def is_plain_fake(x: Any) -> bool:
    """A fake tensor that its shape, strides, type and device describe. torch knows the values of some."""
    return type(x) is FakeTensor and x.constant is None and x.layout is torch.strided and not x.is_complex()


def fake_like(like: Any, sharing: Tensor | None = None) -> Tensor:
    """A new tensor laid out as the plain fake `like`, in the memory of `sharing` or in its own."""
    shape, stride, offset = like.shape, like.stride(), like.storage_offset()
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        meta = torch.empty_strided(shape, stride, dtype=like.dtype, device=_META)
        if sharing is not None or offset:
            meta.set_((meta if sharing is None else sharing).untyped_storage(), offset, shape, stride)
        # What FakeTensor's constructor does, without its checks.
        fake = Tensor._make_subclass(
            FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=like.fake_device
        )
    torch._C._set_throw_on_mutable_data_ptr(fake)
    vars(fake).update(vars(like))
    return fake


class QuickGraph(Graph):
    """Makes the same nodes as its base, which searches each one's arguments for symbolic sizes."""

    def create_node(
        self,
        op: str,
        target: Any,
        args: Any = None,
        kwargs: Any = None,
        name: Any = None,
        type_expr: Any = None,
    ) -> Node:
        if self.owning_module is not None or op != "call_function":
            return super().create_node(op, target, args, kwargs, name, type_expr)
        name = self._graph_namespace.create_name(name or _node_name(target.__name__), None)
        node = Node(self, name, op, target, args or (), kwargs or {}, type_expr)
        self._graph_namespace.associate_name_with_obj(name, node)
        self._insert(node)
        self._find_nodes_lookup_table.insert(node)
        self._len += 1
        return node

    def node_copy(self, node: Node, arg_transform: Callable[[Node], Any] = lambda x: x) -> Node:
        args, kwargs = map_arg((node.args, node.kwargs), arg_transform)
        copy = self.create_node(node.op, node.target, args, kwargs, node.name, node.type)
        copy.meta.update(node.meta)
        return copy


_node_name = cache(_snake_case)


def below_autograd() -> Any:
    """A context in which a dispatch mode sees ops as the user called them, not their decompositions."""
    return torch._C._AutoDispatchBelowAutograd()


def tensor_hooks(x: Tensor) -> list[Callable[..., Any]]:
    """Those that backward would call, before or after it sets the tensor's gradient."""
    return [*(x._backward_hooks or {}).values(), *(x._post_accumulate_grad_hooks or {}).values()]


def copy_tensor_hooks(source: Tensor, destination: Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        destination.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        destination.register_post_accumulate_grad_hook(hook)


def gradient_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """The module's own, its parameters', and those of all modules."""
    every = torch.nn.modules.module
    tables = module._backward_hooks, module._backward_pre_hooks
    shared = every._global_backward_hooks, every._global_backward_pre_hooks
    hooks = [hook for table in (*tables, *shared) for hook in table.values()]
    return hooks + [hook for x in module.parameters(recurse=False) for hook in tensor_hooks(x)]


def before_clip_grad_norm(check: Callable[[list[Tensor]], None]) -> None:
    """From now on `clip_grad_norm_` shows its parameters to `check`. `clip_grads_with_norm_` does not."""
    clip = torch.nn.utils.clip_grad._clip_grads_with_norm_

    def checked(parameters: list[Tensor], *args: Any, **kwargs: Any) -> None:
        check(parameters)
        clip(parameters, *args, **kwargs)

    torch.nn.utils.clip_grad._clip_grads_with_norm_ = checked  # type: ignore[assignment]


@contextmanager
def intercept_autograd_functions(handler: Callable[..., Any]) -> Iterator[None]:
    """Turn each `Function.apply(*args)` into `handler(Function, *args)`."""
    # Up to torch 2.13 `apply` is Python that calls its base class, where stored aliases end up too.
    plain = vars(torch.autograd.Function)["apply"]
    owner: Any = _SingleLevelFunction if isinstance(plain, classmethod) else torch.autograd.Function
    owner.apply = classmethod(handler)
    try:
        yield
    finally:
        del owner.apply
        torch.autograd.Function.apply = plain  # type: ignore[method-assign]


def apply_autograd_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """`function.apply(*args)`, past any interception."""
    return super(_SingleLevelFunction, function).apply(*args, **kwargs)


def is_in_autograd_function() -> bool:
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@contextmanager
def flex_attention_anywhere(create_mask: Callable[..., Tensor]) -> Iterator[None]:
    """FlexAttention takes CPU tensors that need gradients, and `create_block_mask` calls `create_mask`."""
    replaced = {"create_mask": create_mask, "_validate_device": _ignore, "_warn_once": _ignore}
    with patch.multiple("torch.nn.attention.flex_attention", **replaced):  # type: ignore[call-overload]
        yield


def _ignore(*args: Any, **kwargs: Any) -> None:
    return None


def flex_attention_backward(
    tensors: Sequence[Tensor],
    score_mod: Callable[..., Tensor],
    arguments: Sequence[Any],
    learned: Sequence[int],
) -> Any:
    """`arguments` follow the score_mod in a call of FLEX_ATTENTION. Its `learned` buffers get gradients."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    if learned and torch.__version__ < "2.14":
        _broadcast_scatter_indices()
    query, buffers = tensors[0], arguments[3]
    with _disable_current_modes(), fake_mode_of(tensors), TransformGetItemToIndex(), torch.enable_grad():
        score = query.new_zeros((), requires_grad=True)
        indices = [query.new_zeros((), dtype=torch.int) for _ in range(4)]
        likes = [torch.empty_like(x).requires_grad_(index in learned) for index, x in enumerate(buffers)]
        graphs = create_fw_bw_graph(score_mod, (score, *indices), tuple(likes))  # type: ignore[arg-type]
    return flex_backward_op(*tensors, *graphs, *arguments)  # type: ignore[call-arg, arg-type]


def _broadcast_scatter_indices() -> None:
    """Inductor takes an index that a constant has clamped for one number, and its Triton code then fails."""
    from torch._inductor.select_algorithm import ModificationWrapper

    def broadcast(self: Any, index: Any, shape: str) -> str:
        return f"(({self._process_indexing(index)}) + tl.zeros({shape}, tl.int32))"

    ModificationWrapper._broadcast_index = broadcast  # type: ignore[method-assign, assignment]


def traced(module: torch.fx.GraphModule, likes: Sequence[Tensor]) -> torch.fx.GraphModule:
    """`module` with the Python functions that it calls written out as ops."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with FakeTensorMode(), torch.no_grad():
        inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in likes]
        result = make_fx(module)(*inputs)
    for each in result.modules():
        for node in each.graph.nodes:  # type: ignore[union-attr]
            node.meta = {}
    return result


def divide_each(tensors: Sequence[Tensor], divisor: Tensor) -> None:
    """In place."""
    torch._foreach_mul_(list(tensors), divisor.reciprocal())


def lerp_each(tensors: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    """In place."""
    torch._foreach_lerp_(list(tensors), list(ends), weight)


def copy_each(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(destinations), list(sources))


def coalescing(group: Any) -> Any:
    """A context that starts the collectives called in it, all of one kind, as one. It gives their work."""
    return dist._coalescing_manager(group, async_ops=True)


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


# Renamed in torch 2.13.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def set_allocator_settings(settings: str) -> None:
    """As PYTORCH_CUDA_ALLOC_CONF would, which torch may have read already."""
    torch._C._accelerator_setAllocatorSettings(settings)


def inductor_settings() -> str:
    """Whatever, besides the graph, decides the code that Inductor writes."""
    from torch._inductor import config

    return repr(sorted(config.save_config_portable().items()))


def compile_to_file(
    module: torch.fx.GraphModule, likes: Sequence[Tensor], file: Path, tunes_now: bool = True
) -> Callable[..., Any]:
    """Compile for inputs laid out as `likes`. No file is written for a graph that torch cannot cache.

    A GPU's kernels are tuned now, on made-up inputs, or else in their first call.
    """
    from torch._guards import TracingContext, tracing
    from torch._inductor import config, standalone_compile
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv())
    with mode:
        inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in likes]
        settings = _settings_that_keep_layouts(module, inputs)
    options = {} if tunes_now else {"config_patches": {"triton.autotune_at_compile_time": False}}
    with tracing(TracingContext(mode)), torch.no_grad(), config.patch(settings):
        compiled: Any = standalone_compile(
            module, list(inputs), dynamic_shapes="from_tracing_context", options=options
        )
    if compiled._artifacts is not None and len(compiled._artifacts[1].aot_autograd_artifacts) == 1:
        compiled.save(path=str(file), format="binary")
    return compiled


@cache
def cat_in_place() -> OpOverload:
    """`cat` for a region, where the kernels that compute its parts write them into the result.

    Inductor's own choice is one kernel of the result's size, which no kernel of a part's size can join.
    """
    from torch._inductor import ir, lowering

    torch.library.define("hyperlaunch::cat_in_place", "(Tensor[] parts, int dim=0) -> Tensor")
    torch.library.impl("hyperlaunch::cat_in_place", "default", lambda parts, dim=0: torch.cat(parts, dim))
    op = torch.ops.hyperlaunch.cat_in_place.default

    def lower(parts: Any, dim: int = 0) -> Any:
        return ir.TensorBox(ir.ConcatKernel.create(parts, dim % len(parts[0].get_size())))

    lowering.register_lowering(op, type_promotion_kind=None)(lower)
    return op


def _settings_that_keep_layouts(module: torch.fx.GraphModule, inputs: Sequence[Tensor]) -> dict[str, bool]:
    """Turn off what would make Inductor return a result of this graph in another layout, on GPUs."""
    aten, settings = torch.ops.aten, {}

    def results_of(*ops: OpOverload) -> Iterable[Tensor]:
        chosen = [node.target in ops for node in tree_leaves(module.graph.output_node().args)]
        return compress(module(*inputs), chosen) if any(chosen) else ()

    # A matmul that was padded keeps the padded strides.
    products = results_of(aten.mm.default, aten.addmm.default, aten.bmm.default)
    if any(size % 8 for x in products for size in x.shape[1:]):
        settings["shape_padding"] = False
    # A sum over tokens comes back flat, if it shares its kernel with a sum over features.
    if torch.__version__ < "2.13" and any(x.dim() > 1 for x in results_of(aten.sum.dim_IntList)):
        settings["triton.mix_order_reduction"] = False
    return settings


def load_compiled(file: Path) -> Callable[..., Any]:
    from torch._inductor import CompiledArtifact

    with torch.no_grad():
        return CompiledArtifact.load(path=str(file), format="binary")


def real_tensors() -> Any:
    """A context in which tensors are real and nothing is recorded."""
    return _disable_current_modes()


def is_composite(op: OpOverload) -> bool:
    """Whether torch defines the op by other ops, so that `op.decompose` works."""
    return op._can_decompose()


def written_tensors(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that an ATen op writes to."""
    written: list[Any] = []
    for index, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            written += value if isinstance(value, list | tuple) else [value]
    return [value for value in written if isinstance(value, Tensor)]


def checkpoint_place(file: str, position: int, length: int) -> Any:
    """Where a chunk lies, as the `.metadata` of torch.distributed.checkpoint records it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, position, length)
