"""Match a frozen teacher's distribution over each next token (Hinton et al., 2015, arXiv:1503.02531)."""

from typing import Any

from torch import Tensor, nn

from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.nn.experts.routed import observed_by
from hyperlaunch.objectives.next_token import auxiliary_terms, positions_keyword, run_model
from hyperlaunch.objectives.sampled import sampler_gap, tempered
from hyperlaunch.objectives.scores import token_logprobs, token_scores
from hyperlaunch.objectives.terms import Batch, Term


def distill(config: ObjectiveConfig, teacher: nn.Module, model: nn.Module, batch: Batch) -> dict[str, Term]:
    logits, target, output = _run_both(teacher, model, batch)
    divergence, logprob = _scores(config, logits, target, batch["labels"], config.temperature)
    share = config.cross_entropy_weight or 0.0
    return {
        # The square of the temperature keeps the gradient's size as that changes.
        "kl": Term(divergence, "labels", (1 - share) * config.temperature**2),
        "cross_entropy": Term(-logprob, "labels", share),
        **auxiliary_terms(config, model, output),
    }


def distill_on_policy(
    config: ObjectiveConfig,
    sampled_at: float,
    teacher: nn.Module,
    teacher_size: int | None,
    model: nn.Module,
    batch: Batch,
) -> dict[str, Term]:
    """On the student's own answers (Agarwal et al., 2023, arXiv:2306.13649), drawn at that temperature.

    `teacher_size` is given if the student has more spare rows, since it may draw one that the teacher lacks.
    """
    logits, target, output = _run_both(teacher, model, batch, teacher_size)
    # One pass over the logits then gives both the divergence and the sampler's log-probabilities.
    logits, target = tempered(logits, sampled_at), tempered(target, sampled_at)
    divergence, logprob = _scores(config, logits, target, batch["labels"], config.temperature / sampled_at)
    return {
        "kl": Term(divergence, "labels", config.temperature**2),
        "sampler_gap": sampler_gap(logprob, batch),
        **auxiliary_terms(config, model, output),
    }


def _run_both(
    teacher: nn.Module, model: nn.Module, batch: Batch, teacher_size: int | None = None
) -> tuple[Tensor, Tensor, Any]:
    """The student's logits, the teacher's, and all that the student returns."""
    # Packing restarts the positions for models that count their own, which is all of them or none.
    if not (positions_keyword(teacher) and positions_keyword(model)):
        batch = {name: x for name, x in batch.items() if name != "positions"}
    for_teacher = {name: x for name, x in batch.items() if name != "targets"}
    if teacher_size is not None:
        for_teacher["tokens"] = batch["tokens"].clamp(max=teacher_size - 1)
    with observed_by(None):  # a teacher's experts are not balanced
        target, _ = run_model(teacher, for_teacher)
    logits, output = run_model(model, batch)
    return logits, target, output


def _scores(
    config: ObjectiveConfig, logits: Tensor, target: Tensor, labels: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """The divergence, and the log-probability of each label."""
    kind, size = f"{config.divergence}_kl", target.shape[-1]
    if logits.shape[-1] > size:  # The student has more spare rows. The divergence leaves them out.
        counted = labels.clamp(max=size - 1)  # It asks only where a label is, and one may be such a row.
        (divergence,) = token_scores(logits[..., :size], counted, [kind], target, temperature)
        return divergence, token_logprobs(logits, labels)
    divergence, logprob = token_scores(logits, labels, [kind, "logprob"], target, temperature)
    return divergence, logprob
