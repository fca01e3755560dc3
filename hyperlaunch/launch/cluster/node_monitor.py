"""Judge a round from what its nodes post."""

import signal
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from hyperlaunch.launch.ranks.processes import Clock, Job
from hyperlaunch.launch.ranks.round_result import SETTLE_S, RankState, RoundResult, judge, lost_node


class Post(NamedTuple):
    name: str
    has_endpoint: bool
    signal: int | None
    stamp: float
    """Only ever compared for equality: it changes while the node lives."""
    ranks: list[dict[str, Any]]


class NodeMonitor:
    """The newest post of each node that this one watches, and how long ago it changed."""

    def __init__(self, job: Job, num_working: int, posts: Mapping[int, Post], patience_s: float) -> None:
        self._job, self._num_working, self._patience_s = job, num_working, patience_s
        self._posts = dict(posts)
        self._ages = dict.fromkeys(posts, 0.0)
        self._clock = Clock()

    def hear(self, posts: Mapping[int, Post]) -> None:
        elapsed_s = self._clock.lap()
        for index, post in posts.items():
            self._ages[index] = self._ages[index] + elapsed_s if post.stamp == self._posts[index].stamp else 0
            self._posts[index] = post

    def missing(self, suspicious: bool = False) -> RoundResult | None:
        """`suspicious`: a rank has lost a connection, so a short silence is proof enough."""
        age_s, name = self._quietest()
        return lost_node(name) if age_s > (SETTLE_S if suspicious else self._patience_s) else None

    def reason_to_stop(self, knocked: bool) -> int | None:
        """The signal to give this node's ranks, on behalf of another node or of one that wants to join."""
        signals = (post.signal for post in self._posts.values() if post.signal)
        return next(signals, signal.SIGUSR1 if knocked else None)

    def judge(self, own: Post, knocked: bool) -> RoundResult | None:
        """For node 0, which watches all the others."""
        posts = [own, *self._posts.values()]
        if any(not post.ranks for post in posts[: self._num_working]):
            return self.missing()
        ranks = [RankState(**state) for post in posts for state in post.ranks]
        verdict = judge(ranks, self._job.run.launch.timeout_s, self._quietest())
        if verdict is None or verdict.status < 128:
            return verdict or self.missing()
        leaving = [post for post in posts if post.signal]
        if not leaving:
            return replace(verdict, message="A node is joining.", again=True) if knocked else verdict
        if len(posts) - len(leaving) < self._job.node_counts[0] or any(post.has_endpoint for post in leaving):
            return verdict
        return replace(verdict, message=f"Going on without {', '.join(p.name for p in leaving)}.", again=True)

    def _quietest(self) -> tuple[float, str]:
        working = (index for index in self._posts if index < self._num_working)
        return max(((self._ages[index], self._posts[index].name) for index in working), default=(0.0, ""))
