"""Make the better answers of each group likelier. `data/answers.py` says how they lie in a batch.

| part | from |
|---|---|
| advantages within a group, the clipped ratio and the estimate of KL | Shao et al., 2024, arXiv:2402.03300 |
| the mean over all tokens, and a higher bound above | DAPO: Yu et al., 2025, arXiv:2503.14476 |
| no division by a deviation or a length | Dr. GRPO: Liu et al., 2025, arXiv:2503.20783 |
| the ratio in the KL term, which makes its gradient unbiased | DeepSeek-V3.2, arXiv:2512.02556 |
"""

from typing import Any

import torch
from torch import Tensor, nn

from hyperlaunch.config.schema.generation import GenerationConfig
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.data.answers import ADVANTAGES, OLD, PLACES_IN_ROW, REFERENCE, SAMPLED, WEIGHTS
from hyperlaunch.objectives.next_token import auxiliary_terms, run_model
from hyperlaunch.objectives.sampled import sampler_gap, tempered
from hyperlaunch.objectives.scores import token_logprobs
from hyperlaunch.objectives.terms import Batch, PerRow, Term


def answer_tensors(config: ObjectiveConfig) -> dict[str, tuple[Any, ...]]:
    names = [ADVANTAGES, SAMPLED]
    if config.updates_per_step > 1:
        names.append(OLD)
    if config.kl_weight:
        names += [REFERENCE, WEIGHTS]
    tensors: dict[str, tuple[Any, ...]] = dict.fromkeys(names, (torch.float32, "seq_len"))
    if OLD in tensors or REFERENCE in tensors:
        tensors[PLACES_IN_ROW] = (torch.int64, "seq_len")
    return tensors


def grpo(
    config: ObjectiveConfig, generation: GenerationConfig, seq_len: int, model: nn.Module, batch: Batch
) -> dict[str, Any]:
    logits, output = run_model(model, batch)
    labels, advantages = batch["labels"], batch[ADVANTAGES]
    logprobs = token_logprobs(tempered(logits, generation.temperature), labels)  # [rows, tokens]

    def over_labels(values: Tensor, weight: float = 1.0) -> Term:
        return Term(values.where(labels >= 0, 0), "labels", weight)

    terms: dict[str, Any] = {"sampler_gap": sampler_gap(logprobs, batch)}
    old = batch[OLD] if OLD in batch else logprobs.detach()
    ratio = (logprobs - old).exp()
    gains = ratio * advantages
    if OLD in batch:
        bounded = ratio.detach().clamp(1 - config.clip_low, 1 + config.clip_high) * advantages
        is_clipped = bounded < gains
        gains = torch.where(is_clipped, bounded, gains)
        terms["clipped"] = over_labels(is_clipped.float(), weight=0.0)
    if generation.ahead:
        gains = gains * (old - batch[SAMPLED]).exp().clamp(max=generation.max_correction)
    terms["policy_loss"] = over_labels(-gains)

    if config.kl_weight:
        difference = batch[REFERENCE] - logprobs
        divergence = difference.exp() - difference - 1
        terms["kl"] = over_labels(divergence * ratio * batch[WEIGHTS], config.kl_weight)
    if PLACES_IN_ROW in batch:
        whole_rows = logprobs.new_zeros(len(labels), seq_len)
        terms["logprobs"] = PerRow(whole_rows.scatter_add(1, batch[PLACES_IN_ROW], logprobs))
    return terms | auxiliary_terms(config, model, output)
