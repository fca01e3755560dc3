"""What each CUDA op computes. For most, that is what the CPU's op of the same name does.

A reference takes the op's arguments by name, as CPU tensors, and writes to those that the op writes to. Its
results may be wider than the op's, and are rounded once as they are stored.
"""

from functools import cache, partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from stand_in_values import attention
from stand_in_values.device import StandInError

_HALVES = (torch.float16, torch.bfloat16)
# A card computes these in fp32 and rounds once. The CPU rounds their scalars, partial sums or statistics too.
_IN_FP32 = {
    *("add", "sub", "addcmul", "addcdiv", "lerp", "mm", "bmm", "addmm", "baddbmm", "addmv", "dot"),
    *(
        "convolution",
        "_convolution",
        "convolution_backward",
        "native_layer_norm",
        "native_layer_norm_backward",
    ),
}


@cache
def reference_for(op):
    name, overload = op.overloadpacket.__name__, op._overloadname
    if name in _OWN:
        return partial(_call_own, _OWN[name], [each.name for each in op._schema.arguments if each.is_out])
    if overload.startswith("dtype") and name in _IN_FP32:
        return partial(_with_out_dtype, getattr(op.overloadpacket, "out" if "out" in overload else "default"))
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"):
        raise StandInError(f"no reference for {op}. Write one in {__file__}.")
    if name.removeprefix("_foreach_").removesuffix("_") in _IN_FP32:
        return partial(_in_fp32, op)
    return lambda named: op(**named)


def _call_own(reference, outs, named):
    results = reference(**named)
    return named[outs[0]].copy_(results) if outs else results


def _in_fp32(op, named):
    wide = tree_map_only(Tensor, _wide, named)
    results = op(**wide)
    for each in op._schema.arguments:
        if each.alias_info and each.alias_info.is_write:
            for x, values in zip(tree_leaves(named[each.name]), tree_leaves(wide[each.name]), strict=True):
                x.copy_(values)
    return results


def _with_out_dtype(op, named):
    return _in_fp32(op, {name: x for name, x in named.items() if name != "out_dtype"})


def _scaled_mm(self, mat2, scale_a, scale_b, bias=None, **_):
    """A scale is for the whole operand, or for each row of the left one and each column of the right one."""
    product = (self.float() @ mat2.float()) * scale_a * scale_b
    return product if bias is None else product + bias


def _grouped_mm(self, mat2, offs=None, **_):
    """`offs` has the ends of the groups, along the dim of each operand that has no dim of groups.

    What lies beyond the last end is not written, and stays NaN.
    """
    left, right = self.float(), mat2.float()
    if offs is None:
        return left @ right
    groups = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if left.dim() == right.dim() == 2:
        return torch.stack([left[:, group] @ right[group] for group in groups])
    result = torch.full((left.shape[-2], right.shape[-1]), torch.nan)
    for index, group in enumerate(groups):
        if left.dim() == 2:
            result[group] = left[group] @ right[index]
        else:
            result[:, group] = left[index] @ right[:, group]
    return result


def _wide(x):
    return x.float() if x.dtype in _HALVES else x


def _last_dims(shape):
    return tuple(range(-len(shape), 0))


def _rms_norm(input, normalized_shape, weight, eps):
    x = _wide(input)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    rstd = (x.square().mean(_last_dims(normalized_shape), keepdim=True) + eps).rsqrt()
    return x * rstd * (1 if weight is None else weight), rstd


def _rms_norm_backward(grad_out, input, normalized_shape, rstd, weight, output_mask):
    normed, gradient = _wide(input) * rstd, _wide(grad_out)
    of_normed = gradient * (1 if weight is None else weight)
    along = (of_normed * normed).mean(_last_dims(normalized_shape), keepdim=True)
    return (of_normed - normed * along) * rstd, (gradient * normed).reshape(-1, *normalized_shape).sum(0)


def _dropout(input, p, train, generator):
    p = 0.0 if train is False else p
    kept = torch.rand(input.shape, generator=generator) >= p
    return _wide(input) * kept * (1 / (1 - p) if p < 1 else 0), kept


def _softmax_backward(grad_output, output, dim, **_):
    product = _wide(grad_output) * output
    return product - output * product.sum(dim, keepdim=True)


def _log_softmax_backward(grad_output, output, dim, **_):
    return _wide(grad_output) - _wide(output).exp() * _wide(grad_output).sum(dim, keepdim=True)


_OWN = {
    **attention.REFERENCES,
    "_scaled_mm": _scaled_mm,
    "_grouped_mm": _grouped_mm,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "native_dropout": _dropout,
    # Only a card turns halves into an fp32 softmax.
    "_softmax": lambda self, dim, **_: _wide(self).softmax(dim),
    "_log_softmax": lambda self, dim, **_: _wide(self).log_softmax(dim),
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    # Only the CPU keeps a buffer for this one.
    "log_sigmoid_backward": lambda grad_output, self, **_: grad_output * torch.sigmoid(-_wide(self)),
}
