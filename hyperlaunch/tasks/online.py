"""What the tasks that train on the model's own answers share. A sample of their data is a prompt."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hyperlaunch.config.job import DataSpec, Job, ModelSpec
from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.config.schema.generation import GenerationConfig
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.data.answers import Answer, AnswerRows, Packer, num_places
from hyperlaunch.data.load import Data
from hyperlaunch.data.prompts import Prompt, PromptSamples
from hyperlaunch.data.samples import Arrays, Samples
from hyperlaunch.engine.trimming import Longest, Trimmer, TypicalSteps
from hyperlaunch.rollouts.rollout import Rollout
from hyperlaunch.tasks.task import BaseTask, Launch

if TYPE_CHECKING:
    from hyperlaunch.models.built import BuiltModel
    from hyperlaunch.run_folder.folder import RunFolder
    from hyperlaunch.sampling.sampler import Sampler
    from hyperlaunch.tasks.batches import Batches
    from hyperlaunch.tasks.rollout_source import RolloutSource

# Programs are chosen before any answer is known. So these stand for what steps may be like: the shares of
# generation.max_tokens that answers take, and the shares of the groups that are trained on.
_LENGTH_SHARES, _GROUP_SHARES = (1.0, 0.6, 0.3), (1.0, 0.7, 0.4)
_VERIFIED_GROUPS, _VERIFIED_ANSWERS = 4, 4


class OnlineTask(BaseTask):
    source: "RolloutSource | None" = None
    _may_be_recurrent = True

    def __init__(self, config: ObjectiveConfig, generation: GenerationConfig) -> None:
        self.config, self.generation = config, generation

    def shaped(self, rollouts: list[Rollout]) -> list[Rollout]:
        """With the rewards that the task adds by itself."""
        return rollouts

    def weigh(self, rollouts: Sequence[Rollout]) -> tuple[np.ndarray, np.ndarray]:
        """Each one's advantage, and what each of its tokens counts for in the loss. 0 leaves it out."""
        raise NotImplementedError

    def measure(self, rows: AnswerRows, step: int) -> None:
        """Add what the loss needs to know of the rows before their first update. Collective."""

    def attach(self, model: "BuiltModel", spec: ModelSpec, weights: bool = True) -> "BuiltModel":
        """Dropout is off: the model that trains must be the one that has sampled, or ratios are noise."""
        model.module.eval()
        if model.tower:
            model.tower.eval()
        model = super().attach(model, spec, weights)
        self._may_be_recurrent = model.shape is None or model.objective.teacher is not None
        return model

    def packer(self, job: Job, data: Data) -> Packer:
        return Packer(job.recipe.train.seq_len, data.packed, data.has_trees, self._may_be_recurrent)

    def check_model(self, job: Job, model: "BuiltModel") -> None:
        from hyperlaunch.sampling.build import check_sampler

        check_sampler(job, model)

    def is_packed(self, spec: DataSpec, training: bool = True) -> bool:
        return spec.config.pack

    def has_trees(self, config: DataConfig) -> bool:
        return config.pack and config.share_prefixes is not False

    def load_data(
        self,
        spec: DataSpec,
        pretrained_dir: Path | None,
        vocab_size: int | None,
        show_progress: bool = False,
        training: bool = True,
    ) -> Data:
        from hyperlaunch.rollouts.setup import load_prompts

        most = self.generation.max_tokens
        data = load_prompts(spec, self.config, most, pretrained_dir, vocab_size, show_progress, training)
        notes = list(data.notes)
        if spec.sharing.why_not:
            notes.append(f"Each answer is trained with a copy of its prompt. {spec.sharing.why_not}")
        return replace(data, packed=self.is_packed(spec), has_trees=self.has_trees(spec.config), notes=notes)

    def longest_rows(self, job: Job, data: Data) -> Longest:
        seq_len, num_prompts = job.recipe.train.seq_len, job.recipe.train.global_batch_size

        def longest(samples: Samples, has_trees: bool) -> int:
            prompt, answer = samples.longest(seq_len) - 1, self.generation.max_tokens
            if not data.packed:
                return prompt + answer
            num_copies = 1 if has_trees else self.config.group_size
            return min(num_prompts * (num_copies * prompt + self.config.group_size * answer), seq_len)

        is_one_tree = data.has_trees and data.gallery is None
        training = longest(data.train, is_one_tree)
        return Longest(training, max(training, longest(data.eval, False) if data.eval else 0))

    def typical_steps(self, job: Job, data: Data) -> TypicalSteps:
        if not len(data.train):
            return []
        packer, steps = self.packer(job, data), []
        prompts = _first_prompts(data, job.recipe.train.global_batch_size)
        for length_share, group_share in product(_LENGTH_SHARES, _GROUP_SHARES):
            ids = [0] * max(round(length_share * self.generation.max_tokens), 1)
            some = prompts[: max(round(group_share * len(prompts)), 1)]
            extents = [Answer(n, x.ids, ids, ids, x.picture_numbers).extent for n, x in enumerate(some)]
            steps.append([num_places(row) for row in packer.rows(extents * self.config.group_size)])
        return [(1 / len(steps), lengths) for lengths in steps]

    def example(self, job: Job, data: Data) -> tuple[Arrays, list[int]]:
        """The first prompts, with random answers and advantages. An answer has tokens of its prompt."""
        random, answers = np.random.default_rng(job.recipe.run.seed), []
        prompts = _first_prompts(data, min(job.recipe.train.global_batch_size, _VERIFIED_GROUPS))
        for group, prompt in enumerate(prompts):
            of_text = np.array(prompt.ids)[prompt.picture_numbers < 0]
            for _ in range(min(self.config.group_size, _VERIFIED_ANSWERS)):
                ids = random.choice(of_text, random.integers(self.generation.max_tokens) + 1).tolist()
                logprobs = random.uniform(-8, 0, len(ids)).tolist()
                # Advantages that do not cancel leave a loss, by which rounding can be judged.
                weighing = random.normal(1.0, 1.0), random.uniform(0.5, 1.5)
                answers.append(Answer(group, prompt.ids, ids, logprobs, prompt.picture_numbers, *weighing))
        rows = AnswerRows(answers, self.packer(job, data))
        return rows.arrays(range(len(rows.lengths))), rows.lengths

    def prepare(self, launch: Launch) -> None:
        from hyperlaunch.tasks.rollout_source import RolloutSource

        self.source = RolloutSource(launch)

    def batches(self, launch: Launch, folder: "RunFolder", trimmer: Trimmer) -> "Batches":
        from hyperlaunch.tasks.online_batches import OnlineBatches

        return OnlineBatches(self, launch, folder, trimmer)

    def sampler(self) -> "Sampler | None":
        return None if self.source is None else self.source.idle_sampler()

    def close(self) -> None:
        if self.source is not None:
            self.source.close()


def _first_prompts(data: Data, count: int) -> list[Prompt]:
    samples = data.train
    assert isinstance(samples, PromptSamples)
    return [samples.prompt(number or 0) for number in samples.row_numbers(range(count))]
