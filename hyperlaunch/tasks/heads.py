"""Score whole texts with a head: sort them into classes, or rank the two answers of a pair."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperlaunch.config.job import DataSpec, Job, ModelSpec
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.data.load import Data, load_data
from hyperlaunch.data.samples import TOKEN_TYPES
from hyperlaunch.data.scored.backbone import Backbone
from hyperlaunch.data.scored.labels import find_labels, listed, refuse_other_order
from hyperlaunch.data.scored.rows import LabelledBuilder, ScoredPairBuilder, refuse_unlabelled
from hyperlaunch.data.sources.find import find_sources
from hyperlaunch.data.sources.formats import RECORDS
from hyperlaunch.errors import InputError
from hyperlaunch.hub.model_files import resolve_pretrained
from hyperlaunch.tasks.task import BaseTask

if TYPE_CHECKING:
    from hyperlaunch.models.built import BuiltModel
    from hyperlaunch.objectives.terms import Objective


class _WithHead(BaseTask):
    """The model has its head already, from `ModelSpec.labels`."""

    builder: Any

    def __init__(self, config: ObjectiveConfig) -> None:
        self._config = config

    def objective_for(self, backbone: Backbone, seq_len: int) -> "Objective":
        raise NotImplementedError

    def attach(self, model: "BuiltModel", spec: ModelSpec, weights: bool = True) -> "BuiltModel":
        return replace(
            model, objective=self.objective_for(Backbone.in_folder(model.pretrained_dir), spec.seq_len)
        )

    def settled(self, job: Job, downloads_data: bool = True) -> Job:
        data = job.recipe.data
        if not _backbone_of(job).is_encoder:
            return job
        if data.share_prefixes:
            raise InputError(
                "data.share_prefixes=true does not work with an encoder, whose first tokens see those that "
                "follow. Remove it."
            )
        return job.with_sections(data=replace(data, share_prefixes=False))

    def is_packed(self, spec: DataSpec, training: bool = True) -> bool:
        find_sources(spec.config, training)  # It refuses those that are missing.
        return True

    def load_data(
        self,
        spec: DataSpec,
        pretrained_dir: Path | None,
        vocab_size: int | None,
        show_progress: bool = False,
        training: bool = True,
    ) -> Data:
        builder = partial(self.builder, labels=self._config.labels)
        return load_data(spec, pretrained_dir, vocab_size, show_progress, training, builder)


class Classify(_WithHead):
    builder = LabelledBuilder

    def __init__(self, config: ObjectiveConfig) -> None:
        super().__init__(config)
        self.description = f"classify as {listed(config.labels)}"

    def objective_for(self, backbone: Backbone, seq_len: int) -> "Objective":
        import torch

        from hyperlaunch.objectives.heads import classify
        from hyperlaunch.objectives.terms import Objective

        declared = {TOKEN_TYPES: (torch.int64, "seq_len")} if backbone.has_token_types else {}
        return Objective(partial(classify, self._config), declared)

    def pinned(self, config: ObjectiveConfig, earlier: ObjectiveConfig) -> ObjectiveConfig:
        """The outputs of a checkpoint's head keep their meaning, whichever classes the data has now."""
        refuse_other_order(config.labels, earlier.labels, "the checkpoint")
        return replace(config, labels=config.labels or earlier.labels)

    def settled(self, job: Job, downloads_data: bool = True) -> Job:
        job = super().settled(job, downloads_data)
        of_model = _backbone_of(job).labels
        if self._config.labels:
            refuse_other_order(self._config.labels, of_model, "model.pretrained")
            return job
        data = job.recipe.data
        sources = [source for each in find_sources(data) for source in each]
        if not downloads_data and any(source.hub for source in sources):
            return job
        for source in sources:
            refuse_unlabelled(source)
        files = [file for source in sources for file in source.fetched().of_format(*RECORDS)]
        labels = find_labels(files, data.fields, of_model)
        return job.with_sections(objective=replace(self._config, labels=labels))

    def name_document(self, number: int) -> str:
        return f"text {number}"


class Reward(_WithHead):
    builder = ScoredPairBuilder
    description = "reward, a score that ranks the answers of a pair"

    def objective_for(self, backbone: Backbone, seq_len: int) -> "Objective":
        from hyperlaunch.objectives.dpo import pair_tensors
        from hyperlaunch.objectives.heads import reward
        from hyperlaunch.objectives.terms import Objective

        tensors = pair_tensors(self._config, seq_len)
        declared = {name: tensors[name] for name in ("ends", "pairs")}
        return Objective(partial(reward, self._config), declared, has_trees=not backbone.is_encoder)

    def name_document(self, number: int) -> str:
        return f"pair {(number + 1) // 2}, {'chosen' if number % 2 else 'rejected'}"


def _backbone_of(job: Job) -> Backbone:
    name, revision = job.recipe.model.pretrained, job.recipe.model.revision
    return Backbone.in_folder(None if name is None else resolve_pretrained(name, False, revision))
