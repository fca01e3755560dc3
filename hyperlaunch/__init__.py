"""Train a plain PyTorch model on any parallel layout."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hyperlaunch.version import __version__ as __version__

if TYPE_CHECKING:
    from hyperlaunch.config.schema.pass_config import PassConfig
    from hyperlaunch.nn.experts.routed import routed_experts
    from hyperlaunch.nn.recurrent.layers import causal_conv, gated_delta_rule, ssd_scan
    from hyperlaunch.objectives.scores import token_logprobs
    from hyperlaunch.objectives.terms import Term, takes
    from hyperlaunch.passes.base import GraphPass
    from hyperlaunch.passes.order import PassPipeline
    from hyperlaunch.tasks.custom import Task
    from hyperlaunch.train.callbacks.custom import Callback
    from hyperlaunch.train.parallelize import parallelize

__all__ = [
    "Callback",
    "GraphPass",
    "PassConfig",
    "PassPipeline",
    "Task",
    "Term",
    "causal_conv",
    "gated_delta_rule",
    "parallelize",
    "routed_experts",
    "ssd_scan",
    "takes",
    "token_logprobs",
]

# Resolved on first use, so that the command line answers without importing torch.
_HOMES = {
    "Callback": "train.callbacks.custom",
    "Task": "tasks.custom",
    "GraphPass": "passes.base",
    "PassConfig": "config.schema.pass_config",
    "PassPipeline": "passes.order",
    "Term": "objectives.terms",
    "causal_conv": "nn.recurrent.layers",
    "gated_delta_rule": "nn.recurrent.layers",
    "parallelize": "train.parallelize",
    "routed_experts": "nn.experts.routed",
    "ssd_scan": "nn.recurrent.layers",
    "takes": "objectives.terms",
    "token_logprobs": "objectives.scores",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hyperlaunch' has no attribute {name!r}")
    return getattr(import_module(f"hyperlaunch.{_HOMES[name]}"), name)
