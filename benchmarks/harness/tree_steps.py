"""Steps on a file's own sequences, for `roofline`, and the blocks of each that Flex does not skip."""

import torch
from torch import Tensor

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.run import Run
from hyperlaunch.data.samples import SUBTREE_ENDS
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.batches import as_tensors
from hyperlaunch.engine.build import build_engine
from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.lowering.attention import flex
from hyperlaunch.graph.lowering.attention.ranges import Rows, visible_ranges
from hyperlaunch.graph.sharding.branches import with_branches
from hyperlaunch.objectives.terms import Batch
from hyperlaunch.optim.optimizer import Optimizer
from hyperlaunch.tasks.build import build_task, model_of


class StepsOnData:
    """The rank has one sequence in a step, and its attention is causal."""

    def __init__(self, run: Run, world: World) -> None:
        job = Job(run)
        self._data, self._rate = build_task(job.task).load_data(job.data, None, None), run.optimizer.lr
        model = model_of(job).with_trees(self._data.has_trees)
        self._width = run.model.num_heads * run.model.head_width
        self._engine = build_engine(job.engine, model, run.batch_shape(packed=True), world)
        self._optimizer, self.num_sequences = Optimizer(self._engine, job.optimizer), len(self._data.train)

    def __call__(self, index: int) -> Tensor:
        result = self._engine.step(self._batch(index), index)
        self._optimizer.update(result, self._rate)
        return result.loss

    def flops_of_a_product(self, index: int) -> int:
        return flex_flops(self._batch(index), self._width)

    def _batch(self, index: int) -> dict[str, Tensor]:
        return as_tensors(self._data.train.arrays([index]), self._engine.inputs)


def flex_flops(batch: Batch, width: int) -> int:
    """Of a product in one row. The step's own functions list its blocks: the stand-in holds no values."""
    if SUBTREE_ENDS not in batch:
        return 0
    positions, length = batch["positions"], batch["positions"].shape[1]
    attention, operands = with_branches(Attention(length, 1.0, True), [], batch[SUBTREE_ENDS], positions)
    whole = Rows(torch.tensor([0, length, 0, 0]), length)
    ranges = visible_ranges(attention, positions, whole, whole)
    num_partly, _, num_wholly, *_ = flex.visible_blocks(ranges, attention, operands, length)
    return 2 * int(num_partly.sum() + num_wholly.sum()) * flex.BLOCK**2 * width
