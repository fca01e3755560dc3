"""A GRPO step on made-up answers, for `roofline`, and the work that the plain model would do for them."""

import numpy as np
from torch import Tensor

from benchmarks.harness.tree_steps import flex_flops
from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.run import Run
from hyperlaunch.data.answers import Answer, AnswerRows, Packer
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.batches import answer_batch
from hyperlaunch.engine.build import build_engine
from hyperlaunch.objectives.documents import rows_of
from hyperlaunch.optim.optimizer import Optimizer
from hyperlaunch.tasks.build import model_of
from hyperlaunch.train.setup import agreed_budgets

PROMPT_TOKENS, MEDIAN_ANSWER_TOKENS = 256, 3000


class StepOnAnswers:
    """Lengths are log-normal, up to generation.max_tokens. No group is left out, and one program runs all."""

    def __init__(self, run: Run, world: World) -> None:
        job, shape, random = Job(run), run.batch_shape(packed=True), np.random.default_rng(0)
        model, size = model_of(job), (run.train.global_batch_size, run.objective.group_size)
        lengths = random.lognormal(np.log(MEDIAN_ANSWER_TOKENS), 0.6, size).astype(int)
        answers = [
            Answer(group, [1] * PROMPT_TOKENS, [1] * length, [-1.0] * length, None, 1.0, 1.0)
            for (group, _), length in np.ndenumerate(lengths.clip(1, run.generation.max_tokens))
        ]
        budgets = agreed_budgets(job, model, shape, world)
        self._engine = build_engine(job.engine, model, shape, world, budgets=budgets)
        self._optimizer, self._run = Optimizer(self._engine, job.optimizer), run
        rows = AnswerRows(answers, Packer(run.train.seq_len))
        self._batch = answer_batch(rows, self._engine.inputs, self._engine.trimmer(), 1)
        self.model_flops = _model_flops(run, self._engine.num_parameters, answers)

    def __call__(self, index: int) -> Tensor:
        result = self._engine.step(self._batch, index)
        self._optimizer.update(result, self._run.optimizer.lr)
        return result.loss

    def flops_of_a_product(self, index: int) -> float:
        """In Flex, in the mean over the micro-batches."""
        width = self._run.model.num_heads * self._run.model.head_width
        return float(np.mean([flex_flops(row, width) for row in rows_of(self._batch)]))


def _model_flops(run: Run, num_parameters: int, answers: list[Answer]) -> float:
    """Of forward and backward: each prompt once, no padding, and only the keys that are seen."""
    shared = PROMPT_TOKENS - 1
    spans = [(0, shared)] * run.train.global_batch_size + [(shared, x.extent.size) for x in answers]
    num_tokens = sum(stop - first for first, stop in spans)
    num_pairs = sum((stop * (stop + 1) - first * (first + 1)) // 2 for first, stop in spans)
    width = run.model.num_layers * run.model.num_heads * run.model.head_width
    return 6.0 * num_parameters * num_tokens + 12.0 * width * num_pairs
