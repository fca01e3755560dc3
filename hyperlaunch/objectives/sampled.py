"""What all losses on a model's own answers need."""

from torch import Tensor

from hyperlaunch.data.answers import SAMPLED
from hyperlaunch.objectives.terms import Batch, Term


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """Those that the answers were drawn from. The passes fold the division into the output layer."""
    return logits if temperature == 1 else logits.float() / temperature


def sampler_gap(logprobs: Tensor, batch: Batch) -> Term:
    """How far the sampler's log-probabilities are from these. It is only reported."""
    distances = (logprobs.detach() - batch[SAMPLED]).abs()
    return Term(distances.where(batch["labels"] >= 0, 0), "labels", weight=0.0)
