"""What keeps the loads of a mixture's experts even.

| term | for each sequence | from |
|---|---|---|
| `moe_aux_loss` | the sum over experts of load times mean score; 1 if they are even | arXiv:2412.19437 |
| `moe_z_loss` | the mean square of the router's log-sum-exp | arXiv:2202.08906 |

Each is a function of one row of the batch, so no layout changes it. Rows weigh as they do in the loss.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from hyperlaunch.config.schema.pass_config import MoeConfig
from hyperlaunch.nn.experts.routed import Routing
from hyperlaunch.objectives.terms import IS_SAMPLE, Batch, Objective, Term

ROUTER_LOSS = "aux_loss"  # its name in the result of a model of `transformers`


def weight_in_config(model: nn.Module) -> float | None:
    """That of the router's loss, if the config of a model of `transformers` turns that loss on."""
    for module in model.modules():
        config = getattr(module, "config", None)
        if getattr(config, "output_router_logits", False):
            return getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", None))
    return None


def with_models_weight(config: MoeConfig, model: nn.Module, objective: Objective) -> MoeConfig:
    """The keys of `moe`, with the model's own default. The user's objective says itself what is minimized."""
    if config.aux_loss_weight is not None or objective.is_custom:
        return config
    return replace(config, aux_loss_weight=weight_in_config(model))


def why_not_balanced(config: MoeConfig, routing: Routing, is_bias_saved: bool, num_rows: int) -> str | None:
    """A message, if the keys of `moe` cannot balance this layer."""
    if config.has_terms and routing.logits is None:
        return (
            "moe.aux_loss_weight and moe.z_loss_weight need the router's logits. In a model of your own, "
            "pass logits= to routed_experts. Or use 0 for both."
        )
    if config.bias_rate and not is_bias_saved:
        return (
            f"moe.bias_rate={config.bias_rate:g} needs a router that adds a saved buffer to its scores, as "
            "DeepSeek-V3's and model.router=sigmoid do. In a model of your own, pass that as bias= to "
            "routed_experts. Or balance with moe.aux_loss_weight."
        )
    if (config.has_terms or config.bias_rate) and not routing.is_by_row(num_rows):
        return (
            f"the keys of moe balance each sequence, and the experts got tokens of shape "
            f"{list(routing.shape)} for {num_rows} sequences. Make the batch their first dim."
        )
    return None


def loads(routing: Routing, batch: Batch) -> Tensor:
    """[rows, experts]: how many of a row's tokens chose each expert."""
    is_real = _real_tokens(routing, batch)
    indices = routing.indices.reshape(*is_real.shape, -1, 1)
    is_chosen = indices == torch.arange(routing.num_experts, device=indices.device)
    return (is_chosen & is_real[..., None, None]).sum((1, 2), dtype=torch.float32)


def balance_terms(
    config: MoeConfig, routing: Routing, load: Tensor, batch: Batch, count: str
) -> dict[str, Term]:
    """One layer's terms. `load` comes from `loads`, and `count` names what the loss counts."""
    if not config.has_terms:
        return {}
    assert routing.logits is not None
    is_real = _real_tokens(routing, batch)
    logits, terms = routing.logits.reshape(*is_real.shape, -1).float(), {}
    lengths = is_real.sum(1).clamp(min=1)
    counted = batch[count] >= 0 if count == "labels" else batch[count]
    shares = counted.reshape(len(logits), -1).sum(1) * is_real.any(1) / lengths
    if config.aux_loss_weight:
        scores = (logits if routing.bias is None else torch.nn.functional.logsigmoid(logits)).softmax(-1)
        relative = load * (routing.num_experts / routing.indices.shape[1]) / lengths[:, None]
        values = (relative * (scores * is_real[..., None]).sum(1)).sum(1)
        terms["moe_aux_loss"] = Term(values * shares, count, config.aux_loss_weight)
    if config.z_loss_weight:
        values = (logits.logsumexp(-1).square() * is_real).sum(1)
        terms["moe_z_loss"] = Term(values * shares, count, config.z_loss_weight)
    return terms


def _real_tokens(routing: Routing, batch: Batch) -> Tensor:
    """[rows, tokens]: false for padding, which is all that follows a row's last counted label."""
    num_rows, labels = len(next(iter(batch.values()))), batch.get("labels")
    if not routing.is_by_row(num_rows):  # Only the loads are then asked for, and all tokens count.
        return torch.ones_like(routing.indices[None, :, 0], dtype=torch.bool)
    length, device = len(routing.indices) // num_rows, routing.indices.device
    places = torch.arange(1, length + 1, device=device).expand(num_rows, length)
    is_real = places > 0
    if labels is not None and labels.shape == places.shape and not labels.is_floating_point():
        is_real = places <= (places * (labels >= 0)).amax(1, keepdim=True)
    return is_real & batch[IS_SAMPLE][:, None] if IS_SAMPLE in batch else is_real
