"""Match the tensors of a PEFT adapter to a model that has been given its LoRA modules."""

import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from hyperlaunch.errors import InputError
from hyperlaunch.models.built import BuiltModel, TensorSource, copy_computed
from hyperlaunch.models.lora import adapters, added_names
from hyperlaunch.models.multimodal import carried_name
from hyperlaunch.models.pretrained.adapter_config import (
    ADAPTER_WEIGHTS,
    FACTORS,
    KEY,
    PREFIX,
    Adapter,
    of_other_parts,
)
from hyperlaunch.models.pretrained.checkpoint_class import ModulePaths
from hyperlaunch.models.pretrained.expert_stacks import PARTS
from hyperlaunch.models.pretrained.tensors import TensorFiles
from hyperlaunch.models.pretrained.weights import saved_names
from hyperlaunch.models.token_rows import TokenRows, rows_of_tables
from hyperlaunch.models.vocabulary import token_modules
from hyperlaunch.nn.slices import copy_slice

BASE_CHECKSUM = "hyperlaunch_base_sha256"  # in the metadata of an exported adapter
TRAINED_ROWS = ".token_adapter.trainable_tokens_delta"  # In spite of its name, it holds whole rows.
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save|token_adapter)(?=\.(?!lora_|trainable_tokens))")
_PATH_AND_REST = re.compile(
    rf"(.+?)((?:(?<=\.experts)\.\d+\.\w+|\.base_layer)?\.lora_[AB]\.weight|{TRAINED_ROWS}|\.\w+)"
)
_ORIGINAL = re.compile(r"\.(original_module\.|trainable_tokens_original)")
_OF_EXPERTS = re.compile(r"_proj_lora_[ab]$")


def factor_names(model: nn.Module, path_of: Callable[[str], str] = str) -> dict[str, str]:
    """What PEFT calls each factor, after its prefix. `path_of` gives the path that a module has there."""
    names, adapted = dict[str, str](), adapters(model)
    for weight, adapter in adapted.items():
        path, _, attribute = weight.rpartition(".")
        # PEFT wraps a module once for each parameter that it adapts, and the first lies innermost.
        is_inner = attribute.endswith("up_proj") and f"{path}.down_proj" in adapted
        path = f"{path_of(path)}.base_layer" if is_inner else path_of(path)
        names |= {adapter.a: path + FACTORS[0], adapter.b: path + FACTORS[1]}
    return names


def as_in_peft(name: str, factor: Tensor) -> Tensor:
    """PEFT holds the experts' A as [experts x rank, inputs], and their B as [outputs, rank x experts]."""
    if not _OF_EXPERTS.search(name):
        return factor
    return factor.flatten(0, 1) if name.endswith("a") else factor.permute(1, 2, 0).flatten(1).contiguous()


def another_base(folder: object, problem: str) -> InputError:
    return InputError(
        f"{KEY}={folder} does not fit this model: {problem}. Name the model that the adapter was made for in "
        "model.pretrained, with the same data.add_tokens, and leave lora.targets to the adapter."
    )


