"""Translate what training minimizes. An objective that we lack is refused, and never replaced by another."""

from hyperlaunch.axolotl.draft import Draft
from hyperlaunch.axolotl.source import AxolotlSection
from hyperlaunch.config.values import shown

_LOSSES = {"dpo": "sigmoid", "ipo": "ipo", "simpo": "simpo", "orpo": "orpo"}
_PAIRS_SHARE = "A prompt and both its answers share one train.seq_len, and a longer pair is dropped."
_OTHER_OBJECTIVES = {
    "process_reward_model": "Scoring each step needs an objective of your own, in objective._target_.",
    "diffusion": "Training by diffusion needs an objective of your own, in objective._target_.",
    "kd_trainer": "objective=distill runs the model in objective.teacher, and reads no stored probabilities.",
}


def translate_objective(source: AxolotlSection, draft: Draft) -> str:
    """Returns our objective's kind. The keys of GRPO are left to `translate_grpo`."""
    for name, advice in _OTHER_OBJECTIVES.items():
        if source.values.get(name) and (name == "diffusion" or source.get(name, bool)):
            raise source.origin(name).error(f"{name} cannot be translated. {advice} Remove it for the rest.")
    method = source.get("rl", str)
    if source.get("reward_model", bool):
        if method is not None:
            raise source.origin("rl").error("rl and reward_model name two objectives. Remove one of them.")
        source.skip("num_labels")  # axolotl gives a reward model one output, whatever this says.
        draft.copy("objective.center_weight")
        draft.remark(_PAIRS_SHARE)
        return draft.set("objective.kind", "reward")
    _refuse_classifier(source)
    if method is None:
        return "next_token"
    if method == "grpo":
        return draft.set("objective.kind", "grpo")
    if method not in _LOSSES:
        raise source.origin("rl").error(
            f"rl={shown(method)} cannot be translated. Use one of {', '.join(_LOSSES)}, grpo, or remove it "
            "to translate the rest."
        )
    _translate_preference(method, source, draft)
    return draft.set("objective.kind", "dpo")


def beta_of(source: AxolotlSection, trl: AxolotlSection) -> float | None:
    """It has four names, of which the first decides."""
    betas = [trl.get("beta", float)]
    betas += [source.get(name, float) for name in ("rl_beta", "dpo_beta", "orpo_alpha")]
    return next((beta for beta in betas if beta is not None), None)


def _refuse_classifier(source: AxolotlSection) -> None:
    """axolotl has no format for labelled texts, so the recipe does not say what its records hold."""
    for name in ("model_type", "type_of_model"):
        if str(source.values.get(name)).endswith("ForSequenceClassification"):
            raise source.origin(name).error(
                f"{name} names a classifier, which cannot be translated. Remove it to translate the rest, "
                "and add objective=classify. For pairs of answers, set reward_model: true."
            )


def _translate_preference(method: str, source: AxolotlSection, draft: Draft) -> None:
    draft.set("objective.loss", _dpo_loss(source, draft) if method == "dpo" else _LOSSES[method])
    draft.set("objective.beta", beta_of(source, source.section("trl")))
    if method == "simpo":
        draft.copy("objective.margin")
        draft.set("objective.cross_entropy_weight", source.get("cpo_alpha", float, 1.0))
    elif method != "orpo":
        draft.set("objective.cross_entropy_weight", source.get("rpo_alpha", float))
    draft.remark(_PAIRS_SHARE)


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
