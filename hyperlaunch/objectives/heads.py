"""The losses of a model with a head, which gives scores for each token in place of logits.

`data/scored/rows.py` says at which tokens they count. The reward model's loss is that of Bradley and Terry,
as in Stiennon et al., 2020, arXiv:2009.01325. Centering is from Eisenstein et al., 2023, arXiv:2312.09244.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.objectives.dpo import answer_sums
from hyperlaunch.objectives.next_token import run_model
from hyperlaunch.objectives.terms import Batch, Term


def classify(config: ObjectiveConfig, model: nn.Module, batch: Batch) -> dict[str, Term]:
    scores, labels = run_model(model, batch)[0], batch["labels"]  # [rows, tokens, classes], [rows, tokens]
    logprobs = scores.float().log_softmax(-1)
    losses = -logprobs.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    if smoothing := config.label_smoothing:
        losses = (1 - smoothing) * losses - smoothing * logprobs.mean(-1)
    return {
        "classification": Term(losses.where(labels >= 0, 0), "labels"),
        "accuracy": Term(scores.argmax(-1) == labels, "labels", weight=0),
    }


def reward(config: ObjectiveConfig, model: nn.Module, batch: Batch) -> dict[str, Term]:
    scores, labels = run_model(model, batch)[0][..., 0], batch["labels"]
    ends = batch["ends"].clamp(max=labels.shape[1])  # The rows may have lost their padding.
    chosen, rejected = answer_sums(scores.where(labels >= 0, 0), ends).unbind(-1)  # Each has one score.

    def over_pairs(values: Tensor, weight: float = 0.0) -> Term:
        return Term(values.double().where(batch["pairs"], 0), "pairs", weight)

    terms = {"preference": over_pairs(-F.logsigmoid(chosen - rejected), weight=1.0)}
    if config.center_weight:
        terms["center"] = over_pairs((chosen + rejected).square(), config.center_weight)
    return terms | {
        "chosen_reward": over_pairs(chosen),
        "rejected_reward": over_pairs(rejected),
        "margin": over_pairs(chosen - rejected),
        "accuracy": over_pairs(chosen > rejected),
    }
