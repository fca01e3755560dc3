"""A step on the model's own answers: get them, weigh them, lay them out, and check who has sampled them."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from hyperlaunch.data.answers import Answer, AnswerRows
from hyperlaunch.data.load import Data
from hyperlaunch.data.prompts import PromptSamples
from hyperlaunch.engine.batches import answer_batch
from hyperlaunch.engine.engine import StepResult
from hyperlaunch.engine.trimming import Trimmer
from hyperlaunch.objectives.terms import Batch
from hyperlaunch.rollouts.metrics import rollout_metrics
from hyperlaunch.rollouts.replay import Replay
from hyperlaunch.rollouts.rollout import Rollout
from hyperlaunch.run_folder.folder import RunFolder
from hyperlaunch.tasks.advantages import num_own_tokens
from hyperlaunch.tasks.batches import Batches
from hyperlaunch.tasks.online import OnlineTask
from hyperlaunch.tasks.sampler_gap import AnotherModel, check_gap
from hyperlaunch.tasks.task import Launch

log = logging.getLogger(__name__)

_IDLE_STEPS_TO_WARN_OF = 5


class OnlineBatches(Batches):
    def __init__(self, task: OnlineTask, launch: Launch, folder: RunFolder, trimmer: Trimmer) -> None:
        assert task.source is not None
        self._task, self._source, self._launch, self._trimmer = task, task.source, launch, trimmer
        self._length, self._replay = folder.start.length, Replay(launch.job, folder, launch.engine.world)
        self.steps = self._length.steps_left
        self._source.collector.last_step = self._length.last_step
        self._num_idle_steps = 0

    def of_step(self, number: int) -> Iterator[Batch]:
        launch, started = self._launch, time.perf_counter()
        self._number, self._rollouts = number, self._rollouts_of(number)
        self._figures = rollout_metrics(self._rollouts) | {"sample_s": time.perf_counter() - started}
        advantages, weights = self._task.weigh(self._rollouts)
        self._note_idle_step(is_idle=not weights.any())
        self._answers = answers_of(self._rollouts, advantages, weights, launch.data)
        rows = AnswerRows(self._answers, self._task.packer(launch.job, launch.data))
        self._task.measure(rows, number)
        batch = answer_batch(rows, launch.engine.inputs, self._trimmer, number)
        for count in range(1, self._task.config.updates_per_step + 1):
            self._num_updates = count
            yield batch
            launch.supervisor.beat()

    def checked(self, result: StepResult) -> StepResult:
        """Only before the first update should the trainer agree with the sampler."""
        if self._num_updates == 1 and "sampler_gap" in result.terms:
            # Over tokens that are drawn from a distribution, this mean estimates its entropy.
            self._figures["entropy"] = 0.0 - float(_own_logprobs(self._rollouts).mean())
            self._figures["sampler_gap"] = result.terms["sampler_gap"].item()
            is_behind = self._rollouts[0].weights_of_step < self._number - 1
            spread = float(_own_logprobs(self._answers).std())
            try:
                check_gap(self._launch, self._number, result, spread, is_behind)
            except AnotherModel:
                self._replay.set_aside_from(self._number)
                raise
        return replace(result, real_share=result.real_share * self._num_updates, figures=self._figures)

    def _rollouts_of(self, number: int) -> list[Rollout]:
        rollouts = self._replay.read(number)
        if rollouts is None:
            rollouts = self._task.shaped(self._source.of_step(number, self._records(number)))
            self._replay.write(number, rollouts)
        following = number + 1
        if self._task.generation.ahead and following in self.steps and not self._replay.has(following):
            self._source.begin_ahead(following, self._records(following))
        return rollouts

    def _records(self, number: int) -> list[int]:
        """The last step of an epoch may have fewer."""
        indices = range(self._length.samples_after(number - 1), self._length.samples_after(number))
        return [record for record in self._launch.data.train.row_numbers(indices) if record is not None]

    def _note_idle_step(self, is_idle: bool) -> None:
        self._num_idle_steps = self._num_idle_steps + 1 if is_idle else 0
        if self._num_idle_steps != _IDLE_STEPS_TO_WARN_OF:
            return
        cause = "within each group, all rewards were equal"
        if self._task.config.cut_off == "mask":
            cause += ", or objective.cut_off=mask has left the answers out"
        log.warning(
            f"The last {self._num_idle_steps} steps had nothing to learn from: {cause}. "
            f"rollouts/step-{self._number}.jsonl has the answers and their rewards."
        )


def _own_logprobs(answers: Sequence[Rollout | Answer]) -> np.ndarray:
    return np.array([x for answer in answers for x in answer.logprobs if x is not None])


def answers_of(
    rollouts: Sequence[Rollout], advantages: np.ndarray, weights: np.ndarray, data: Data
) -> list[Answer]:
    """Those that have a weight. The loss divides by the number of their labels, so the weights undo that.

    A step without any still needs gradients of zero for the optimizer. It runs one answer for that, which
    also shows the sampler's gap.
    """
    counts = num_own_tokens(rollouts)
    chosen = np.flatnonzero(weights) if weights.any() else np.flatnonzero(counts)[:1]
    weights = weights * counts[chosen].sum()
    answers, pictures = [], dict[int, np.ndarray]()
    for number in chosen:
        rollout = rollouts[number]
        if data.gallery is not None and rollout.record not in pictures:
            assert isinstance(data.train, PromptSamples)
            pictures[rollout.record] = data.train.prompt(rollout.record).picture_numbers
        end = len(rollout.logprobs)
        while rollout.logprobs[end - 1] is None:  # No counted token sees an environment's last words.
            end -= 1
        tokens = rollout.prompt_ids, rollout.completion_ids[:end], rollout.logprobs[:end]
        weighing = advantages[number], weights[number]
        answers.append(Answer(rollout.group, *tokens, pictures.get(rollout.record), *weighing))
    return answers
