"""Move each router's bias against its experts' loads, once a step (Wang et al., 2024, arXiv:2408.15664).

Every rank holds the biases and knows the loads of the global batch, so all make the same change.
"""

from collections.abc import Mapping

from torch import Tensor

from hyperlaunch.engine.shards import LocalShard
from hyperlaunch.engine.totals import Totals


def update_biases(shards: Mapping[str, LocalShard], totals: Totals, rate: float, is_finite: Tensor) -> None:
    """A step that is not finite changes no weight, and so no bias."""
    loads: dict[str, Tensor] = {}
    for term, bias in totals.loads.items():
        assert bias is not None
        loads[bias] = loads[bias] + totals.sums[term] if bias in loads else totals.sums[term]
    for bias, load in loads.items():
        load = load.round()  # the ranks' shares of a count may be thirds
        direction = (load.sum() - len(load) * load).sign().where(is_finite, 0)
        shards[bias].tensor.add_(direction, alpha=rate)
