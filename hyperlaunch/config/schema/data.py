"""The keys that say what to train on."""

import re
from dataclasses import dataclass, field
from typing import Any

from hyperlaunch.config.schema.keys import Section, key, keys_of
from hyperlaunch.errors import InputError

DROPPABLE = {
    "system": "the system prompt",
    "user": "a user's text",
    "assistant": "an assistant's text",
    "reasoning": "reasoning",
    "tool_calls": "tool_calls",
    "tool": "a tool's result",
    "tools": "the list of tools",
    "media": "a picture, sound or video",
}

_FILE_ENDING = re.compile(r"\.(txt|jsonl?|ndjson|[ct]sv|parquet|arrow|npy|bin|idx|gz|zstd?)$", re.IGNORECASE)


def looks_like_hub_id(entry: str) -> bool:
    """Whether an entry of `data.path` has the form `owner/name`, and not the ending of a data file."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", entry, re.ASCII)) and not _FILE_ENDING.search(entry)


@dataclass(frozen=True)
class FieldsConfig(Section):
    """Naming a field of one kind of record turns off the kinds that are not named."""

    prefix = "data.fields"
    text: tuple[str, ...] = key((), "Fields to read in place of `text`. Several are joined by a blank line.")
    prompt: tuple[str, ...] = key((), "Fields to read in place of `prompt`.")
    completion: tuple[str, ...] = key((), "Fields to read in place of `completion`.")
    messages: tuple[str, ...] = key((), "Fields to read in place of `messages`.")
    text_pair: tuple[str, ...] = key((), "For objective=classify, fields to read in place of `text_pair`.")
    label: str | None = key(
        None, "For objective=classify, the field of the class. null: `label` or `labels`."
    )
    chosen: str = key("chosen", "For objective=dpo and reward, the field that holds the better answer.")
    rejected: str = key("rejected", "For objective=dpo and reward, the field that holds the worse answer.")
    input_ids: str | None = key(None, "The field that holds a record's tokens, in place of `input_ids`.")
    labels: str = key("labels", "The field beside those tokens that has -100 where the loss leaves one out.")
    role: str = key("role", "The field of a message that says who speaks.")
    content: str = key("content", "The field of a message that holds its text.")
    images: tuple[str, ...] = key(
        (), "Fields that hold a record's pictures, in place of `images` or `image`."
    )
    system: str = key("system", "The field of a chat's record that holds its system prompt.")
    as_chat: bool = key(False, "Write a prompt and its completion as a user's message and the answer to it.")


@dataclass(frozen=True)
class DataConfig(Section):
    prefix = "data"
    path: tuple[str, ...] = key(
        (),
        "Files, folders, globs, URLs or data sets of the hub to train on. Empty: Python's standard library.",
        or_name=looks_like_hub_id,
        or_url=True,
    )
    target: str | None = key(
        None,
        "Your own map-style data set in place of files: a class or function, as module.Name.",
        name="_target_",
    )
    args: dict[str, Any] = key({}, "Keyword arguments for data._target_.")
    weights: tuple[float, ...] = key(
        (), "Each path's share of the sequences. Empty: every sequence once in an epoch."
    )
    eval_path: tuple[str, ...] = key((), "Files, folders, globs or URLs to evaluate on.", or_url=True)
    eval_fraction: float = key(
        0.0, "The share of the records of data.path to hold out for evaluation.", minimum=0, maximum=1
    )
    subset: tuple[str, ...] = key(
        (),
        "The subset of the hub's data sets in data.path: one for all, or one for each. Empty: the default.",
    )
    split: tuple[str, ...] = key(
        (),
        "The split to train on, for data sets and folders that have splits: one for all, or one for each. "
        "Empty: train.",
    )
    eval_split: tuple[str, ...] = key((), "The split of the same data sets to evaluate on. Empty: none.")
    revision: tuple[str, ...] = key(
        (), "The branch, tag or commit of the hub's data sets: one for all, or one for each. Empty: main."
    )
    tokenizer: str | None = key(
        None,
        "bytes, a folder, a tokenizer.json or a hub id. null: the pretrained model's, else bytes.",
        or_name=True,
    )
    tokenizer_revision: str | None = key(
        None, "The branch, tag or commit of a hub id in data.tokenizer. null: main."
    )
    add_tokens: tuple[str, ...] = key(
        (), "Texts that each become one token. The embedding grows to match, and the export has them."
    )
    chat_template: str | None = key(
        None, "A Jinja file to use in place of the tokenizer's chat template.", path=True
    )
    allow_dropped: tuple[str, ...] = key(
        (),
        "The parts of a chat that the template may leave out, and media for pictures. Any other is refused.",
        choices=tuple(DROPPABLE),
    )
    shuffle: bool = key(True, "Take the sequences in a new order each epoch, drawn from run.seed.")
    pack: bool = key(True, "Put several documents in a sequence, with no attention between them.")
    share_prefixes: bool | None = key(
        None,
        "Compute the tokens with which several samples begin once, as a tree. null: where that saves work "
        "and gives the gradients of the separate samples.",
    )
    pictures: bool | None = key(
        None, "Whether the model gets pictures. null: if it takes them, and a record has one."
    )
    processor_args: dict[str, Any] = key(
        {}, "Arguments for the model's processor of pictures, such as do_image_splitting or max_pixels."
    )
    max_picture_pixels: int = key(80_000_000, "A picture of more pixels is refused.", minimum=1)
    fetch_urls: bool = key(False, "Download the pictures that records name by an http or https URL.")
    feature_cache_gib: float = key(
        20.0, "The most disk space for a frozen tower's features, over all runs. 0: keep none.", minimum=0
    )
    fields: FieldsConfig = field(default_factory=FieldsConfig)

    @property
    def has_eval(self) -> bool:
        return bool(self.eval_path or self.eval_fraction or self.eval_split)

    def refuse_picture_keys(self, because: str) -> None:
        self.refuse_unused(
            ("processor_args", "max_picture_pixels", "fetch_urls", "feature_cache_gib"), because
        )

    def check(self) -> None:
        if self.target is None:
            self.refuse_unused(["args"], "data._target_=null")
        else:
            for_files = keys_of(type(self)).keys() - {"_target_", "args", "eval_fraction", "shuffle"}
            self.refuse_unused(sorted(for_files), "data._target_", "Remove it. Your data set reads data.args")
        if self.share_prefixes and not self.pack:
            raise InputError(
                "data.share_prefixes=true puts several samples into a sequence, and data.pack=false forbids "
                "that. Remove one of them."
            )
        if self.pictures and "media" in self.allow_dropped:
            raise InputError(
                "data.pictures=true, and data.allow_dropped leaves media out. Remove one of them."
            )
        if self.eval_fraction == 1:
            raise InputError("data.eval_fraction=1 leaves nothing to train on. Use a share such as 0.05.")
        if self.eval_fraction and (self.eval_path or self.eval_split):
            other = "data.eval_path" if self.eval_path else "data.eval_split"
            raise InputError(
                f"data.eval_fraction and {other} both say what to evaluate on. Set data.eval_fraction=0 or "
                f"{other}=[]."
            )
        if not all(token.strip() for token in self.add_tokens):
            raise InputError("data.add_tokens has an entry that is empty or only spaces. Remove it.")
        if self.weights and len(self.weights) != len(self.path):
            raise InputError(
                f"data.weights has {len(self.weights)} entries and data.path has {len(self.path)}. "
                "Give one weight for each path, or none."
            )
        if not all(weight > 0 for weight in self.weights):
            raise InputError(
                f"data.weights={list(self.weights)} needs numbers above 0. To leave a source out, remove it "
                "from data.path."
            )
        for name in ("subset", "split", "eval_split", "revision"):
            if "" in getattr(self, name):
                raise InputError(f"data.{name} has an empty entry. Fill it in, or use data.{name}=[].")
        for name in ("path", "eval_path"):
            if "" in getattr(self, name):
                raise InputError(f"data.{name} has an empty entry. Name a file, a folder or a glob.")
        if self.tokenizer == "":
            raise InputError("data.tokenizer is empty. Use bytes, a folder, a hub id or null.")
        if self.tokenizer_revision == "":
            raise InputError("data.tokenizer_revision is empty. Use a branch, a tag, a commit or null.")
        if self.tokenizer in (None, "bytes"):
            self.refuse_unused(
                ("tokenizer_revision",),
                "a data.tokenizer that is no hub id",
                "Use model.revision for the model's own tokenizer",
            )
