"""Match a frozen teacher's distribution over each next token (Hinton et al., 2015, arXiv:1503.02531)."""

from torch import nn

from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.nn.experts.routed import observed_by
from hyperlaunch.objectives.next_token import auxiliary_terms, positions_keyword, run_model
from hyperlaunch.objectives.scores import token_logprobs, token_scores
from hyperlaunch.objectives.terms import Batch, Term


def distill(config: ObjectiveConfig, teacher: nn.Module, model: nn.Module, batch: Batch) -> dict[str, Term]:
    # Packing restarts the positions for models that count their own, which is all of them or none.
    if not (positions_keyword(teacher) and positions_keyword(model)):
        batch = {name: x for name, x in batch.items() if name != "positions"}
    with observed_by(None):  # a teacher's experts are not balanced
        target, _ = run_model(teacher, {name: x for name, x in batch.items() if name != "targets"})
    logits, output = run_model(model, batch)
    labels, kind = batch["labels"], f"{config.divergence}_kl"
    if (
        logits.shape[-1] > target.shape[-1]
    ):  # The student has more spare rows. The divergence leaves them out.
        (divergence,) = token_scores(
            logits[..., : target.shape[-1]], labels, [kind], target, config.temperature
        )
        logprob = token_logprobs(logits, labels)
    else:
        divergence, logprob = token_scores(logits, labels, [kind, "logprob"], target, config.temperature)
    share = config.cross_entropy_weight or 0.0
    return {
        # The square of the temperature keeps the gradient's size as that changes.
        "kl": Term(divergence, "labels", (1 - share) * config.temperature**2),
        "cross_entropy": Term(-logprob, "labels", share),
        **auxiliary_terms(config, model, output),
    }
