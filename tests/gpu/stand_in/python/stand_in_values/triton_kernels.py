"""Launch Triton's kernels in its interpreter, on the stand-in's memory and streams.

Each load and store is checked against the bounds of the kernel's tensors, and goes to the race check.
"""

import ast
import inspect
import itertools
from functools import wraps
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter

from stand_in_values import device, triton_numbers, triton_shortcuts
from stand_in_values.device import Access, StandInError


class _Memory:
    """The storages that a launch was given, and what it has touched of each."""

    current = None

    def __init__(self, name, tensors):
        storages = [x.untyped_storage() for x in tensors]
        self._name = name
        self._bounds = sorted({(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages})
        self._touched = {}

    def touch(self, pointers, mask, is_write):
        used = pointers.data if mask.data.all() else pointers.data[mask.data.astype(bool)]
        if not used.size:
            return
        width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        start, stop = int(used.min()), int(used.max()) + width
        storage = next((first for first, last in self._bounds if first <= start and stop <= last), None)
        if storage is None:
            raise StandInError(f"{self._name} to {'write' if is_write else 'read'} outside its tensors.")
        lowest, highest = self._touched.get((storage, is_write), (start, stop))
        self._touched[storage, is_write] = min(lowest, start), max(highest, stop)

    def take_accesses(self):
        touched, self._touched = self._touched, {}
        return [Access(*span, is_write) for (_, is_write), span in touched.items()]


def install(_triton):
    triton_numbers.install()
    builder = interpreter.InterpreterBuilder
    _watch(builder, "create_masked_load", "ptrs", is_write=False)
    _watch(builder, "create_masked_store", "ptrs", is_write=True)
    _watch(builder, "create_atomic_rmw", "ptr", is_write=True)

    # Nothing is compiled in this process, so the language may stay as the interpreter needs it.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    triton_shortcuts.install()
    interpreter.ASTTransformer.visit_For = _with_a_tensor_as_counter

    def run(function, *args, grid, warmup, **kwargs):
        if not warmup and not device.is_dry_run():
            _launch(function.rewrite(), args, kwargs, grid)

    interpreter.InterpretedFunction.run = run
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)


def _with_a_tensor_as_counter(transformer, loop):
    """As in a compiled loop that is not unrolled. The interpreter makes a tensor of all that is assigned."""
    if isinstance(loop.target, ast.Name) and ast.unparse(loop.iter).startswith(("range(", "tl.range(")):
        (assignment,) = ast.parse(f"{loop.target.id} = {loop.target.id}").body
        loop.body.insert(0, assignment)
    return transformer.generic_visit(loop)


def _watch(builder, method, name_of_pointers, is_write):
    plain = getattr(builder, method)
    names = list(inspect.signature(plain).parameters)
    pointers, mask = names.index(name_of_pointers), names.index("mask")

    @wraps(plain)
    def watched(*args):
        _Memory.current.touch(args[pointers], args[mask], is_write)
        return plain(*args)

    setattr(builder, method, watched)


def _launch(function, args, kwargs, grid):
    signature = inspect.signature(function)
    bound = signature.bind(*args, **{name: x for name, x in kwargs.items() if name in signature.parameters})
    bound.apply_defaults()
    given = bound.arguments
    sizes = [*(grid(given) if callable(grid) else grid), 1, 1][:3]
    if max(sizes[1:]) > 65535:
        raise StandInError(f"a grid of {sizes} for {function.__name__}, which no card launches.")
    tensors = [getattr(x, "base", x) for x in given.values()]  # A descriptor has its tensor as its base.
    tensors = [x for x in tensors if isinstance(x, Tensor)]
    if any(x.numel() and not (x.is_cuda or x.is_pinned()) for x in tensors):
        raise StandInError(f"a CPU tensor among the arguments of {function.__name__}.")
    memory = _Memory(function.__name__, tensors)
    arguments = {
        name: _as_argument(x, str(signature.parameters[name].annotation)) for name, x in given.items()
    }

    def kernel():
        _Memory.current = memory
        interpreter.interpreter_builder.set_grid_dim(*sizes)
        with np.errstate(all="ignore"):
            for program in itertools.product(*map(range, sizes)):
                interpreter.interpreter_builder.set_grid_idx(*program)
                function(**arguments)
        return memory.take_accesses()

    device.launch(function.__name__, kernel)


def _as_argument(x, annotation):
    if "constexpr" in annotation:
        return x
    if isinstance(x, float):  # The interpreter would keep all 64 bits, and let it take its partner's type.
        dtype, of_numpy = (tl.float64, np.float64) if "64" in annotation else (tl.float32, np.float32)
        return tl.tensor(interpreter.TensorHandle(np.array([x], of_numpy), dtype), dtype)
    return interpreter._implicit_cvt(x)
