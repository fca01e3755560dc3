"""The texts of `eval.prompts` as tokens."""

from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.values import shown
from hyperlaunch.data.chat.conversation import Conversation
from hyperlaunch.data.chat.template import PROBE
from hyperlaunch.data.load import Data
from hyperlaunch.data.records.fields import BadRecord, whole_characters
from hyperlaunch.data.records.findings import Findings
from hyperlaunch.data.tokenizer import Tokenizer
from hyperlaunch.errors import InputError

_NUM_ROWS_READ = 4


def encode_eval_prompts(
    run: Run, tokenizer: Tokenizer, data: Data, vocab_size: int | None
) -> list[list[int]]:
    """Each leaves room for an answer within `train.seq_len`."""
    is_bytes = tokenizer.files.main is None
    if is_bytes and not (
        run.data.tokenizer == "bytes" or data.tokenizer_name or vocab_size == tokenizer.size
    ):
        raise InputError(
            "eval.prompts are texts, and the run has tokens with no tokenizer. Name theirs in data.tokenizer."
        )
    if run.eval.as_chat is True and not tokenizer.templates:
        raise InputError(
            "eval.as_chat=true needs a chat template, and the tokenizer has none. Name one in "
            "data.chat_template, or use false."
        )
    as_chat = _has_chats(tokenizer, data) if run.eval.as_chat == "auto" else run.eval.as_chat
    encoded = []
    for prompt in run.eval.prompts:
        try:
            text = whole_characters(_as_chat(tokenizer, prompt) if as_chat else prompt)
        except BadRecord as error:
            raise InputError(f"eval.prompts has {shown(prompt)}: {error}") from None
        ids = [*(() if as_chat else tokenizer.opening), *next(tokenizer.encode([text])).tolist()]
        if len(ids) >= run.train.seq_len:
            raise InputError(
                f"eval.prompts has a prompt of {len(ids):,} tokens, which leaves its answer no room in "
                f"train.seq_len={run.train.seq_len}. Raise that, or shorten the prompt: {shown(prompt)}"
            )
        if not ids or (vocab_size is not None and max(ids) >= vocab_size):
            raise InputError(
                f"eval.prompts has {shown(prompt)}, for which the model has no tokens. Check data.tokenizer."
            )
        encoded.append(ids)
    return encoded


def _as_chat(tokenizer: Tokenizer, text: str) -> str:
    return tokenizer.chat().prompt(Conversation([{"role": "user", "content": text}], [False], {}), Findings())


def _has_chats(tokenizer: Tokenizer, data: Data) -> bool:
    """Whether the run's first sequences have the word with which the template follows a user's message."""
    try:
        after_message = _as_chat(tokenizer, PROBE).partition(PROBE)[2].split()
    except (InputError, BadRecord):  # Then no chat can have been trained.
        return False
    samples = data.train if len(data.train) or data.eval is None else data.eval
    rows = samples.arrays(range(min(len(samples), _NUM_ROWS_READ))).get("tokens")
    if rows is None or not after_message:
        return False
    return after_message[0] in tokenizer.decode(rows.flatten().tolist(), skip_special=False)
