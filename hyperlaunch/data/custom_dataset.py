"""A map-style data set that the user's code gives, in our order."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from hyperlaunch.config.job import DataSpec
from hyperlaunch.data.cache import digest_of
from hyperlaunch.data.samples import IGNORED, Arrays, Samples
from hyperlaunch.errors import InputError
from hyperlaunch.user_code.generators import generators_of, seeded
from hyperlaunch.user_code.targets import import_target, last_own_line


class CustomDataset:
    """`make` gives the items, and `given` names them in messages. `name` and `args` tell data sets apart.

    `vocab_size` bounds a sample's `tokens`, and the `labels` that have their shape.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        given: str,
        name: str,
        args: Mapping[str, Any],
        seed: int,
        vocab_size: int | None,
    ) -> None:
        self.given, self._name, self._seed, self._vocab_size = given, name, seed, vocab_size
        self._generators: list[Any] = []
        # Its own seed is among these, and must still tell one data set from another.
        self._numbers = sorted((name, x) for name, x in args.items() if isinstance(x, int | float))
        with self._as_users_code("", "build"):
            self._items = make()
        if not hasattr(self._items, "__getitem__") or not hasattr(self._items, "__len__"):
            raise InputError(
                f"{self.given} gave a {type(self._items).__name__}. It must give a map-style data set, with "
                "__len__ and __getitem__."
            )
        self.size = len(self._items)
        if not self.size:
            raise InputError(f"{self.given} gave a data set without samples. Check data.args.")
        self._read(0, "first")  # It may make a generator only when it needs one.
        self._generators = generators_of(self._items)
        self.first = self._read(0, "first")
        both = [*self.first.values(), *self._read(self.size - 1, "last").values()]
        ends = [x.tobytes() for x in both if not x.dtype.hasobject]
        self._checksum_of_ends = zlib.crc32(b"".join(ends))
        self._check_repeatable()

    def _check_repeatable(self) -> None:
        for name, x in self._read(0, "first").items():
            if not x.dtype.hasobject and x.tobytes() != self.first.get(name, x).tobytes():
                raise InputError(
                    f"{self.given}: sample 0 has another {name} when it is read again from the same seeds, "
                    "so no resume or other layout would get the same data. Let a sample follow from its "
                    "index, and from generators that are global or that the data set keeps."
                )

    def identity(self, args: Any) -> str:
        """What a resume knows the data set by, given its arguments."""
        return digest_of(self._name, args, self.size, self._checksum_of_ends)

    def item(self, index: int, occasion: object) -> Arrays:
        """What it draws at random depends on the seed and the `occasion`, and not on the layout."""
        item = self._read(index, occasion)
        if _shapes(item) != _shapes(self.first):
            raise InputError(
                f"{self.given}: sample {index} has {_shapes(item)}, and sample 0 has {_shapes(self.first)}. "
                "Give all samples the same tensors, padded to one shape."
            )
        if self._vocab_size is not None and "tokens" in item:
            tokens, labels = item["tokens"], item.get("labels", item["tokens"])
            highest = max(tokens.max(), labels.max() if labels.shape == tokens.shape else 0)
            if tokens.min() < 0 or highest >= self._vocab_size:
                token = tokens.min() if tokens.min() < 0 else highest
                raise InputError(
                    f"{self.given}: sample {index} has the token {token}, "
                    f"and the model's run from 0 to {self._vocab_size - 1}. Use the model's tokenizer."
                )
        return item

    def _read(self, index: int, occasion: object) -> Arrays:
        with self._as_users_code(f", sample {index}", occasion):
            item = self._items[index]
            if isinstance(item, Mapping):
                return {name: np.array(np.asarray(value)) for name, value in item.items()}
        raise InputError(
            f"{self.given}: sample {index} is a {type(item).__name__}. Return its tensors by name, in a dict."
        )

    @contextmanager
    def _as_users_code(self, place: str, occasion: object) -> Iterator[None]:
        seed = zlib.crc32(f"{self._seed} {occasion}".encode())
        with seeded(seed, self._generators, self._numbers):
            try:
                yield
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"{self.given}{place}: {last_own_line(error, 'data.args')}") from error


def open_dataset(spec: DataSpec, vocab_size: int | None) -> CustomDataset:
    """The one that `data._target_` names."""
    target, args = spec.config.target, spec.config.args
    assert target is not None
    make = partial(import_target("data._target_", target, spec.search_path), **args)
    return CustomDataset(make, f"data._target_={target}", target, args, spec.seed, vocab_size)


def _shapes(item: Arrays) -> dict[str, list[int]]:
    return {name: list(x.shape) for name, x in item.items()}


class _Items:
    def __init__(self, count: int) -> None:
        self.num_rows = count


class DatasetSamples(Samples):
    """Some of a data set's items. With `ignores_padding`, rows that only fill a batch have no labels."""

    def __init__(
        self,
        dataset: CustomDataset,
        indices: np.ndarray,
        endless: bool,
        seed: int | None,
        ignores_padding: bool,
    ) -> None:
        rows: Any = _Items(len(indices))
        super().__init__([[rows]], 1, packed=False, endless=endless, seed=seed)
        self.dataset, self._indices, self._ignores_padding = dataset, indices, ignores_padding

    def arrays(self, indices: Sequence[int], stop: int | None = None) -> Arrays:
        numbers, dataset = self.row_numbers(indices, stop), self.dataset
        items = [
            dataset.first
            if number is None
            else dataset.item(int(self._indices[number]), (self._endless, index))
            for index, number in zip(indices, numbers, strict=True)
        ]
        arrays = {name: np.stack([item[name] for item in items]) for name in dataset.first}
        arrays["is_sample"] = np.array([number is not None for number in numbers])
        if self._ignores_padding:
            arrays["labels"] = np.where(
                arrays["is_sample"][:, None], arrays["labels"].astype(np.int64), IGNORED
            )
        return arrays
