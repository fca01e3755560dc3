"""All that is known of what earlier releases stored. The rest of the package reads today's formats only.

| release | config | checkpoint | what it lacks |
|---|---|---|---|
| 0.1.0 | 1 | 1 | a base, provenance.json, the commits of hub models, and the id of the held-out data |
| 0.2.0 | 1 | 2 | a loss scale, checksums of a teacher and a config, each rank's own state, an average |
| 0.3.0 | 2, and 3 with trees | 3 | |

A field that is only missing takes its default where it is read. tests/samples has a run of each format.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hyperlaunch.config.values import guess

CONFIG_FORMAT = 3
CHECKPOINT_FORMAT = 3


def upgrade_config(tree: dict[Any, Any], version: int) -> None:
    """Rewrite a stored config of `version`, in place, to say the same in today's keys."""
    if version < 2:
        moe, fsdp, recompute = (_section(tree, name) for name in ("moe", "fsdp", "recompute"))
        if _value(moe, "aux_loss_weight") == 0:  # That was the default, which now follows the model's config.
            moe["aux_loss_weight"] = None
        if _value(fsdp, "reshard_after_forward") is True and recompute.get("policy") == "auto":
            fsdp["reshard_after_forward"] = "auto"
    if version < 3 and _value(data := _section(tree, "data"), "_target_") is None:
        data.setdefault("share_prefixes", False)  # Trees would put the samples into other sequences.


def _section(tree: Mapping[Any, Any], name: str) -> dict[Any, Any]:
    section = tree.get(name)
    return section if isinstance(section, dict) else {}


def _value(section: Mapping[Any, Any], name: str) -> Any:
    """The scalars of a file are still text."""
    value = section.get(name)
    return guess(value) if isinstance(value, str) else value


def learned_by_optimizer(record: Mapping[str, Any], settings: Collection[str]) -> Mapping[str, Any]:
    """The names of what a custom optimizer has added or changed. Format 2 noted none, and had no extras."""
    return record.get("learned") or {"group": record["group"].keys() - set(settings), "extras": ()}


def adapts_no_experts(tensor_names: Collection[str]) -> bool:
    """Of a checkpoint with the default `lora.targets`. Until 0.3.0 those left out Llama 4's experts."""
    return not any(name.endswith("_proj_lora_a") for name in tensor_names)


# Each key that pins a hub commit, and the key that names the repository.
REVISIONS = {"model.revision": "model.pretrained", "data.tokenizer_revision": "data.tokenizer"}


def unknown_commits(stored: Mapping[str, str], pinned: Mapping[str, str]) -> list[tuple[str, str]]:
    """For each repository whose commit the checkpoint lacks, its key and a sentence. Both have flat keys."""
    return [
        (key, f"The checkpoint does not say which commit of {pinned[name]} it started from.")
        for key, name in REVISIONS.items()
        if stored[key] == "null" and pinned[key] != "null" and stored[name] == pinned[name]
    ]


RENDERED_ANEW = (
    "Changed since the checkpoint: release 0.1.0 rendered some records wrongly, and stored only a "
    "fingerprint of the result. Training goes on with the files as they are now, at the same count of "
    "samples. Sequences may be packed and shuffled anew, so the current epoch may repeat or skip some."
)
# `data=alpaca` has set this since the correction, so the same command now gives it another value.
KEYS_OF_NEW_RENDERING = ("data.fields.as_chat",)


def is_rendered_anew(checkpoint_format: int, has_records: bool) -> bool:
    """Whether the same files may well give another fingerprint than the one that the checkpoint holds."""
    return checkpoint_format < 2 and has_records


# What release 0.2.0 read otherwise. Readers note these, so that a resume can say why its data differs.
JSON_COLUMN = "a field of mixed types was trained as JSON text"
PARTS_AS_TEXT = "the parts of a message were trained as JSON text"
TOOL_AS_TEXT = "a part of a tool or of a call was trained as quoted text"
MESSAGES_AS_TEXT = "messages were trained as the text that spells them"
PROMPT_TWICE = "the prompt stood twice"
FLAG_AS_TEXT = "an answer was counted although its flag says not to"
LATE_ANSWERS = "answers that no sequence can reach were prepared"

CORRECTIONS = (
    JSON_COLUMN,
    PARTS_AS_TEXT,
    TOOL_AS_TEXT,
    MESSAGES_AS_TEXT,
    PROMPT_TWICE,
    FLAG_AS_TEXT,
    LATE_ANSWERS,
)


def misread(checkpoint_format: int, corrections: Sequence[str]) -> list[str]:
    """A clause, if that explains why the data differs from the checkpoint's."""
    if checkpoint_format > 2 or not corrections:
        return []
    return [f"the release that wrote the checkpoint read it differently: {'; '.join(corrections)}"]
