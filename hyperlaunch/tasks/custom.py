"""The user's own objective: a function of the model and a batch, or a `Task` that also reads its records."""

import inspect
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hyperlaunch.config.job import DataSpec
from hyperlaunch.data.custom_dataset import CustomDataset
from hyperlaunch.data.load import Data, data_of_dataset
from hyperlaunch.data.sources.files import Source
from hyperlaunch.data.sources.find import find_sources
from hyperlaunch.data.sources.formats import RECORDS, naming_urls
from hyperlaunch.data.sources.records import read_records
from hyperlaunch.data.tokenizer import Tokenizer, load_tokenizer
from hyperlaunch.data.tokenizer_files import find_tokenizer
from hyperlaunch.errors import InputError, did_you_mean
from hyperlaunch.objectives.terms import IS_SAMPLE, Objective
from hyperlaunch.tasks.task import BaseTask
from hyperlaunch.user_code.targets import last_own_line

# These shape text and chats, which a task reads in its own way.
_OF_TEXT = ("_target_", "weights", "chat_template", "allow_dropped", "fields")


class Task:
    """Derive from this to train on a kind of record of your own. Its constructor gets `objective.args`."""

    fields: Sequence[str] = ()
    """Those that each record must have."""

    def sample(self, record: Mapping[str, Any], encode: Callable[[str], list[int]], seq_len: int) -> Any:
        """The tensors of one record, by name, as `loss` declares them. `encode` gives a text's tokens."""
        raise NotImplementedError

    def loss(self, model: Any, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """Named terms. Declare the batch with `@takes`."""
        raise NotImplementedError


def custom_objective(function: Any, args: Mapping[str, Any], given: str) -> Objective:
    if not callable(function) or isinstance(function, type):
        raise InputError(f"{given} is no function. Name one that takes the model and a batch, or a Task.")
    try:
        inspect.signature(function).bind("model", "batch", **args)
    except TypeError as error:
        raise InputError(
            f"{given} cannot be called with the model, a batch and objective.args: {error}."
        ) from None
    declared = getattr(function, "batch", {})
    return Objective(partial(function, **args), declared, takes_tokens=not declared, is_custom=True)


class CustomLoss(BaseTask):
    """A function, on the usual data."""

    is_standard = ignores_padding = takes_trees = False

    def __init__(self, target: str, function: Any, args: Mapping[str, Any]) -> None:
        self.description, self._given = target, f"objective._target_={target}"
        self._objective = custom_objective(function, args, self._given)

    def objective(self, seq_len: int) -> Objective:
        return self._objective


class CustomTask(CustomLoss):
    """A `Task`, on the records of `data.path`."""

    def __init__(self, target: str, kind: type[Task], args: Mapping[str, Any]) -> None:
        given = f"objective._target_={target}"
        if not kind.fields or kind.sample is Task.sample or not hasattr(kind.loss, "batch"):
            raise InputError(f"{given} needs `fields`, a `sample`, and a `loss` with @takes. Add them.")
        try:
            self._task = kind(**args)
        except Exception as error:
            raise InputError(f"{given}: {last_own_line(error, 'objective.args')}") from error
        super().__init__(target, self._task.loss, {})

    def is_packed(self, spec: DataSpec, training: bool = True) -> bool:
        return False

    @naming_urls()
    def load_data(
        self,
        spec: DataSpec,
        pretrained_dir: Path | None,
        vocab_size: int | None,
        show_progress: bool = False,
        training: bool = True,
    ) -> Data:
        spec.config.refuse_unused(_OF_TEXT, self._given, "Remove it. Your task reads the records")
        tokenizer = load_tokenizer(find_tokenizer(spec.config, pretrained_dir))

        def dataset_of(sources: Sequence[Source]) -> CustomDataset:
            samples = _Samples(self._task, self._objective, sources, tokenizer, spec.seq_len, vocab_size)
            return CustomDataset(lambda: samples, self._given, samples.checksum, {}, spec.seed, None)

        train, held_out = find_sources(spec.config)
        return data_of_dataset(spec, dataset_of(train), False, dataset_of(held_out) if held_out else None)


class _Samples:
    """All records as samples, in memory. So a bad one is refused before training, with its line."""

    def __init__(
        self,
        task: Task,
        objective: Objective,
        sources: Sequence[Source],
        tokenizer: Tokenizer,
        seq_len: int,
        vocab_size: int | None,
    ) -> None:
        self._task, self._tokenizer, self._seq_len, self._vocab_size = task, tokenizer, seq_len, vocab_size
        self._rows = {name: row for name, row in objective.rows(seq_len).items() if name != IS_SAMPLE}
        self._samples: list[dict[str, np.ndarray]] = []
        for source in map(Source.fetched, sources):
            files = source.of_format(*RECORDS)
            if not files or len(files) < len(source.files):
                raise InputError(
                    f"{type(task).__name__} reads records, and {source.name} holds other files. Name files "
                    f"of JSON Lines, CSV or Parquet in {source.key}."
                )
            for file in files:
                records = read_records(file, task.fields, lambda _: None)
                self._samples += [self._sample(record, f"{file}:{line}") for line, record in records]
            if not self._samples:
                raise InputError(f"{source.key}: {source.name} holds no record. Add some, or remove it.")
        checksum = 0
        for sample in self._samples:
            checksum = zlib.crc32(b"".join(x.tobytes() for x in sample.values()), checksum)
        self.checksum = str(checksum)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Mapping[str, np.ndarray]:
        return self._samples[index]

    def _encode(self, text: str) -> list[int]:
        tokens = next(self._tokenizer.encode([text]))
        if self._vocab_size is not None and tokens.max(initial=0) >= self._vocab_size:
            raise ValueError(f"token {tokens.max()} is beyond the model's vocabulary of {self._vocab_size}")
        return tokens.tolist()

    def _sample(self, record: Any, place: str) -> dict[str, np.ndarray]:
        task = type(self._task).__name__
        record = record if isinstance(record, Mapping) else {}
        for name in self._task.fields:
            if record.get(name) is None:
                hint = did_you_mean(name, map(str, record.keys() - {name}))
                raise InputError(f"{place}: {task} needs the field {name}, which has no value here.{hint}")
        try:
            given = self._task.sample({x: record[x] for x in self._task.fields}, self._encode, self._seq_len)
            sample = {name: np.asarray(given[name]) for name in self._rows}
        except Exception as error:
            raise InputError(f"{place}: {last_own_line(error, f'what {task}.sample returns')}") from error
        for name, row in self._rows.items():
            if not row.fits(sample[name]):
                raise InputError(
                    f"{place}: {task}.sample gives {name} as {sample[name].dtype}{list(sample[name].shape)}, "
                    f"and its loss takes {row.dtype}{list(row.shape)}. Pad or cut it to that shape."
                )
        return sample
