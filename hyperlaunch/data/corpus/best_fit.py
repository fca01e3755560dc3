"""Bin packing, of documents into sequences and of branches under their prefix."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")


def fit(
    items: Sequence[tuple[Item, int]], capacity: int, most: int, counts: Sequence[int] | None = None
) -> list[list[Item]]:
    """Best fit, in the given order: each item, of its given size, joins the fullest bin that has room for it.

    An item counts once towards the `most` of a bin, or as `counts` says. One that counts for more lies alone.
    """
    bins: list[list[Item]] = []
    totals: list[int] = []
    rooms: list[tuple[int, int]] = []  # of the bins that can take more, in order, each with its index
    for number, (item, size) in enumerate(items):
        count, at = counts[number] if counts else 1, bisect_left(rooms, (size, 0))
        while at < len(rooms) and totals[rooms[at][1]] + count > most:
            at += 1
        room, index = rooms.pop(at) if at < len(rooms) else (capacity, len(bins))
        if index == len(bins):
            bins.append([])
            totals.append(0)
        bins[index].append(item)
        totals[index] += count
        if room > size and totals[index] < most:
            insort(rooms, (room - size, index))
    return bins
