"""Learn from pairs of a chosen and a rejected answer."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hyperlaunch.config.job import DataSpec
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.data.load import Data, load_data
from hyperlaunch.data.parts import PairBuilder
from hyperlaunch.tasks.task import BaseTask, Launch

if TYPE_CHECKING:
    from torch import Tensor

    from hyperlaunch.objectives.terms import Batch, Objective
    from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot
    from hyperlaunch.tasks.reference import ReferenceLogprobs


class Dpo(BaseTask):
    takes_pictures = True

    def __init__(self, config: ObjectiveConfig) -> None:
        self._config = config
        self._reference: ReferenceLogprobs | None = None
        self.description = f"dpo, with the {config.loss} loss and beta {config.beta:g}"

    def objective(self, seq_len: int) -> "Objective":
        from hyperlaunch.objectives.dpo import dpo, pair_tensors
        from hyperlaunch.objectives.terms import Objective

        config = self._config
        declared = pair_tensors(config, seq_len)
        return Objective(partial(dpo, config), declared, reads=config.aux_losses, has_trees=True)

    def is_packed(self, spec: DataSpec, training: bool = True) -> bool:
        return super().is_packed(spec, training) or PairBuilder.in_pairs

    def load_data(
        self,
        spec: DataSpec,
        pretrained_dir: Path | None,
        vocab_size: int | None,
        show_progress: bool = False,
        training: bool = True,
    ) -> Data:
        return load_data(spec, pretrained_dir, vocab_size, show_progress, training, PairBuilder)

    def name_document(self, number: int) -> str:
        part = "prompt and chosen answer" if number % 2 else "rejected answer"
        return f"pair {(number + 1) // 2}, {part}"

    def prepare(self, launch: Launch) -> None:
        from hyperlaunch.tasks.reference import ReferenceLogprobs

        if self._config.has_reference:
            self._reference = ReferenceLogprobs(launch)
            self._reference.supply()

    def complete(self, batch: "Batch", per_row: Callable[["Batch", str], "Tensor"]) -> "Batch":
        """The model's own weights stand for the starting ones."""
        if not self._config.has_reference:
            return batch
        unknown = {**batch, "reference": batch["ends"].double()}
        return {**batch, "reference": per_row(unknown, "logprobs")}

    def save_state(self, snapshot: "Snapshot") -> None:
        if self._reference is not None:
            self._reference.save_state(snapshot)