class AdapterWeights:
    """An adapter's file, checked against a model: every factor, nothing left over, equal shapes."""

    def __init__(self, adapter: Adapter, built: BuiltModel) -> None:
        self.adapter, self._built, self._paths = adapter, built, ModulePaths(built)
        self.files = TensorFiles(KEY, [adapter.folder / ADAPTER_WEIGHTS])
        self.sources: dict[str, TensorSource] = {}
        """For each of the model's tensors that the adapter holds, but for trained rows."""
        self.carried: dict[str, tuple[int, ...]] = {}
        """The shapes of the factors of a multimodal model's other parts, by their names in the model."""
        self._rows: dict[str, tuple[tuple[int, ...], str]] = {}  # By table: the tokens, and the stored name.

        # PEFT may also save the original of a module that it has replaced, and never reads that.
        stored_names = [name for name in self.files.stored_names if not _ORIGINAL.search(name)]
        self._unused = {self._in_our_terms(name): name for name in stored_names}
        self._take_factors()
        self._take_whole_tensors()
        self._take_rows()
        self._take_other_parts(of_other_parts(stored_names))
        if self._unused:
            raise another_base(adapter.folder, f"there is no place for {min(self._unused)}")

    @property
    def token_rows(self) -> TokenRows:
        rows = TokenRows()
        for table, (tokens, _) in self._rows.items():
            rows = rows.extended(tokens, [table])
        return rows

    def row_sources(self) -> dict[str, TensorSource]:
        """For a model that has been given at least `token_rows`."""
        names = rows_of_tables(self._built.module)
        return {names[table]: partial(copy_computed, partial(self._updates, table)) for table in self._rows}

    def _updates(self, table: str) -> Tensor:
        """The adapter holds what the rows become, and the model what is added to them."""
        (tokens, stored), all_tokens = self._rows[table], self._built.trained_tokens
        trained, fill = self.files.whole(stored).float(), self.sources.get(table, self._built.sources[table])
        frozen = torch.empty(max(tokens) + 1 - min(tokens), trained.shape[1])
        fill((min(tokens), 0), frozen)
        places = {token: place for place, token in enumerate(all_tokens)}
        updates = torch.zeros(len(all_tokens), trained.shape[1])
        updates[[places[token] for token in tokens]] = trained - frozen[torch.tensor(tokens) - min(tokens)]
        return updates

    def _in_our_terms(self, stored: str) -> str:
        name = _WRAPPER.sub("", _WRAPPER.sub("", stored.removeprefix(PREFIX)))
        found = _PATH_AND_REST.fullmatch(name)
        return self._paths.ours(found[1]) + found[2] if found else name

    def _take_factors(self) -> None:
        model = self._built.module
        for name, theirs in factor_names(model).items():
            factor = model.get_parameter(name)
            if theirs in self._unused:
                stored = self._take(theirs, tuple(as_in_peft(name, factor).shape))
                self.sources[name] = partial(self._fill_factor, stored, name, factor.shape)
            elif parts := self._take_each_experts(name, factor):
                self.sources[name] = partial(copy_computed, partial(self._joined, parts, name.endswith("a")))
            else:
                raise another_base(self.adapter.folder, f"it has nothing for {name.rpartition('.')[0]}")

    def _fill_factor(
        self, stored: str, name: str, shape: torch.Size, offsets: tuple[int, ...], out: Tensor
    ) -> None:
        if not _OF_EXPERTS.search(name):
            return self.files.fill(stored, offsets, out)
        whole, num_experts = self.files.whole(stored), shape[0]
        if name.endswith("a"):
            copy_slice(whole.unflatten(0, (num_experts, -1)), offsets, out)
        else:
            copy_slice(whole.unflatten(1, (-1, num_experts)).permute(2, 0, 1), offsets, out)

    def _take_each_experts(self, name: str, factor: Tensor) -> list[list[str]]:
        """Before `transformers` 5, each expert's matrices were modules, with factors of their own."""
        path, _, attribute = name.rpartition(".")
        stack, _, letter = attribute.partition("_lora_")
        for parts in PARTS.get(stack, ()):
            ending = FACTORS["ab".index(letter)]
            names = [[f"{path}.{expert}.{part}{ending}" for part in parts] for expert in range(len(factor))]
            if all(each in self._unused for expert in names for each in expert):
                _, num_rows, num_columns = factor.shape
                shape = (num_rows // len(parts), num_columns // (len(parts) if letter == "b" else 1))
                return [[self._take(each, shape) for each in expert] for expert in names]
        return []

    def _joined(self, parts: list[list[str]], is_a: bool) -> Tensor:
        """The gate's and the up projection's factors side by side are one pair of twice the rank."""
        experts = ([self.files.whole(name) for name in expert] for expert in parts)
        return torch.stack([torch.cat(each) if is_a else torch.block_diag(*each) for each in experts])

    def _take_whole_tensors(self) -> None:
        model = self._built.module
        state, added = model.state_dict(), added_names(model)
        for names in saved_names(model):
            shape = tuple(state[names[0]].shape)
            found = [self._take(name, shape) for name in names if name in self._unused and name not in added]
            if not found:
                continue
            self.sources[names[0]] = partial(self.files.fill, found[0])
            is_whole = len(found) == len(names) or self.adapter.keeps_ties
            if names[1:] and (not is_whole or len({self.files.sha256(stored) for stored in found}) > 1):
                raise self._trained_apart(names)

    def _take_rows(self) -> None:
        model, tokens_by_module = self._built.module, self.adapter.trained_tokens
        weights = {id(module.weight) for module in token_modules(model, self._built.vocab_size)}
        state = model.state_dict(keep_vars=True)
        for names in (names for names in saved_names(model) if id(state[names[0]]) in weights):
            held = [
                name
                for name in (x.removesuffix(".weight") + TRAINED_ROWS for x in names)
                if name in self._unused
            ]
            if not held:
                continue
            copies = {self.files.sha256(self._unused.pop(name)) for name in held[1:]}  # of a tied layer
            if copies - {self.files.sha256(self._unused[held[0]])} or not held[0].startswith(
                names[0].removesuffix("weight")
            ):
                raise self._trained_apart(names)
            path = self._unused[held[0]].removesuffix(TRAINED_ROWS)
            tokens = next((x for end, x in tokens_by_module.items() if path.endswith(end)), ())
            num_rows, width = state[names[0]].shape
            if beyond := [token for token in tokens if not 0 <= token < num_rows]:
                raise another_base(self.adapter.folder, f"it trains token {beyond[0]}, of {num_rows} here")
            self._rows[names[0]] = tokens, self._take(held[0], (len(tokens), width))

    def _take_other_parts(self, stored_names: set[str]) -> None:
        """Text does not reach them, so they stay as they are until the export."""
        modules, rank = dict(self._paths.whole_model.named_modules()), self.adapter.settings.rank
        for path in [name.removesuffix(FACTORS[0]) for name in self._unused if name.endswith(FACTORS[0])]:
            linear, is_pair = modules.get(path), path + FACTORS[1] in self._unused
            if self._unused[path + FACTORS[0]] in stored_names and isinstance(linear, nn.Linear) and is_pair:
                shapes = (rank, linear.in_features), (linear.out_features, rank)
                for ending, shape in zip(FACTORS, shapes, strict=True):
                    name = carried_name(path + ending)
                    self.sources[name] = partial(self.files.fill, self._take(path + ending, shape))
                    self.carried[name] = shape

    def _take(self, name: str, shape: tuple[int, ...]) -> str:
        """The name in the file, of a tensor that must have this shape."""
        stored = self._unused.pop(name)
        if self.files.shapes[stored] != shape:
            sizes = f"{list(self.files.shapes[stored])} there and {list(shape)} here"
            raise another_base(self.adapter.folder, f"{stored.removeprefix(PREFIX)} is {sizes}")
        return stored

    def _trained_apart(self, names: list[str]) -> InputError:
        return InputError(
            f"{KEY}={self.adapter.folder} has trained {names[0]} and {names[1]} apart, and this model ties "
            "them. Merge that adapter with PEFT, and name the result in model.pretrained."
        )
