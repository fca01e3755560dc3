"""Sample a group of answers to each prompt, and learn from how their rewards differ."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hyperlaunch.config.schema.generation import GenerationConfig
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.data.answers import OLD, PLACES_IN_ROW, REFERENCE, SAMPLED, AnswerRows
from hyperlaunch.errors import InputError
from hyperlaunch.rollouts.metrics import rollout_metrics
from hyperlaunch.rollouts.rollout import Rollout
from hyperlaunch.rollouts.setup import pin_reward_model, reward_model_folder
from hyperlaunch.tasks.advantages import advantages_of, token_weights, with_overlong_penalty
from hyperlaunch.tasks.online import OnlineTask
from hyperlaunch.tasks.task import Launch

if TYPE_CHECKING:
    from torch import Tensor

    from hyperlaunch.objectives.terms import Batch, Objective
    from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot
    from hyperlaunch.run_folder.step_log import Row
    from hyperlaunch.tasks.answer_logprobs import AnswerLogprobs


class Grpo(OnlineTask):
    takes_pictures = True

    def __init__(self, config: ObjectiveConfig, generation: GenerationConfig) -> None:
        super().__init__(config, generation)
        self._logprobs: AnswerLogprobs | None = None
        self.description = (
            f"grpo, with {config.group_size} answers of up to {generation.max_tokens:,} tokens to each prompt"
        )

    def objective(self, seq_len: int) -> "Objective":
        from hyperlaunch.objectives.grpo import answer_tensors, grpo
        from hyperlaunch.objectives.terms import Objective

        function = partial(grpo, self.config, self.generation, seq_len)
        return Objective(function, answer_tensors(self.config), reads=self.config.aux_losses)

    def pinned(self, config: ObjectiveConfig, earlier: ObjectiveConfig) -> ObjectiveConfig:
        return pin_reward_model(config, earlier)

    def side_models(self) -> Mapping[str, Path]:
        return reward_model_folder(self.config)

    def prepare(self, launch: Launch) -> None:
        from hyperlaunch.tasks.answer_logprobs import AnswerLogprobs

        super().prepare(launch)
        if launch.samples is not None and PLACES_IN_ROW in launch.engine.inputs:
            self._logprobs = AnswerLogprobs(launch, self.typical_steps(launch.job, launch.data))

    def shaped(self, rollouts: list[Rollout]) -> list[Rollout]:
        if not (num_tokens := self.config.overlong_tokens):
            return rollouts
        return [with_overlong_penalty(x, num_tokens, self.generation.max_tokens) for x in rollouts]

    def weigh(self, rollouts: Sequence[Rollout]) -> tuple[np.ndarray, np.ndarray]:
        advantages = advantages_of(rollouts, self.config.scale_rewards)
        weights = token_weights(rollouts, self.config, self.generation.max_tokens)
        # Without an advantage, only the KL term has a gradient. The tokens have counted in the divisor.
        return advantages, weights if self.config.kl_weight else np.where(advantages == 0, 0, weights)

    def measure(self, rows: AnswerRows, step: int) -> None:
        if self._logprobs is not None:
            self._logprobs.add_to(rows, step)

    def evaluate(self, launch: Launch, step: int) -> "Row":
        """The likeliest answer to each held-out prompt. The loss, by which steps are ranked, is -reward."""
        assert self.source is not None
        figures = rollout_metrics(self.source.held_out(step, temperature=0.0))
        if "reward" not in figures:
            raise InputError("No held-out prompt has got a reward: each function returns None for them all.")
        return {"eval_loss": 0.0 - figures["reward"], **{f"eval_{name}": x for name, x in figures.items()}}

    def complete(self, batch: "Batch", per_row: Callable[["Batch", str], "Tensor"]) -> "Batch":
        """The model's own log-probabilities stand for the others, so that ratios are of a usual size."""
        if PLACES_IN_ROW not in batch:
            return batch
        from hyperlaunch.objectives.grpo import answer_tensors

        names = [name for name in (OLD, REFERENCE) if name in answer_tensors(self.config)]
        logprobs = per_row({**batch, **dict.fromkeys(names, batch[SAMPLED])}, "logprobs").float()
        return {**batch, **dict.fromkeys([SAMPLED, *names], logprobs)}

    def save_state(self, snapshot: "Snapshot") -> None:
        if self._logprobs is not None:
            self._logprobs.save_state(snapshot)
