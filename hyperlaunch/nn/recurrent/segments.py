"""Where a recurrent layer starts anew in a packed sequence, and where it goes on from an earlier state.

    tokens      p p a a b b | d d
    positions   0 1 2 3 2 3 | 0 1
    segments    0 0 1 1 2 2 | 3 3
    parents     -   0   0   | -

A document begins at position 0. If it has branches, it is a tree, laid out depth first: a token follows the
nearest one before it whose position is one less. A segment is a stretch without a fork. It starts from the
state in which its parent ends.
"""

from typing import NamedTuple

import numpy as np

NO_PARENT = -1


class Segment(NamedTuple):
    """`start` and `stop` count the tokens of all rows, laid end to end."""

    start: int
    stop: int
    parent: int  # the index of an earlier segment, or NO_PARENT
    level: int  # how many ancestors it has


def segments_of(positions: np.ndarray, has_branches: bool) -> list[Segment]:
    """Those of [rows, tokens] positions, in order. Without branches, only the zeros among them matter."""
    flat = positions.flatten()
    is_root = (flat == 0) | (np.arange(len(flat)) % positions.shape[1] == 0)
    follows = _forks(flat, is_root) if has_branches else {}
    starts = sorted({*np.flatnonzero(is_root).tolist(), *follows, *(x + 1 for x in follows.values())})
    segments: list[Segment] = []
    ending_at: dict[int, int] = {}
    for start, stop in zip(starts, [*starts[1:], len(flat)], strict=True):
        parent = NO_PARENT if is_root[start] else ending_at[follows.get(start, start - 1)]
        level = 0 if parent == NO_PARENT else segments[parent].level + 1
        ending_at[stop - 1] = len(segments)
        segments.append(Segment(start, stop, parent, level))
    return segments


def _forks(positions: np.ndarray, is_root: np.ndarray) -> dict[int, int]:
    """For each token that does not follow its neighbour, the place of the token that it follows."""
    steps_back = np.flatnonzero((np.diff(positions) < 1) & ~is_root[1:]) + 1
    return {
        place: int(np.flatnonzero(positions[:place] < positions[place])[-1]) for place in steps_back.tolist()
    }
