"""What objectives read from logits: a few numbers for each token.

This is the plain statement of them. Capture records one op in its place, which the passes shard by vocabulary
and fuse with the output layer, so that a step never holds the logits of a whole micro-batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from hyperlaunch.errors import InputError

Scorer = Callable[[Tensor, Tensor, Sequence[str], Tensor | None, float], Tensor]


def token_logprobs(logits: Tensor, labels: Tensor) -> Tensor:
    """The log-probability of each label, in fp32, and 0 where the label is negative."""
    return token_scores(logits, labels, ["logprob"])[0]


def token_scores(
    logits: Tensor,
    labels: Tensor,
    kinds: Sequence[str],
    teacher: Tensor | None = None,
    temperature: float = 1.0,
) -> Sequence[Tensor]:
    """One tensor like `labels` for each of `kinds`, with 0 where the label is negative.

    logprob        of the label
    normalizer     the logits' log-sum-exp
    mean_logprob   over the vocabulary
    forward_kl     KL(teacher's || own), both at `temperature`. The teacher gets no gradient.
    reverse_kl     KL(own || teacher's)
    """
    if logits.shape[:-1] != labels.shape or labels.dtype != torch.int64 or not labels.dim():
        raise InputError(
            f"token_logprobs got logits of shape {list(logits.shape)}, and labels of {labels.dtype}"
            f"{list(labels.shape)}. Give one int64 label for each row of logits."
        )
    return _scorer.get()(logits, labels, kinds, teacher, temperature).unbind(-1)


def _plainly(
    logits: Tensor, labels: Tensor, kinds: Sequence[str], teacher: Tensor | None, temperature: float
) -> Tensor:
    logprobs = logits.float().log_softmax(-1)
    scores = {
        "logprob": logprobs.gather(-1, labels.clamp(min=0)[..., None])[..., 0],
        "normalizer": logits.float().logsumexp(-1),
        "mean_logprob": logprobs.mean(-1),
    }
    if teacher is not None:
        own, target = ((x.float() / temperature).log_softmax(-1) for x in (logits, teacher.detach()))
        scores["forward_kl"] = (target.exp() * (target - own)).sum(-1)
        scores["reverse_kl"] = (own.exp() * (own - target)).sum(-1)
    return torch.stack([scores[kind] for kind in kinds], -1).where(labels[..., None] >= 0, 0)


_scorer: ContextVar[Scorer] = ContextVar("scorer", default=_plainly)


@contextmanager
def scored_by(scorer: Scorer) -> Iterator[None]:
    token = _scorer.set(scorer)
    try:
        yield
    finally:
        _scorer.reset(token)
