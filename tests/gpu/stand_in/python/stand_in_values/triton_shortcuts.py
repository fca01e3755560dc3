"""Shortcuts for the commonest operators in Triton's interpreter, whose checks of types take most of its time.

They apply only where numpy's rules are Triton's: among signed integers, among fp32 numbers, among masks,
and to a pointer with an offset. All else goes the long way.
"""

from functools import partial

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
}
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_BY_FAMILY = {
    "integer": _COMPARISONS | _ARITHMETIC,
    "float": _COMPARISONS | _ARITHMETIC | {"truediv": np.divide},
    "mask": {"and": np.logical_and, "or": np.logical_or},
}
_FAMILIES = {"int32": "integer", "int64": "integer", "fp32": "float", "int1": "mask"}
_TYPES = {"int32": tl.int32, "int64": tl.int64, "float32": tl.float32, "bool": tl.int1}
_TYPES = {np.dtype(name): dtype for name, dtype in _TYPES.items()}
_numpy_types = {}
_fields = {}  # of a tensor, by its type and shape


def install():
    """Call this once the interpreter has changed the language."""
    interpreter._get_np_dtype = partial(_numpy_type, interpreter._get_np_dtype)
    for name in {name for operators in _BY_FAMILY.values() for name in operators}:
        for method, is_reflected in ((f"__{name}__", False), (f"__r{name}__", True)):
            if plain := getattr(tl.tensor, method, None):
                setattr(tl.tensor, method, _with_shortcut(plain, name, is_reflected))


def _numpy_type(plain, dtype):
    if dtype.name not in _numpy_types:
        _numpy_types[dtype.name] = plain(dtype)
    return _numpy_types[dtype.name]


def _with_shortcut(plain, name, is_reflected):
    def operator(x, other, **options):
        values, dtype = _compute(name, x, other, is_reflected)
        if values is None:
            return plain(x, other, **options)
        is_block = x.type.is_block() or (type(other) is tl.tensor and other.type.is_block())
        return _tensor(TensorHandle(values, dtype), is_block)

    return operator


def _compute(name, x, other, is_reflected):
    family = _FAMILIES.get(x.dtype.name)
    if type(other) is tl.tensor:
        operand, of_other = other.handle.data, _FAMILIES.get(other.dtype.name)
    elif type(other) is int and abs(other) < 2**31:
        operand, of_other = other, "float" if family == "float" else "integer"
    else:
        return None, None
    if name == "add" and x.dtype.is_ptr() and of_other == "integer":
        width = max(x.dtype.element_ty.primitive_bitwidth // 8, 1)
        return x.handle.data + (np.asarray(operand, np.int64) * width).view(np.uint64), x.dtype
    if family is None or family != of_other or name not in _BY_FAMILY[family]:
        return None, None
    operands = (operand, x.handle.data) if is_reflected else (x.handle.data, operand)
    values = _BY_FAMILY[family][name](*operands)
    return values, _TYPES[values.dtype]


def _tensor(handle, is_block):
    key = handle.dtype.name, handle.data.shape, is_block
    if key not in _fields:
        dtype = tl.block_type(handle.dtype, list(handle.data.shape)) if is_block else handle.dtype
        _fields[key] = vars(tl.tensor(None, dtype))
    x = object.__new__(tl.tensor)
    vars(x).update(_fields[key], handle=handle)
    return x
