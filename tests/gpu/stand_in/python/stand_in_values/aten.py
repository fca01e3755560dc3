"""ATen's CUDA ops, with values.

Each op's CUDA kernel is replaced in the dispatcher, so this holds in every thread and under every mode. The
real one runs first, as a dry run: it checks the arguments, and allocates the results with the strides that a
card gives them. A reference then computes on the CPU, and its values are written into those results.
"""

import itertools
import warnings
import zlib
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from stand_in_values import device
from stand_in_values.device import Access, StandInError
from stand_in_values.references import reference_for

# These launch kernels themselves, though they have no entry for CUDA.
_COMPOSITE = ["copy_", "convolution", "_convolution", "convolution_backward"]
# These launch none. What they copy goes through the library.
_ON_HOST = {
    *("empty", "empty_strided", "_efficientzerotensor", "is_set_to", "record_stream", "_local_scalar_dense"),
    *("_fused_sdp_choice", "_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"),
}
# These call cuSOLVER or cuFFT, which the stand-in does not replace.
_FOREIGN = ("linalg_", "_linalg_", "_fft_", "cholesky", "triangular_solve", "geqrf", "ormqr")
_NOT_FOREIGN = ("linalg_vector_norm", "linalg_cross", "linalg_solve_triangular")  # The last is cuBLAS's.
_libraries = []
_captured_draws = itertools.count()


def install(_torch):
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = [name.removeprefix("aten::") for name in registered if name.startswith("aten::")]
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is overridden.
        for name in dict.fromkeys(names + _COMPOSITE):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not (op.is_view or torch.Tag.inplace_view in op.tags or packet in _ON_HOST):
                kernel = partial(_kernel, op, torch.library.get_kernel(op, "CUDA"))
                kernel = _power_of_number if name == "pow.Scalar" else kernel
                library.impl(op, kernel, "CUDA", with_keyset=True, allow_override=True)


def _power_of_number(_keys, base, exponent):
    """torch's own kernel passes the number on in a form that cannot come through Python."""
    return exponent.new_full((), base, dtype=torch.result_type(base, exponent)).pow(exponent)


def _kernel(op, real, keys, /, *args, **kwargs):
    with device.unobserved():
        arguments = _Arguments(op, args, kwargs)
        call_real = partial(arguments.call, real, keys)
        if device.is_dry_run() or arguments.is_copy_with_host():
            return call_real()
        if arguments.cannot_dry_run():
            return _compute_first(op, arguments)
        generator = arguments.cpu_generator()
        with device.dry_run():
            results = call_real()
        _launch(op, arguments, generator, results)
        return results


def _launch(op, arguments, generator, results):
    """What is launched refers to no CUDA tensor, so a graph that captures it leaves them free to die."""
    reference, named = reference_for(op), arguments.on_host(generator)
    written = arguments.written()
    outputs = [
        device.on_host(x) if _is_on_gpu(x) and not any(x is y for y in written) else None
        for x in tree_leaves(results)
    ]
    accesses = arguments.accesses() + [Access.of(x, True) for x in outputs if x is not None]

    def kernel():
        # A reference leaves out the last results, where those hold no values.
        for output, values in zip(outputs, tree_leaves(reference(named)), strict=False):
            if output is not None and values is not None and output.numel():
                _store(op, output, values)
        return accesses

    device.launch(str(op), kernel)


def _store(op, output, values):
    if output.numel() != values.numel():
        raise StandInError(f"no reference for {op}: the CPU gives {values.shape}, not {output.shape}.")
    output.copy_(values.reshape(output.shape))


