"""How the config and data of a resume differ from those of its checkpoint. No torch."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hyperlaunch.checkpoint.manifest import written_by
from hyperlaunch.checkpoint.provenance import PROVENANCE
from hyperlaunch.config.from_environment import written_tree
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.schema.training import CheckpointConfig
from hyperlaunch.config.settings import VARS
from hyperlaunch.config.stored import load_run
from hyperlaunch.config.values import shown
from hyperlaunch.data.load import Data
from hyperlaunch.errors import InputError
from hyperlaunch.models.hub.adapter_config import pin_adapter

# These change what is being trained, or on what.
_MEANING = (
    "model.",
    "lora.",
    "run.seed",
    "train.seq_len",
    "train.global_batch_size",
    "optimizer.kind",
    "optimizer._target_",
    "objective.kind",
    "objective._target_",
    "objective.loss",
    "objective.teacher",
)
# These are what people turn on a resume. The data's keys are in neither: its fingerprint speaks for them.
_TUNING = (
    "optimizer.",
    "lr_schedule.",
    "train.steps",
    "train.epochs",
    "train.max_grad_norm",
    "precision",
    "moe.",
    "objective.",
)
# These leave the steps as they are, but decide which checkpoints stay and where the run ends.
_SELECTION = ("checkpoint.keep_best", "eval.patience")
_HELD_OUT_ONLY = ("data.eval_path", "data.eval_split")
# Each key that pins a hub commit, and the key that names the repository.
_REVISIONS = {"model.revision": "model.pretrained", "data.tokenizer_revision": "data.tokenizer"}


def flat_keys(run: Run) -> dict[str, str]:
    """Every key, with its value as an override would spell it, or its reference to the environment."""

    def walk(prefix: str, tree: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for name, value in tree.items():
            if isinstance(value, Mapping):
                yield from walk(f"{prefix}{name}.", value)
            else:
                yield f"{prefix}{name}", value if isinstance(value, str) else json.dumps(value)

    return dict(walk("", written_tree(run) | {VARS: {}}))


def check_changes(run: Run, checkpoint: Path, new_data: Data | None = None) -> list[str]:
    """Refuse a change of meaning that the user has not allowed. Returns the changes, as sentences.

    `new_data` is given if it is not the data of the checkpoint.
    """
    changed = _changed_keys(run, checkpoint)
    if run.checkpoint.init_from is not None and "checkpoint.init_from" in changed:
        raise InputError(
            f"checkpoint.init_from starts a new run, and {run.run.dir} already holds one that did not start "
            "there. Choose another run.dir, or remove the key to resume."
        )
    meaning = [text for key, text in changed.items() if key.startswith(_MEANING)]
    meaning += _would_remove(run.checkpoint, load_run(checkpoint).checkpoint)
    if new_data:
        keys = [
            text for key, text in changed.items() if key.startswith("data.") and key not in _HELD_OUT_ONLY
        ]
        cause = ", ".join(keys) or "in its files, its tokenizer or its order"
        if new_data.corrections and (release := written_by(checkpoint)) in ("0.1.0", "0.2.0"):
            misread = "; ".join(new_data.corrections)
            cause = ", and ".join([*keys, f"release {release} read it differently: {misread}"])
        meaning.append(f"the training data differs ({cause})")
    if meaning and not run.checkpoint.allow_changes:
        raise InputError(
            f"{run.run.dir} holds a run that this launch would change: {'; '.join(meaning)}. Undo that, "
            "choose another run.dir for a new run, or add checkpoint.allow_changes=true to resume anyway."
        )
    named = (*_TUNING, *_SELECTION)
    tuning = [text for key, text in changed.items() if key.startswith(named) and text not in "".join(meaning)]
    changes = [f"Changed since the checkpoint: {text}." for text in meaning + tuning]
    return changes + _unknown_commits(run, checkpoint)


def _would_remove(new: CheckpointConfig, old: CheckpointConfig) -> list[str]:
    """A key that is left out of a resume takes its default, which must not cost checkpoints."""
    losses = []
    if new.keep == CheckpointConfig().keep and (old.keep == 0 or old.keep > new.keep):
        losses.append(f"checkpoint.keep was {old.keep} and is {new.keep}, which removes older checkpoints")
    if old.keep_best and not new.keep_best and new.keep:
        losses.append("checkpoint.keep_best was true and is false, which removes the best checkpoint")
    return losses


def data_corrections(data: Data, checkpoint: Path, fingerprint: str) -> list[str] | None:
    """How the same files are rendered differently now, as sentences. None: they are other data.

    Only release 0.1.0, which wrote no provenance, rendered differently. A later checkpoint may match that
    rendering too, once the user has added a field that the release ignored, and that is a change of data.
    """
    if fingerprint in (data.fingerprint, data.fingerprint_with_values):
        return []
    return None if (checkpoint / PROVENANCE).exists() else data.changes_since(fingerprint)


def is_same_attempt(run: Run, checkpoint: Path) -> bool:
    """Whether the checkpoint was written after going back to the same step, with the same settings."""
    run = replace(run, lora=pin_adapter(run.lora, load_run(checkpoint).lora))
    deciding = (*_MEANING, *_TUNING, "checkpoint.resume_from")
    # A longer run is the same attempt, and a launch takes its revision from the checkpoint.
    changed = _changed_keys(run, checkpoint).keys() - {
        "train.steps",
        "model.revision",
        "objective.teacher_revision",
    }
    if (run.train.epochs or 0) >= (load_run(checkpoint).train.epochs or math.inf):
        changed.discard("train.epochs")
    return not any(key.startswith(deciding) for key in changed)


def check_steps(run: Run, saved_step: int) -> None:
    if run.train.steps is not None and saved_step > run.train.steps:
        raise InputError(
            f"train.steps={run.train.steps}, and the run in {run.run.dir} is at step {saved_step}. "
            f"Use more than {saved_step}, go back with checkpoint.resume_from=STEP, or choose another "
            "run.dir for a new run."
        )


def model_changes(run: Run, checkpoint: Path) -> list[str]:
    """Settings, such as the base of RoPE, under which the same weights compute something else."""
    changed = _changed_keys(run, checkpoint)
    deciding = ("model.", "lora.", "data.tokenizer", "data.add_tokens", "data.chat_template")
    return [text for key, text in changed.items() if key.startswith(deciding)]


def _changed_keys(run: Run, checkpoint: Path) -> dict[str, str]:
    """Both runs read today's environment, so a variable that has a new value is no change."""
    earlier = load_run(checkpoint)
    old, new = (flat_keys(replace(each, references=())) for each in (earlier, run))
    changes = {}
    for key in {**old, **new}:
        if old.get(key) == new.get(key) or (key in _REVISIONS and old[key] == "null"):
            continue
        if (key, old.get(key), new.get(key)) == ("moe.aux_loss_weight", "0.0", "null"):
            continue  # Release 0.2.0 stored its default as 0.
        was, is_now = _reference_for(key, earlier), _reference_for(key, run)
        # Release 0.2.0 stored the value of a reference.
        was = was or ("another value" if is_now and key in old else old.get(key, "unset"))
        changes[key] = f"{key} was {was} and is {is_now or new.get(key, 'unset')}"
    return changes


def _reference_for(key: str, run: Run) -> str | None:
    """What was written for `key`, or for the mapping that holds it, if that refers to the environment."""
    covering = (each for each in run.references if f"{key}.".startswith(f"{each.name}."))
    return next((shown(each.written) for each in covering), None)


def _unknown_commits(run: Run, checkpoint: Path) -> list[str]:
    """Release 0.1.0 stored none, so there is nothing to compare."""
    old, new = flat_keys(load_run(checkpoint)), flat_keys(run)
    return [
        f"The checkpoint does not say which commit of {new[name]} it started from. The run goes on with "
        f"{new[key]}; {key} names another."
        for key, name in _REVISIONS.items()
        if old[key] == "null" and new[key] != "null" and old[name] == new[name]
    ]
