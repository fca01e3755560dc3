"""Translate what training minimizes. An objective that we lack is refused, and never replaced by another."""

from hyperlaunch.axolotl.draft import Draft
from hyperlaunch.axolotl.source import AxolotlSection
from hyperlaunch.config.values import shown

_LOSSES = {"dpo": "sigmoid", "ipo": "ipo", "simpo": "simpo", "orpo": "orpo"}
_OTHER_OBJECTIVES = {
    "reward_model": "Add objective=reward to the recipe, with your pairs in data.path.",
    "process_reward_model": "Scoring each step needs an objective of your own, in objective._target_.",
    "diffusion": "Training by diffusion needs an objective of your own, in objective._target_.",
    "kd_trainer": "objective=distill runs the model in objective.teacher, and reads no stored probabilities.",
}


def translate_objective(source: AxolotlSection, draft: Draft) -> bool:
    """Returns whether the data are pairs of answers."""
    for name, advice in _OTHER_OBJECTIVES.items():
        if source.values.get(name) and (name == "diffusion" or source.get(name, bool)):
            raise source.origin(name).error(f"{name} cannot be translated. {advice} Remove it for the rest.")
    method = source.get("rl", str)
    if method is None:
        return False
    if method not in _LOSSES:
        raise source.origin("rl").error(
            f"rl={shown(method)} cannot be translated. Use one of {', '.join(_LOSSES)}, or remove it to "
            "translate the rest."
        )
    draft.set("objective.kind", "dpo")
    draft.set("objective.loss", _dpo_loss(source, draft) if method == "dpo" else _LOSSES[method])
    betas = (
        source.section("trl").get("beta", float),
        source.get("rl_beta", float),
        source.get("orpo_alpha", float),
    )
    draft.set("objective.beta", next((beta for beta in betas if beta is not None), None))
    if method == "simpo":
        draft.copy("objective.margin")
        draft.set("objective.cross_entropy_weight", source.get("cpo_alpha", float, 1.0))
    elif method != "orpo":
        draft.set("objective.cross_entropy_weight", source.get("rpo_alpha", float))
    draft.remark("A prompt and both its answers share one train.seq_len, and a longer pair is dropped.")
    return True


def _dpo_loss(source: AxolotlSection, draft: Draft) -> str:
    """TRL sums the losses that are listed. `sft` is the cross entropy of the chosen answer."""
    names = source.get("dpo_loss_type", tuple[str, ...], ("sigmoid",))
    weights = dict(
        zip(names, source.get("dpo_loss_weights", tuple[float, ...], (1.0,) * len(names)), strict=False)
    )
    draft.set("objective.cross_entropy_weight", weights.pop("sft", None))
    if weights not in ({"sigmoid": 1}, {"ipo": 1}):
        raise source.origin("dpo_loss_type").error(
            "dpo_loss_type cannot be translated. Use sigmoid or ipo with a weight of 1, alone or beside sft."
        )
    return next(iter(weights))
