"""Prefer the chosen answer of each pair to the rejected one. `data/pairs.py` says how pairs lie in a batch.

| `objective.loss` | from |
|---|---|
| sigmoid | Rafailov et al., 2023, arXiv:2305.18290 |
| ipo | Azar et al., 2023, arXiv:2310.12036 |
| simpo | Meng et al., 2024, arXiv:2405.14734 |
| orpo | Hong et al., 2024, arXiv:2403.07691 |
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch.config.schema.layout import max_pairs
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.objectives.next_token import auxiliary_terms, run_model
from hyperlaunch.objectives.scores import token_logprobs
from hyperlaunch.objectives.terms import Batch, PerRow, Term


def pair_tensors(config: ObjectiveConfig, seq_len: int) -> dict[str, tuple[Any, ...]]:
    most = max_pairs(seq_len)
    tensors = {
        "ends": (torch.int64, most, 2),
        "pairs": (torch.bool, most),
        "num_chosen_tokens": (torch.int64,),
    }
    return tensors | ({"reference": (torch.float64, most, 2)} if config.has_reference else {})


def answer_sums(values: Tensor, ends: Tensor) -> Tensor:
    """[rows, pairs, 2], in float64: the loss is a small difference between such sums of hundreds."""
    running = values.double().cumsum(1).gather(1, ends.flatten(1) - 1)
    return (running - F.pad(running[:, :-1], (1, 0))).view(ends.shape)


def dpo(config: ObjectiveConfig, model: nn.Module, batch: Batch) -> dict[str, Any]:
    logits, output = run_model(model, batch)
    is_pair, labels = batch["pairs"], batch["labels"]
    ends = batch["ends"].clamp(max=labels.shape[1])  # The rows may have lost their padding.
    logprobs = answer_sums(token_logprobs(logits, labels), ends)
    lengths = answer_sums(labels >= 0, ends).clamp(min=1)

    gains = logprobs - batch["reference"] if config.has_reference else logprobs / lengths
    chosen, rejected = (config.beta * gains).unbind(-1)
    if config.loss == "sigmoid":
        losses = -F.logsigmoid(chosen - rejected)
    elif config.loss == "simpo":
        losses = -F.logsigmoid(chosen - rejected - config.margin)
    elif config.loss == "ipo":
        per_token = gains / lengths
        losses = (per_token[..., 0] - per_token[..., 1] - 1 / (2 * config.beta)).square()
    else:
        means = gains.clamp(max=-1e-12)  # a certain answer, or a place without a pair, has infinite odds
        log_odds = means - (-means.expm1()).log()
        losses = -config.beta * F.logsigmoid(log_odds[..., 0] - log_odds[..., 1])

    def over_pairs(values: Tensor, weight: float = 0.0) -> Term:
        return Term(values.double().where(is_pair, 0), "pairs", weight)

    sft_weight = config.cross_entropy_weight
    sft_weight = float(config.loss == "orpo") if sft_weight is None else sft_weight
    return {
        "preference": over_pairs(losses, weight=1.0),
        "chosen_cross_entropy": Term(-logprobs[..., 0], "num_chosen_tokens", sft_weight),
        "chosen_reward": over_pairs(chosen),
        "rejected_reward": over_pairs(rejected),
        "margin": over_pairs(chosen - rejected),
        "accuracy": over_pairs(chosen > rejected),
        **({"logprobs": PerRow(logprobs)} if config.has_reference else {}),
        **auxiliary_terms(config, model, output),
    }
