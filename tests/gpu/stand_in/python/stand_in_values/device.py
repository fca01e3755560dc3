"""The stand-in's library as Python sees it: its memory, its streams and its faults."""

import ctypes
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_size_t, c_void_p
from typing import NamedTuple

import torch

_Work = ctypes.CFUNCTYPE(None)
_library = ctypes.CDLL("libcuda.so.1")
_captured = []  # A graph may call these at any later time.


def _function(name, result, *arguments):
    return ctypes.CFUNCTYPE(result, *arguments)((f"stand_in_{name}", _library))


is_dry_run = _function("is_dry_run", c_bool)
_set_dry_run = _function("set_dry_run", None, c_bool)
_is_capturing = _function("is_capturing", c_bool, c_void_p)
_enqueue = _function("enqueue", None, c_void_p, _Work)
_begin_kernel = _function("begin_kernel", None, c_void_p)
_access = _function("access", None, c_void_p, c_char_p, c_void_p, c_size_t, c_bool)
_fault = _function("fault", None, c_char_p)
_take_fault = _function("take_fault", c_char_p)


class StandInError(RuntimeError):
    def __init__(self, found):
        super().__init__(f"The stand-in GPU found {found}")


class Access(NamedTuple):
    start: int
    stop: int
    is_write: bool

    @classmethod
    def of(cls, x, is_write):
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        size = (last + 1) * x.element_size() if x.numel() else 0
        return cls(x.data_ptr(), x.data_ptr() + size, is_write)


def on_host(x):
    """A CPU tensor over the bytes of a CUDA tensor. Like a kernel's pointer, it does not keep them alive."""
    storage = x.untyped_storage()
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype)
    same = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=x.dtype).set_(same, x.storage_offset(), x.shape, x.stride())


@contextmanager
def dry_run():
    """In this context the stand-in computes nothing, as it does without values."""
    _set_dry_run(True)
    try:
        yield
    finally:
        _set_dry_run(False)


@contextmanager
def unobserved():
    """The program's modes, autocast and autograd do not reach into a kernel."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():  # noqa: SIM117
        with torch._C._DisableFuncTorch(), torch._C._DisablePythonDispatcher(), torch.no_grad():
            yield


def _current_stream():
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())


def is_capturing():
    return _is_capturing(_current_stream())


def launch(label, kernel):
    """Run `kernel` on the current stream, or in each replay of the graph that captures it.

    It takes no arguments, and returns its accesses.
    """
    stream = _current_stream()

    def run():
        _begin_kernel(stream)
        with unobserved():
            accesses = kernel()
        for start, stop, is_write in accesses:
            _access(stream, label.encode(), start, stop - start, is_write)

    def replay():
        try:
            run()
        except Exception as error:  # It could not pass through the library.
            _fault(f"an error in a replay of {label}: {error!r}".encode())

    if _is_capturing(stream):
        _captured.append(_Work(replay))
        _enqueue(stream, _captured[-1])
    else:
        run()
    if found := _take_fault():
        raise StandInError(found.decode())
