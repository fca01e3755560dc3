"""Run any constructor without the memory for its large tensors, and keep the values it would give.

Small tensors are computed as usual. A large one gets CPU pages that nothing touches, and the ops that
would write it are recorded. Unlike on the meta device, the constructor can read any value, and code
that skips initialization for meta tensors still runs.
"""

import gc
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from hyperlaunch.compat import TorchDispatchMode, copy_tensor_hooks, written_tensors
from hyperlaunch.models.replay import Memory, Op, View, compute, compute_storage, leaves

LARGE = 2**16  # elements

aten = torch.ops.aten
_ALLOCATES = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_OVERWRITES = {aten.normal_, aten.uniform_, aten.fill_, aten.zero_, aten.copy_}
_READS_MEMORY = {"tolist", "numpy", "__array__", "__deepcopy__", "__dlpack__", "__reduce_ex__", "resize_"}


def construct(make: Callable[[], Any], seed: int) -> tuple[Any, dict[str, Callable[[], Tensor]]]:
    """What `make` returns, on the meta device, and a function for the value of each of its tensors."""
    recorder = _Recorder()
    with _seeded(seed), _DirectReads(recorder), recorder:
        module = make()
    values = _move_to_meta(module, recorder) if isinstance(module, nn.Module) else {}
    # What still lives is a plain attribute, or lies in a cache or a closure, and must hold real values.
    if recorder.memories:
        gc.collect()
    for storage in list(recorder.memories):
        recorder.realize(storage)
    return module, values


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Each rank and each resume runs the constructor again, and must draw the same from every generator."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), _without_entropy(seed):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _without_entropy(seed: int) -> Iterator[None]:
    """A generator that is made without a seed gets one that follows from `seed`, and not the system's."""
    seeds, set_seed = random.Random(seed), random.Random.seed

    def seeded(generator: random.Random, a: Any = None, version: int = 2) -> None:
        set_seed(generator, seeds.getrandbits(64) if a is None else a, version)

    with (
        patch.object(random.Random, "seed", seeded),
        patch("numpy.random.bit_generator.randbits", seeds.getrandbits),
    ):
        yield


def _move_to_meta(module: nn.Module, recorder: "_Recorder") -> dict[str, Callable[[], Tensor]]:
    values: dict[str, Callable[[], Tensor]] = {}
    twins: dict[Tensor, Tensor] = {}
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    for name, tensor in named:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            continue
        view = recorder.view(tensor)
        values[name] = partial(compute, view) if isinstance(view, View) else tensor.detach
        if tensor not in twins:
            twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            twins[tensor] = (
                nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
            )
            if tensor.requires_grad:
                copy_tensor_hooks(tensor, twins[tensor])
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, twins[tensor])
    return values


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.memories: WeakKeyDictionary[torch.UntypedStorage, Memory] = WeakKeyDictionary()
        self.numbers = itertools.count()
        self.paused = False

    def view(self, leaf: Any) -> Any:
        """A View for a tensor whose values are deferred, and anything else as it is."""
        if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
            return leaf
        memory = self.memories.get(leaf.untyped_storage())
        if memory is None:
            return leaf
        return View(memory, leaf.dtype, int(leaf.storage_offset()), tuple(leaf.shape), leaf.stride())

    def realize(self, storage: torch.UntypedStorage) -> None:
        if memory := self.memories.pop(storage, None):
            self.paused = True
            storage.copy_(compute_storage(memory))
            self.paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        written = written_tensors(func, args, kwargs)
        # An op that writes a list of tensors is rare in a constructor, and simply runs.
        in_place = len(written) == 1 and (written[0] is kwargs.get("out") or written[0] is args[0])
        if in_place and isinstance(view := self.view(written[0]), View):
            view.memory.writer = self._record(func, args, kwargs)
            return written[0]
        shapes = None if written else _result_on_meta(func, args, kwargs)
        if any(result.numel() >= LARGE for result in leaves(shapes, Tensor)):
            op = None if func.overloadpacket in _ALLOCATES else self._record(func, args, kwargs)
            return _like(shapes, partial(self._reserve, op))
        for tensor in written:
            self.realize(tensor.untyped_storage())
        args, kwargs = map_aggregate((args, kwargs), self._value)
        result = func(*args, **kwargs)
        # Ranks must agree even on a tensor that the constructor leaves unset.
        return result.zero_() if func.overloadpacket in _ALLOCATES else result

    def _value(self, leaf: Any) -> Any:
        view = self.view(leaf)
        return compute(view) if isinstance(view, View) else leaf

    def _reserve(self, op: Op | None, like: Tensor) -> Tensor:
        tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
        self.memories[tensor.untyped_storage()] = Memory(tensor.untyped_storage().nbytes(), op)
        if op:
            op.results.append(self.view(tensor))
        return tensor

    def _record(self, func: Any, args: Any, kwargs: Any) -> Op:
        viewed = map_aggregate((args, kwargs), self.view)
        arguments = map_aggregate(viewed, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)
        read = leaves(arguments, View)
        if func.overloadpacket in _OVERWRITES and args[0].nbytes == read[0].memory.num_bytes:
            read = read[1:]
        seed = None
        if torch.Tag.nondeterministic_seeded in func.tags:
            seed = int(torch.randint(2**62, (), generator=kwargs.get("generator")))
        needs = [view.memory.writer for view in read if view.memory.writer]
        return Op(next(self.numbers), func, arguments, seed, needs)


def _like(results: Any, make: Callable[[Tensor], Tensor]) -> Any:
    return make(results) if isinstance(results, Tensor) else type(results)(map(make, results))


def _result_on_meta(func: Any, args: Any, kwargs: Any) -> Any:
    """The shapes that an op on the CPU gives, or None if only running it can tell."""
    devices = [tensor.device for tensor in leaves(args, Tensor)] + leaves(kwargs, torch.device)
    if any(device.type != "cpu" for device in devices):
        return None

    def on_meta(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta")
        return torch.device("meta") if isinstance(leaf, torch.device) else leaf

    with suppress(RuntimeError):
        meta_args, meta_kwargs = map_aggregate((args, kwargs), on_meta)
        result = func(*meta_args, **meta_kwargs)
        if all(tensor.layout == torch.strided for tensor in leaves(result, Tensor)):
            return result
    return None


class _DirectReads(TorchFunctionMode):
    """Computes a deferred tensor before a method that reaches its memory without an op."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS_MEMORY and isinstance(self.recorder.view(args[0]), View):
            self.recorder.realize(args[0].untyped_storage())
        return func(*args, **(kwargs or {}))