def _compute_first(op, arguments):
    """The host waits for the op, as it does on a card, and then allocates what came out."""
    given, found = arguments.named, []
    outs = [each.name for each in op._schema.arguments if each.is_out]
    named = arguments.on_host(arguments.cpu_generator())
    named |= {name: torch.empty(0, dtype=given[name].dtype) for name in outs}
    accesses = arguments.accesses()

    def kernel():
        found.append(reference_for(op)(named))
        return accesses

    if device.is_capturing():
        raise StandInError(f"{op} in a CUDA graph, where the host cannot wait for it.")
    device.launch(str(op), kernel)
    torch.cuda.current_stream().synchronize()
    for name in outs:
        given[name].resize_(named[name].shape).copy_(named[name])
    originals = {id(named[name]): x for name, x in given.items() if isinstance(x, Tensor)}

    def to_device(x):
        if not isinstance(x, Tensor):
            return x
        return originals[id(x)] if id(x) in originals else x.to("cuda")

    return tree_map(to_device, found[0])


def _is_on_gpu(x):
    return isinstance(x, Tensor) and x.is_cuda


class _Arguments:
    """The arguments of one call, by name."""

    def __init__(self, op, args, kwargs):
        self._op, self._name = op, op.overloadpacket.__name__
        self._declared = op._schema.arguments
        self.named = {each.name: x for each, x in zip(self._declared, args, strict=False)} | kwargs

    def call(self, kernel, keys):
        return kernel.call_boxed(keys, **(self.named | self._numbers_as_tensors()))

    def _numbers_as_tensors(self):
        """The 2 of `x * 2` reaches Python as a number. A tensor of the result's type promotes alike."""
        tensors = {}
        for each in self._declared:
            number = self.named.get(each.name)
            if isinstance(number, int | float | complex) and isinstance(each.type, torch.TensorType):
                first = next(x for x in self.named.values() if isinstance(x, Tensor))
                exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)
                tensors[each.name] = exact.to(torch.result_type(first, number))
        return tensors

    def is_copy_with_host(self):
        """torch makes these of the library's copies, and of ops that come by here."""
        return self._name in ("copy_", "_foreach_copy_") and any(
            isinstance(x, Tensor) and not x.is_cuda for x in tree_leaves(self.named)
        )

    def cannot_dry_run(self):
        """Whether the real op would need values, or a library that is not there."""
        if "indices" in self.named and self._name in ("index", "_index_put_impl_"):
            has_mask = any(x is not None and x.dtype == torch.bool for x in self.named["indices"])
            return has_mask and (self._name == "index" or self.named["values"].numel() > 1)
        if self.named.get("output_size") is not None and self._name == "repeat_interleave":
            return False
        reads_values = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(self._op.tags)
        is_foreign = self._name.startswith(_FOREIGN) and self._name not in _NOT_FOREIGN
        return bool(reads_values) or is_foreign

    def cpu_generator(self):
        """Its numbers are not a card's, but they too follow from the CUDA generator's seed and offset."""
        if torch.Tag.nondeterministic_seeded not in self._op.tags or "attention" in self._name:
            return None
        source = self.named.get("generator") or torch.cuda.default_generators[torch.cuda.current_device()]
        # A graph keeps its generator, which then moves on with each replay.
        state = (
            next(_captured_draws) if device.is_capturing() else (source.initial_seed(), source.get_offset())
        )
        return torch.Generator().manual_seed(zlib.crc32(repr(state).encode()))

    def on_host(self, generator):
        """As a CPU op takes them."""
        named = dict(self.named)
        if not torch._C._should_allow_numbers_as_tensors(self._name):
            named |= self._numbers_as_tensors()
        return tree_map(_to_host, named) | ({"generator": generator} if generator else {})

    def written(self):
        changed = [each.name for each in self._declared if each.alias_info and each.alias_info.is_write]
        return tree_leaves([self.named.get(name) for name in changed])

    def accesses(self):
        written = self.written()
        on_gpu = filter(_is_on_gpu, tree_leaves(self.named))
        return [Access.of(x, any(x is y for y in written)) for x in on_gpu]


def _to_host(x):
    if isinstance(x, Tensor):
        return device.on_host(x) if x.is_cuda else x.clone()  # A launch takes a CPU scalar by value.
    return torch.device("cpu") if isinstance(x, torch.device) else x
