"""Keys that say one thing in two ways. The one that a later layer sets replaces the other.

parent.yaml   train.steps: 80
my.yaml       train.epochs: 3        three epochs, however many steps that takes
"""

import logging

from hyperlaunch.config.schema.training import BUILT_IN_SCHEDULE_KEYS
from hyperlaunch.config.settings import Origin, Setting, expand

log = logging.getLogger(__name__)

_REPLACES = {
    "objective.prompts_per_step": ("train.global_batch_size",),
    "train.epochs": ("train.steps",),  # Not the reverse: later steps are a limit, as for a trial run.
    "lr_schedule.warmup_ratio": ("lr_schedule.warmup_steps",),
    "lr_schedule.warmup_steps": ("lr_schedule.warmup_ratio",),
    "lr_schedule._target_": tuple(f"lr_schedule.{name}" for name in BUILT_IN_SCHEDULE_KEYS),
    "data.eval_fraction": ("data.eval_path", "data.eval_split"),
    "data.eval_path": ("data.eval_fraction",),
    "data.eval_split": ("data.eval_fraction",),
}


def without_replaced_keys(settings: list[Setting]) -> list[Setting]:
    """`settings` go from the lowest layer to the command line."""
    kept: list[Setting] = []
    for setting in settings:
        # No warm-up is a choice too, whereas a stored `warmup_steps: 0` is only the default.
        turns_off_warmup = setting.key.name.startswith("lr_schedule.") and not setting.origin.literal
        if setting.value or (setting.value == 0 and turns_off_warmup):
            replaced = _REPLACES.get(setting.key.name, ())
            kept = [s for s in kept if s.key.name not in replaced or s.origin.file == setting.origin.file]
        kept.append(setting)
    by_name = {setting.key.name: setting for setting in kept}
    prompts, size = by_name.get("objective.prompts_per_step"), by_name.get("train.global_batch_size")
    if prompts and size and prompts.value not in (None, size.value) and not size.origin.literal:
        log.warning(
            f"objective.prompts_per_step={prompts.value} replaces train.global_batch_size={size.value}."
        )
    epochs = by_name.get("train.epochs")
    if epochs is not None and epochs.value and "train.steps" not in by_name:  # It replaces the default too.
        kept += [each for each in expand("train.steps", None, epochs.origin) if isinstance(each, Setting)]
    return kept + _rate_for_a_policy(by_name)


def _rate_for_a_policy(by_name: dict[str, Setting]) -> list[Setting]:
    """The default rate is for training from scratch. It would wreck a trained policy."""
    values = {name: setting.value for name, setting in by_name.items()}
    is_online = values.get("objective.kind") == "grpo" or values.get("objective.on_policy")
    is_trained = values.get("model.pretrained") or values.get("checkpoint.init_from")
    if "optimizer.lr" in values or not (is_online and is_trained):
        return []
    rate = 1e-5 if values.get("lora.rank") or values.get("lora.init_from") else 1e-6
    return [each for each in expand("optimizer.lr", rate, Origin()) if isinstance(each, Setting)]
