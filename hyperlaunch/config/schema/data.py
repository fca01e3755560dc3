"""The keys that say what to train on."""

from dataclasses import dataclass, field

from hyperlaunch.config.schema.keys import Section, key
from hyperlaunch.errors import InputError

DROPPABLE = {
    "system": "the system prompt",
    "user": "a user's text",
    "assistant": "an assistant's text",
    "reasoning": "reasoning",
    "tool_calls": "tool_calls",
    "tool": "a tool's result",
    "tools": "the list of tools",
}


@dataclass(frozen=True)
class FieldsConfig(Section):
    """Naming a field of one kind of record turns off the kinds that are not named."""

    prefix = "data.fields"
    text: tuple[str, ...] = key((), "Fields to read in place of `text`. Several are joined by a blank line.")
    prompt: tuple[str, ...] = key((), "Fields to read in place of `prompt`.")
    completion: tuple[str, ...] = key((), "Fields to read in place of `completion`.")
    messages: tuple[str, ...] = key((), "Fields to read in place of `messages`.")
    role: str = key("role", "The field of a message that says who speaks.")
    content: str = key("content", "The field of a message that holds its text.")
    system: str = key("system", "The field of a chat's record that holds its system prompt.")
    as_chat: bool = key(False, "Write a prompt and its completion as a user's message and the answer to it.")


@dataclass(frozen=True)
class DataConfig(Section):
    prefix = "data"
    path: tuple[str, ...] = key(
        (), "Files, folders or globs to train on. Empty: the text of Python's standard library.", path=True
    )
    weights: tuple[float, ...] = key(
        (), "Each path's share of the sequences. Empty: every sequence once in an epoch."
    )
    eval_path: tuple[str, ...] = key((), "Files, folders or globs to evaluate on.", path=True)
    tokenizer: str | None = key(
        None,
        "bytes, a folder, a tokenizer.json or a hub id. null: the pretrained model's, else bytes.",
        or_name=True,
    )
    tokenizer_revision: str | None = key(
        None, "The branch, tag or commit of a hub id in data.tokenizer. null: main."
    )
    chat_template: str | None = key(
        None, "A Jinja file to use in place of the tokenizer's chat template.", path=True
    )
    allow_dropped: tuple[str, ...] = key(
        (),
        "The parts of a chat that the template may leave out. Any other is refused.",
        choices=tuple(DROPPABLE),
    )
    shuffle: bool = key(True, "Take the sequences in a new order each epoch, drawn from run.seed.")
    pack: bool = key(True, "Put several documents in a sequence, with no attention between them.")
    fields: FieldsConfig = field(default_factory=FieldsConfig)

    def check(self) -> None:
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
