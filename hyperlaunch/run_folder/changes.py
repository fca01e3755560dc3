"""How the config and data of a resume differ from those of its checkpoint. No torch."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hyperlaunch.config import migrations
from hyperlaunch.config.from_environment import written_tree
from hyperlaunch.config.schema.keys import OnResume
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.schema.table import on_resume
from hyperlaunch.config.schema.training import CheckpointConfig
from hyperlaunch.config.settings import VARS
from hyperlaunch.config.stored import load_run
from hyperlaunch.config.values import shown
from hyperlaunch.errors import InputError
from hyperlaunch.machine.urls import Place
from hyperlaunch.models.pretrained.adapter_config import pin_adapter

_HELD_OUT_ONLY = ("data.eval_path", "data.eval_split")


def flat_keys(run: Run) -> dict[str, str]:
    """Every key, with its value as an override would spell it, or its reference to the environment."""

    def walk(prefix: str, tree: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for name, value in tree.items():
            if isinstance(value, Mapping):
                yield from walk(f"{prefix}{name}.", value)
            else:
                yield f"{prefix}{name}", value if isinstance(value, str) else json.dumps(value)

    return dict(walk("", written_tree(run) | {VARS: {}}))


def deciding_keys(run: Run) -> list[tuple[str, str]]:
    """Those that decide what a step computes from its data. The layout does not."""
    deciding = (OnResume.REPORT, OnResume.REFUSE)
    return sorted((name, value) for name, value in flat_keys(run).items() if on_resume(name) in deciding)


def check_changes(run: Run, checkpoint: Place, new_data: Sequence[str] | None = None) -> list[str]:
    """Refuse a change of meaning that the user has not allowed. Returns the changes, as sentences.

    `new_data` is given if the data is not that of the checkpoint. It may hold clauses that say why.
    """
    changed = _changed_keys(run, checkpoint)
    if run.checkpoint.init_from is not None and "checkpoint.init_from" in changed:
        raise InputError(
            f"checkpoint.init_from starts a new run, and {run.run.dir} already holds one that did not start "
            "there. Choose another run.dir, or remove the key to resume."
        )
    meaning = [text for key, text in changed.items() if on_resume(key) is OnResume.REFUSE]
    meaning += _would_remove(run.checkpoint, load_run(checkpoint).checkpoint)
    if new_data is not None:
        keys = ", ".join(text for key, text in changed.items() if _shapes_training_data(key))
        cause = ", and ".join(filter(None, [keys, *new_data])) or "in its files, its tokenizer or its order"
        meaning.append(f"the training data differs ({cause})")
    if meaning and not run.checkpoint.allow_changes:
        raise InputError(
            f"{run.run.dir} holds a run that this launch would change: {'; '.join(meaning)}. Undo that, "
            "choose another run.dir for a new run, or add checkpoint.allow_changes=true to resume anyway."
        )
    named = (OnResume.REPORT, OnResume.MENTION)
    tuning = [
        text for key, text in changed.items() if on_resume(key) in named and text not in "".join(meaning)
    ]
    changes = [f"Changed since the checkpoint: {text}." for text in meaning + tuning]
    pinned = flat_keys(run)
    for key, sentence in migrations.unknown_commits(flat_keys(load_run(checkpoint)), pinned):
        changes.append(f"{sentence} The run goes on with {pinned[key]}; {key} names another.")
    return changes


def _shapes_training_data(key: str) -> bool:
    return key.startswith("data.") and key not in _HELD_OUT_ONLY


def names_same_data(run: Run, checkpoint: Place) -> bool:
    """Whether the keys of the data are those of a checkpoint of format 1, but for its files' folder."""
    keys = set(filter(_shapes_training_data, _changed_keys(run, checkpoint)))
    keys -= {"data.path", *migrations.KEYS_OF_NEW_RENDERING}
    old, new = ([Path(x).name for x in each.data.path] for each in (load_run(checkpoint), run))
    return not keys and old == new


def _would_remove(new: CheckpointConfig, old: CheckpointConfig) -> list[str]:
    """A key that is left out of a resume takes its default, which must not cost checkpoints."""
    losses = []
    if new.keep == CheckpointConfig().keep and (old.keep == 0 or old.keep > new.keep):
        losses.append(f"checkpoint.keep was {old.keep} and is {new.keep}, which removes older checkpoints")
    if old.keep_best and not new.keep_best and new.keep:
        losses.append("checkpoint.keep_best was true and is false, which removes the best checkpoint")
    return losses


def is_same_attempt(run: Run, checkpoint: Place) -> bool:
    """Whether the checkpoint was written after going back to the same step, with the same settings."""
    run = replace(run, lora=pin_adapter(run.lora, load_run(checkpoint).lora))
    # A longer run is the same attempt, and a launch takes its revision from the checkpoint.
    changed = _changed_keys(run, checkpoint).keys() - {
        "train.steps",
        "model.revision",
        "objective.teacher_revision",
        "objective.reward_model_revision",
        "objective.labels",
    }
    if (run.train.epochs or 0) >= (load_run(checkpoint).train.epochs or math.inf):
        changed.discard("train.epochs")
    deciding = (OnResume.REFUSE, OnResume.REPORT)
    return not any(on_resume(key) in deciding or key == "checkpoint.resume_from" for key in changed)


def check_steps(run: Run, saved_step: int) -> None:
    if run.train.steps is not None and saved_step > run.train.steps:
        raise InputError(
            f"train.steps={run.train.steps}, and the run in {run.run.dir} is at step {saved_step}. "
            f"Use more than {saved_step}, go back with checkpoint.resume_from=STEP, or choose another "
            "run.dir for a new run."
        )


def model_changes(run: Run, checkpoint: Place) -> list[str]:
    """Settings, such as the base of RoPE, under which the same weights compute something else."""
    changed = _changed_keys(run, checkpoint)
    deciding = ("model.", "lora.", "data.tokenizer", "data.add_tokens", "data.chat_template")
    return [text for key, text in changed.items() if key.startswith(deciding)]


def _changed_keys(run: Run, checkpoint: Place) -> dict[str, str]:
    """Both runs read today's environment, so a variable that has a new value is no change."""
    earlier = load_run(checkpoint)
    old, new = (flat_keys(replace(each, references=())) for each in (earlier, run))
    changes = {}
    for key in {**old, **new}:
        if old.get(key) == new.get(key) or (key in migrations.REVISIONS and old[key] == "null"):
            continue
        was, is_now = _reference_for(key, earlier), _reference_for(key, run)
        # What a reference stands for now may have been written out then, and may be a secret.
        was = was or ("another value" if is_now and key in old else old.get(key, "unset"))
        changes[key] = f"{key} was {was} and is {is_now or new.get(key, 'unset')}"
    return changes


def _reference_for(key: str, run: Run) -> str | None:
    """What was written for `key`, or for the mapping that holds it, if that refers to the environment."""
    covering = (each for each in run.references if f"{key}.".startswith(f"{each.name}."))
    return next((shown(each.written) for each in covering), None)
