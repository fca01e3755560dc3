"""What torch's CUDA allocator reserves for a step's requests, with expandable segments.

Large tensors share one range of addresses. Each takes the smallest gap that holds it, and else goes at the
end. The range never shrinks, so it comes to hold the gaps that no later tensor fitted, as well as the
tensors.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable, Sequence

# A block and its size. A size of 0 frees the block.
Request = tuple[Hashable, int]

_SMALL_BYTES = 2**20  # these have a range of their own, which stays small
_PAGE_BYTES = 2 * 2**20
_SHARED_SEGMENT_BYTES = 20 * 2**20  # for tensors of less than half of that
_WORKSPACE_BYTES = 64 * 2**20  # cuBLAS's workspace, the small tensors, and the last pages
# Triton times each kernel at its first launch, with a buffer and copies of its own. They lengthen a short
# range, and find room in a long one.
_TUNING_BYTES = 128 * 2**20
_LONG_RANGE_BYTES = 2**30
# Inductor orders a region's tensors in its own way, which moves the gaps. The GPU rehearsal
# compares this with torch's own allocator, and `qwen3_4b_grpo` needs the most.
_MARGIN = 1.021


def reserved_bytes(fixed_bytes: int, requests: Iterable[Request]) -> int:
    """`fixed_bytes` were taken before the step and stay, so they leave no gaps."""
    longest = _replay(_AddressRange(), requests)
    while_tuning = min(longest, _LONG_RANGE_BYTES) + _TUNING_BYTES
    return int(_MARGIN * (fixed_bytes + max(longest, while_tuning))) + _WORKSPACE_BYTES


def pool_bytes(requests: Sequence[Request]) -> int:
    """What a pool of its own takes, as symmetric memory has. It grows by separate segments."""
    most_small = sum(dict(each for each in requests if 0 < each[1] <= _SMALL_BYTES).values())
    return _replay(_Segments(), requests) + _rounded_up(most_small, _PAGE_BYTES)


def _replay(space: "_AddressRange", requests: Iterable[Request]) -> int:
    places = {}
    for block, size in requests:
        if size > _SMALL_BYTES:
            places[block] = space.take(size), size
        elif block in places:
            space.give_back(*places.pop(block))
    return space.longest


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class _AddressRange:
    def __init__(self) -> None:
        self.longest = self._end = 0
        self._gaps: list[tuple[int, int]] = []  # size and start, the smallest first
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int:
        index = bisect_left(self._gaps, (size, 0))
        if index == len(self._gaps):
            self._end += size
            self.longest = max(self.longest, self._end)
            return self._end - size
        room, start = self._gaps.pop(index)
        del self._stop_of[start], self._start_of[start + room]
        if room > size:
            self._open_gap(start + size, start + room)
        return start

    def give_back(self, start: int, size: int) -> None:
        stop = start + size
        if (earlier := self._start_of.get(start)) is not None:
            self._close_gap(earlier, start)
            start = earlier
        if (later := self._stop_of.get(stop)) is not None:
            self._close_gap(stop, later)
            stop = later
        if stop == self._end:
            self._end = start
        else:
            self._open_gap(start, stop)

    def _open_gap(self, start: int, stop: int) -> None:
        insort(self._gaps, (stop - start, start))
        self._stop_of[start], self._start_of[stop] = stop, start

    def _close_gap(self, start: int, stop: int) -> None:
        del self._gaps[bisect_left(self._gaps, (stop - start, start))]
        del self._stop_of[start], self._start_of[stop]


class _Segments(_AddressRange):
    def take(self, size: int) -> int:
        if not self._gaps or self._gaps[-1][0] < size:
            is_shared = size < _SHARED_SEGMENT_BYTES // 2
            length = _SHARED_SEGMENT_BYTES if is_shared else _rounded_up(size, _PAGE_BYTES)
            self._open_gap(self._end, self._end + length)
            self._end += length + 1  # That byte keeps its gaps apart from the next segment's.
            self.longest += length
        return super().take(size)
