"""Learn a frozen teacher's distribution on the student's own answers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from hyperlaunch.config.job import ModelSpec
from hyperlaunch.config.schema.generation import GenerationConfig
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.data.answers import SAMPLED, AnswerRows
from hyperlaunch.rollouts.metrics import rollout_metrics
from hyperlaunch.rollouts.rollout import Rollout
from hyperlaunch.tasks.advantages import num_own_tokens, token_weights
from hyperlaunch.tasks.distill import Distill
from hyperlaunch.tasks.online import OnlineTask
from hyperlaunch.tasks.task import Launch

if TYPE_CHECKING:
    from hyperlaunch.models.built import BuiltModel
    from hyperlaunch.run_folder.step_log import Row


class DistillOnPolicy(OnlineTask, Distill):
    def __init__(self, config: ObjectiveConfig, generation: GenerationConfig) -> None:
        OnlineTask.__init__(self, config, generation)
        Distill.__init__(self, config)
        self.description = f"{self.description}, on {config.group_size} answers of its own to each prompt"

    def attach(self, model: "BuiltModel", spec: ModelSpec, weights: bool = True) -> "BuiltModel":
        import torch

        from hyperlaunch.objectives.distill import distill_on_policy

        model = super().attach(model, spec, weights)
        teacher = model.objective.teacher
        assert teacher is not None
        smaller = None if self._teacher_size == model.vocab_size else self._teacher_size
        function = partial(distill_on_policy, self.config, self.generation.temperature, teacher, smaller)
        declared = {SAMPLED: (torch.float32, "seq_len")}
        return replace(model, objective=replace(model.objective, function=function, declared=declared))

    def weigh(self, rollouts: Sequence[Rollout]) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(len(rollouts)), token_weights(rollouts, self.config, self.generation.max_tokens)

    def evaluate(self, launch: Launch, step: int) -> "Row":
        """The divergence on one answer to each held-out prompt."""
        from hyperlaunch.engine.batches import answer_batch
        from hyperlaunch.tasks.online_batches import answers_of

        assert self.source is not None
        engine, size = launch.engine, self.source.answers_per_step
        rollouts = self.source.held_out(step, self.generation.temperature)
        with launch.supervisor.busy("evaluating"):
            trimmer, parts = engine.trimmer(training=False), []
            for some in (rollouts[first : first + size] for first in range(0, len(rollouts), size)):
                answers = answers_of(some, *self.weigh(some), launch.data)
                rows = AnswerRows(answers, self.packer(launch.job, launch.data))
                parts.append(engine.measure(answer_batch(rows, engine.inputs, trimmer, step)))
        totals = sum(parts[1:], parts[0])
        figures = {"loss": totals.loss().item(), "kl": totals.means()["kl"].item()}
        figures = engine.world.gather(figures)[0]  # The ranks must agree exactly.
        figures |= {"tokens": int(num_own_tokens(rollouts).sum()), **rollout_metrics(rollouts)}
        return {f"eval_{name}": figure for name, figure in figures.items()}
