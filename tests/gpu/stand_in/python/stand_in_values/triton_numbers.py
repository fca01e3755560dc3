"""Make Triton's interpreter compute as a card does.

By itself it truncates to bf16, does arithmetic on the bits of bf16 and Float8 as if they were integers,
ignores TF32 and assertions, has no libdevice, and runs most reductions and scans one element at a time.
"""

import dataclasses
from functools import partial

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

# numpy has no such types, so the interpreter keeps their bits.
_AS_BITS = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}
_LIKE_TORCH = """
    acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmod
    hypot isinf isnan ldexp lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh sqrt tan tanh
    trunc
"""
_LIBDEVICE = {
    **{name: getattr(torch, name) for name in _LIKE_TORCH.split()},
    "nearbyint": torch.round,
    "llrint": lambda x: x.round().long(),
    "mul_rn": torch.mul,
    "fast_tanhf": torch.tanh,
    "erfcx": torch.special.erfcx,
    "fma": lambda x, y, z: (x.double() * y + z).to(z.dtype),
}


def install():
    builder, own = interpreter.InterpreterBuilder, interpreter.interpreter_builder
    precisions = (*own.options.allowed_dot_input_precisions, "bf16x3")  # Three products count as exact.
    own.options = dataclasses.replace(
        own.options, debug=True, sanitize_overflow=False, allowed_dot_input_precisions=precisions
    )
    builder.cast_impl = lambda _, x, dtype: _handle(_values(x), dtype)
    builder.create_fp_to_fp = _narrow
    builder.get_bf16 = lambda _, number: _handle(np.array([number]), tl.bfloat16)
    builder.create_dot = _dot
    builder.create_fma = lambda _, x, y, z: _handle(
        _values(x).astype(np.float64) * _values(y) + _values(z), z.dtype
    )
    builder.binary_op = builder.unary_op = _arithmetic
    builder.create_clampf = _clamp
    interpreter.ReduceOps.apply_impl = _reduce
    interpreter.ScanOps.apply_impl = _scan
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, partial(_call_libdevice, function))


def _values(handle):
    if (types := _AS_BITS.get(handle.dtype.scalar.name)) is None:
        return handle.data
    return torch.from_numpy(np.array(handle.data)).view(types[0]).float().numpy()


def _handle(values, dtype):
    """`values`, rounded to the nearest of `dtype`."""
    dtype = dtype.scalar
    if (types := _AS_BITS.get(dtype.name)) is None:
        return TensorHandle(values.astype(interpreter._get_np_dtype(dtype), copy=False), dtype)
    rounded = torch.from_numpy(np.array(values, np.float32)).to(types[0])
    return TensorHandle(rounded.view(types[1]).numpy(), dtype)


def _tensor(handle):
    shape = list(handle.data.shape)
    return tl.tensor(handle, tl.block_type(handle.dtype, shape))


def _narrow(_, x, dtype, rounding):
    if rounding is not None and rounding.name != "RTNE":
        raise NotImplementedError(f"the stand-in does not round by {rounding.name}")
    values = _values(x)
    if dtype.scalar.is_fp8():  # Triton's conversion saturates.
        largest = torch.finfo(_AS_BITS[dtype.scalar.name][0]).max
        values = values.clip(-largest, largest)
    return _handle(values, dtype)


def _arithmetic(_, *operands_and_op):
    *operands, op = operands_and_op
    values = op(*map(_values, operands))
    return _handle(values, tl.int1 if values.dtype == bool else operands[0].dtype)


def _clamp(_, x, low, high, nans):
    raised, lowered = (np.fmax, np.fmin) if nans.name == "NONE" else (np.maximum, np.minimum)
    return _handle(lowered(raised(_values(x), _values(low)), _values(high)), x.dtype)


def _dot(_, left, right, total, precision, *unused):
    operands = [_values(x) for x in (left, right)]
    if (
        left.dtype.scalar.is_fp32()
        and precision.name == "TF32"
        and torch.cuda.get_device_capability() >= (8, 0)
    ):
        operands = [(x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in operands]  # 10 bits are read
    wide = np.promote_types(total.data.dtype, np.float32) if total.dtype.scalar.is_floating() else np.int32
    return _handle(np.matmul(*(x.astype(wide) for x in operands)) + _values(total), total.dtype)


def _call_libdevice(function, *arguments):
    tensors = [interpreter.interpreter_semantic.to_tensor(x) for x in arguments]
    values = function(*(torch.from_numpy(np.array(_values(x.handle))) for x in tensors))
    dtype = {torch.bool: tl.int1, torch.int64: tl.int64}.get(values.dtype, tensors[0].dtype)
    handle = _handle(values.numpy(), dtype)
    return _tensor(handle) if any(x.type.is_block() for x in tensors) else tl.tensor(handle, dtype)


def _combine(operation, dtypes, earlier, later):
    """The kernel's own combining function, on whole arrays. Each side has one for each of `dtypes`."""
    pairs = zip([*earlier, *later], dtypes * 2, strict=True)
    results = operation.combine_fn(*(_tensor(TensorHandle(*pair)) for pair in pairs))
    return [x.handle.data for x in (results if isinstance(results, tuple) else [results])]


def _reduce(operation, inputs):
    """Neighbours are combined until one is left. A block's sizes are powers of two."""
    dtypes, arrays, axis = [x.dtype for x in inputs], [x.handle.data for x in inputs], operation.axis
    axis = getattr(axis, "value", axis)
    shape = arrays[0].shape
    reduced = range(len(shape)) if axis is None else [axis % len(shape)]
    arrays = [x.reshape(-1) if axis is None else np.moveaxis(x, axis, -1) for x in arrays]
    if operation.combine_fn is tl.standard._sum_combine and dtypes[0].name not in _AS_BITS:
        arrays = [arrays[0].sum(-1, dtype=arrays[0].dtype, keepdims=True)]  # the usual case, sooner
    while arrays[0].shape[-1] > 1:
        arrays = _combine(operation, dtypes, [x[..., 0::2] for x in arrays], [x[..., 1::2] for x in arrays])
    left = [
        1 if dim in reduced else size
        for dim, size in enumerate(shape)
        if operation.keep_dims or dim not in reduced
    ]
    handles = [TensorHandle(x.reshape(left or [1]), dtype) for x, dtype in zip(arrays, dtypes, strict=True)]
    return [_tensor(handle) if left else tl.tensor(handle, handle.dtype) for handle in handles]


def _scan(operation, inputs):
    """In each round, an element takes in the one that lies twice as far back as in the round before."""
    dtypes, axis = [x.dtype for x in inputs], getattr(operation.axis, "value", operation.axis)
    results = [np.array(x.handle.data) for x in inputs]
    arrays = [np.moveaxis(x, axis, -1)[..., :: -1 if operation.reverse else 1] for x in results]
    length, distance = arrays[0].shape[-1], 1
    while distance < length:
        combined = _combine(operation, dtypes, [np.roll(x, distance, -1) for x in arrays], arrays)
        for x, values in zip(arrays, combined, strict=True):
            x[..., distance:] = values[..., distance:]
        distance *= 2
    return [_tensor(TensorHandle(*pair)) for pair in zip(results, dtypes, strict=True)]
