"""A sparse mixture of gated MLPs, in place of a block's one. Parameters have their Hugging Face names.

The sigmoid router, its bias, its groups and the shared expert are DeepSeek-V3's (arXiv:2412.19437).
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.models.layers import GatedMLP
from hyperlaunch.nn.experts.routed import Activation
from hyperlaunch.nn.experts.stacked import BIAS, run_stacked


class Router(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.dim))
        self.register_buffer(BIAS, torch.zeros(config.num_experts) if config.router == "sigmoid" else None)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's experts, their weights, and the logits of all."""
        config, bias = self.config, getattr(self, BIAS)
        logits = (
            F.linear(x, self.weight).float() if bias is None else F.linear(x.float(), self.weight.float())
        )
        scores = logits.softmax(-1) if bias is None else logits.sigmoid()
        ranking = scores.detach() if bias is None else scores.detach() + bias
        if config.num_expert_groups > 1:
            ranking = self._within_best_groups(ranking)
        indices = ranking.topk(config.experts_per_token).indices
        weights = scores.gather(-1, indices)
        return indices, weights * (config.routed_scale / (weights.sum(-1, keepdim=True) + 1e-20)), logits

    def _within_best_groups(self, ranking: Tensor) -> Tensor:
        grouped = ranking.unflatten(-1, (self.config.num_expert_groups, -1))
        merits = grouped.topk(2).values.sum(-1)
        best = merits.topk(self.config.groups_per_token).indices
        is_best = torch.zeros_like(merits).scatter(-1, best, 1.0) > 0
        return grouped.where(is_best[..., None], -torch.inf).flatten(-2)


class StackedExperts(nn.Module):
    is_transposed = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        count, width, hidden = config.num_experts, config.dim, config.expert_width
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * hidden, width))
        self.down_proj = nn.Parameter(torch.empty(count, width, hidden))

    def forward(
        self, x: Tensor, indices: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None
    ) -> Tensor:
        return run_stacked(self, Activation(), x, indices, weights, logits, bias)


class Mixture(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = Router(config)
        self.experts = StackedExperts(config)
        shared_width = config.num_shared_experts * config.expert_width
        self.shared_experts = GatedMLP(config.dim, shared_width) if shared_width else None

    def forward(self, x: Tensor) -> Tensor:
        routed = self.experts(x, *self.gate(x), getattr(self.gate, BIAS))
        return routed if self.shared_experts is None else routed + self.shared_experts(x)
