"""What `plan` and a run need to know of the scans in a graph: their memory, their traffic and their form.

The counts follow the tensors that each form makes. `tests/recurrent/test_kernels.py` holds the chunked
form's to its real peak, and the rehearsal holds fla's.
"""

import math
from collections import Counter
from typing import Any, NamedTuple

from hyperlaunch.config.schema.layout import max_documents
from hyperlaunch.graph.ir.step import StepGraph
from hyperlaunch.graph.lowering.recurrent import chunked, fla_kernels
from hyperlaunch.graph.lowering.recurrent.inputs import ScanInputs
from hyperlaunch.graph.lowering.recurrent.kernels import scan
from hyperlaunch.machine.card import INSTALL_FLA

_FP32 = 4
_TUNING_BYTES = 256 * 2**20  # that Triton takes while it times a kernel, in the first step


class _Counts(NamedTuple):
    """Of tensors. Each kind has a row for every token of every head, but the states have one for a chunk."""

    keys: float
    values: float
    squares: float  # as wide as a chunk
    states: float


# By form, whether it is the delta rule, and whether it is backward. In the form's own precision.
_HELD = {
    ("fla", True, False): _Counts(1, 2, 0, 1),
    ("fla", True, True): _Counts(3, 3, 0, 2),
    ("fla", False, False): _Counts(2, 0, 0, 1),
    ("fla", False, True): _Counts(4, 0, 0, 4),
    ("chunked", True, False): _Counts(2, 6.5, 4, 1),
    ("chunked", True, True): _Counts(6, 12, 8, 2),
    ("chunked", False, False): _Counts(0, 5, 2, 1),
    ("chunked", False, True): _Counts(2, 8, 4, 2),
}
_READ_AND_WRITTEN = {
    ("fla", True, False): _Counts(7, 6, 2, 2),
    ("fla", True, True): _Counts(16, 14, 2, 4),
    ("fla", False, False): _Counts(5, 3, 0, 2),
    ("fla", False, True): _Counts(12, 6, 0, 10),
    ("chunked", True, False): _Counts(12, 20, 24, 6),
    ("chunked", True, True): _Counts(40, 60, 60, 18),
    ("chunked", False, False): _Counts(2, 14, 12, 5),
    ("chunked", False, True): _Counts(10, 40, 32, 15),
}
# The chunked form's launches for a block and for a chunk, by the same two questions.
_LAUNCHES = {(True, False): (30, 6), (True, True): (90, 12), (False, False): (20, 3), (False, True): (55, 6)}


class ScanCost:
    """Of a call of `scan` or `scan_backward`, given its arguments by name."""

    def __init__(self, call: dict[str, Any]) -> None:
        self._x, self._device = ScanInputs(*call["inputs"]), call["device"]
        self._kind = call["form"], self._x.beta is not None, "gradient" in call
        self._has_branches, self.is_chunked = call["trees"] is not None, call["form"] == "chunked"
        self._chunk = chunked.CHUNK[self._device] if self.is_chunked else fla_kernels.CHUNK
        self._num_rows, self._length = self._x.v.shape[:2]

    def scratch_bytes(self) -> list[int]:
        """The blocks that it holds at its fullest, beside its results."""
        x, length = self._x, self._length
        if self.is_chunked:
            length = min(-(-length // self._chunk) * self._chunk, chunked.BLOCK[self._device])
        blocks = self._bytes(_HELD[self._kind], length)
        if not self.is_chunked:
            blocks.append(_TUNING_BYTES)
        if self._has_branches:  # the levels' copies, and at worst three states for each branch
            state_bytes = _FP32 * math.prod(x.v.shape[2:]) * x.k.shape[3]
            blocks += [each.nbytes for each in (*x.tensors, x.v)] * (2 if self._kind[2] else 1)
            blocks += [self._num_rows * max_documents(self._length) * state_bytes] * 3
        return [size for size in blocks if size]

    def traffic(self) -> int:
        """A core works on each block in its cache."""
        if self._device == "cpu":
            return sum(each.nbytes for each in (*self._x.tensors, self._x.v)) * (2 if self._kind[2] else 1)
        return sum(self._bytes(_READ_AND_WRITTEN[self._kind], self._length))

    def num_launches(self) -> int:
        """Of torch's ops. One of Triton's takes the host about as long as five."""
        if not self.is_chunked:
            return 5 * (8 if self._kind[2] else 5)
        for_a_block, for_a_chunk = _LAUNCHES[self._kind[1:]]
        num_blocks = math.ceil(self._length / chunked.BLOCK[self._device])
        return for_a_block * num_blocks + for_a_chunk * math.ceil(self._length / self._chunk)

    def _bytes(self, counts: _Counts, length: int) -> list[int]:
        (num_heads, value_width), key_width = self._x.v.shape[2:], self._x.k.shape[3]
        widths = key_width, value_width, self._chunk, key_width * value_width / self._chunk
        size = self._num_rows * length * num_heads * (_FP32 if self.is_chunked else self._x.v.itemsize)
        return [int(size * width * count) for width, count in zip(widths, counts, strict=True)]


def describe_scans(step: StepGraph) -> str:
    """Which kernels the recurrent layers get, and how to get faster ones. Empty if there are none."""
    calls = [node for graph in step.graphs for node in graph.find_nodes(op="call_function", target=scan)]
    forms, target = Counter(node.args[3] for node in calls), step.target
    if not forms:
        return ""
    if not forms["chunked"]:
        return f"Recurrent layers run on the kernels of flash-linear-attention, from: {INSTALL_FLA}"
    text = "Recurrent layers run in chunks, on torch's own ops."
    if target.hardware.device != "cuda":
        return text
    if not target.hardware.has("fla"):
        return (
            f"{text} flash-linear-attention's kernels are faster. `hyperlaunch doctor` says what they need."
        )
    if target.dtype.itemsize > 2:
        return f"{text} The faster kernels of flash-linear-attention need precision=bf16."
    return f"{text} flash-linear-attention takes even widths, and keys up to {fla_kernels.MOST_KEY_WIDTH}."
