"""Stop a run whose sampler has another model than its trainer.

The gap is the mean distance between their log-probabilities of the sampled tokens. Rounding gives a small
share of how far those spread from token to token. An unrelated model gives about the spread itself, however
flat or sharp the distributions are. So the limit is a share of the spread.
"""

import torch

from hyperlaunch.engine.engine import StepResult
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.tasks.task import Launch

_IN_FP32, _IN_16_BITS = 0.02, 0.2
_WITH_ROUGH_ROUNDING = 0.4  # in Float8, or where rounding sends some tokens to other experts
_LEAST_SPREAD = 0.05
_ONE_OUTLIER = 2.0  # what a single token may add to the sum
_ONE_UPDATE = 1.0  # by which an update may move the mean


class AnotherModel(HyperlaunchError):
    """Every rank raises it, before the step's update."""


def check_gap(launch: Launch, step: int, result: StepResult, spread: float, is_behind: bool) -> None:
    """`spread` is the standard deviation of the sampler's log-probabilities, over the tokens of the gap."""
    generation, gap = launch.job.recipe.generation, result.terms["sampler_gap"].item()
    limit = generation.max_gap or _usual_limit(launch, result, spread) + _ONE_UPDATE * is_behind
    if not gap > limit:  # If it is NaN, so is the loss, which has a message of its own.
        return
    cause = "The model computes something else when it samples than when it trains."
    if generation.server:
        cause = "Check that the server runs this run's model, unquantized, and returns its log-probabilities."
    raise AnotherModel(
        f"At step {step}, the sampler's log-probabilities differ from the trainer's by {gap:.3g} on average, "
        f"and the limit is {limit:.3g}. So it samples from another model, and the step has changed no "
        f"weight. {cause} If the gap is expected, raise generation.max_gap."
    )


def _usual_limit(launch: Launch, result: StepResult, spread: float) -> float:
    run = launch.job.recipe
    if launch.engine.dtype == torch.float32 and run.generation.server is None:
        share = _IN_FP32
    elif run.pass_config.precision == "fp8" or _has_experts(launch, result):
        share = _WITH_ROUGH_ROUNDING
    else:
        share = _IN_16_BITS
    # A temperature below 1 enlarges the logits' errors.
    usual = share * (spread + _LEAST_SPREAD) + _ONE_OUTLIER / max(result.num_tokens.item(), 1)
    return usual / min(run.generation.temperature, 1)


def _has_experts(launch: Launch, result: StepResult) -> bool:
    """The eager engine reports their load only where it balances them."""
    return "moe_max_load" in result.terms or any(x.of_experts for x in launch.engine.layout.state.values())
