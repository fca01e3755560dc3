"""An exponential moving average of the weights, for evaluation and export (Polyak and Juditsky, 1992).

As in Adam, its bias is corrected: it is a weighted mean of the weights after each step, and so holds
nothing of the initial ones, however short the run.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from hyperlaunch.compat import lerp_each
from hyperlaunch.distributed.device import synchronize
from hyperlaunch.engine.engine import Engine
from hyperlaunch.run_folder.checkpoint.manifest import AVERAGE
from hyperlaunch.run_folder.checkpoint.read import Reader
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot


class WeightAverage:
    def __init__(self, engine: Engine, decay: float) -> None:
        self._engine, self._decay = engine, decay
        self._shards = [shard for shard in engine.shards.values() if shard.trainable]
        self._weights = [shard.tensor.detach() for shard in self._shards]
        self._averages = [weight.clone() for weight in self._weights]
        self._total = 0.0  # of the steps' shares so far, which tends to 1

    def update(self) -> None:
        self._wait_for_weights()
        self._total = self._decay * self._total + 1 - self._decay
        if self._weights:
            lerp_each(self._averages, self._weights, (1 - self._decay) / self._total)

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def save_state(self, snapshot: Snapshot) -> None:
        snapshot.local["average"] = self._total
        for shard, average in zip(self._shards, self._averages, strict=True):
            if shard.is_saved:
                snapshot.tensors[AVERAGE + shard.name] = shard.slices(average, must_be_finite=True)

    def restore_state(self, saved: Reader) -> None:
        """If the run has had no average so far, it begins here."""
        self._total = saved.local("average", rank=0) or 0.0
        for shard, average in zip(self._shards, self._averages, strict=True):
            shard.load(saved, AVERAGE + shard.name, average)

    def _swap(self) -> None:
        """By value, since a compiled step reads the weights where they are."""
        self._wait_for_weights()
        for weight, average in zip(self._weights, self._averages, strict=True):
            values = weight.clone()
            weight.copy_(average)
            average.copy_(values)

    def _wait_for_weights(self) -> None:
        if self._engine.target.config.offload.weights:  # The device may still be reading or writing them.
            synchronize(self._engine.world.device)
