"""Score texts with a checkpoint that has a head. It goes through an export, as generating does."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jinja2
import torch
import transformers

from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import load_run
from hyperlaunch.data.chat.conversation import holds_messages
from hyperlaunch.data.records.fields import FieldNames
from hyperlaunch.data.scored.backbone import Backbone
from hyperlaunch.data.scored.labels import listed
from hyperlaunch.data.sources.find import find_sources
from hyperlaunch.data.sources.formats import RECORDS
from hyperlaunch.data.sources.records import read_records
from hyperlaunch.errors import InputError
from hyperlaunch.export.generate import exported, on_best_device
from hyperlaunch.machine.urls import Place

_MOST_SHOWN = 5  # classes


class Scorer:
    def __init__(self, folder: Path, run: Run) -> None:
        self._run, self._backbone = run, Backbone.in_folder(folder)
        self._model = on_best_device(transformers.AutoModelForSequenceClassification, folder)
        self._tokenizer: Any = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def reads_chats(self) -> bool:
        """As the run's first record says. If that is gone, whether there is a template."""
        fields = self._run.data.fields
        names = [*FieldNames(fields).all, fields.chosen]
        with suppress(InputError, IndexError, StopIteration):
            file = find_sources(self._run.data)[0][0].fetched().of_format(*RECORDS)[0]
            _, record = next(read_records(file, names, lambda count: None))
            return fields.as_chat or any(holds_messages(record.get(name), fields) for name in names)
        return bool(self._tokenizer.chat_template)

    def describe(self, texts: list[str], is_chat: bool, system: str | None) -> str:
        """The reward, or the likeliest classes with their probabilities."""
        is_reward = self._run.objective.kind == "reward"
        if is_chat:
            texts = [self._rendered(texts, system)]
        elif is_reward:
            texts = ["".join(texts)]
        inputs = self._tokenizer(
            *texts,
            add_special_tokens=self._backbone.is_encoder or not is_chat,
            truncation=self._backbone.is_encoder,
            max_length=self._backbone.most_tokens,
            return_tensors="pt",
        )
        if not inputs.input_ids.numel():
            raise InputError("This line gives no token, so it has no score. Remove it.")
        with torch.no_grad():
            scores = self._model(**inputs.to(self._model.device)).logits[0].float()
        if is_reward:
            return f"{scores.item():.4f}"
        shares, numbers = scores.softmax(0).topk(min(len(scores), _MOST_SHOWN))
        names = [listed([self._model.config.id2label[number]]) for number in numbers.tolist()]
        return "  ".join(f"{name} {share:.3f}" for name, share in zip(names, shares.tolist(), strict=True))

    def _rendered(self, texts: list[str], system: str | None) -> str:
        turns = zip(("system", "user", "assistant"), (system, *texts), strict=False)
        messages = [{"role": role, "content": text} for role, text in turns if text is not None]
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False))
        except jinja2.TemplateError as error:
            raise InputError(f"The chat template refuses this conversation: {error}") from None


@contextmanager
def open_scorer(checkpoint: Place) -> Iterator[Scorer]:
    with exported(checkpoint) as folder:
        yield Scorer(folder, load_run(checkpoint))
