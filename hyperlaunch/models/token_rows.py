"""Train single tokens' rows of a frozen embedding or output layer.

Each such table gets a small matrix `lora_rows`, which starts at zero and is added to the rows `lora_tokens`.
The table itself stays frozen, so it has no gradient and no optimizer state.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch.errors import InputError
from hyperlaunch.models.built import BuiltModel, copy_computed
from hyperlaunch.models.lora import LoraLinear
from hyperlaunch.models.vocabulary import token_modules

ROWS, TOKENS = "lora_rows", "lora_tokens"
_ALIGNMENT = 8  # A GPU's fast matmuls need widths that divide by it.


class TokenRows(NamedTuple):
    tokens: tuple[int, ...] = ()
    tables: tuple[str, ...] = ()  # the names of the weights

    def extended(self, tokens: Iterable[int], tables: Iterable[str]) -> "TokenRows":
        """The earlier tokens keep their places, so a checkpoint's rows stay the first."""
        tokens, tables = tuple(tokens), tuple(tables)
        if not tokens or not tables:
            return self
        return TokenRows(
            tuple(dict.fromkeys(self.tokens + tokens)), tuple(dict.fromkeys(self.tables + tables))
        )


class _WithRows:
    lora_rows: Tensor | None  # [trained tokens, width]
    lora_tokens: Tensor  # [trained tokens]

    def aligned(self) -> tuple[Tensor, Tensor]:
        """The tokens and their rows, padded with rows of no token."""
        assert self.lora_rows is not None
        padding = -len(self.lora_tokens) % _ALIGNMENT
        return F.pad(self.lora_tokens, (0, padding), value=-1), F.pad(self.lora_rows, (0, 0, 0, padding))


class _Embedding(_WithRows, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        found = super().forward(input)
        if self.lora_rows is None:
            return found
        tokens, rows = self.aligned()
        is_token = (input[..., None] == tokens).to(rows.dtype)  # [batch, length, trained tokens]
        return found + F.linear(is_token, rows.T)


class _OutputLayer(_WithRows, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """The logits come from one linear layer, so that the loss can still take them in chunks."""
        if self.lora_rows is None:
            return super().forward(input)
        if len(self.lora_rows) > self.in_features:
            return F.linear(input, self.weight.index_add(0, self.lora_tokens, self.lora_rows), self.bias)
        # The updates of the logits are further features. So no gradient has the size of the table.
        tokens, rows = self.aligned()
        vocabulary = torch.arange(self.out_features, device=tokens.device)
        is_token = (vocabulary[:, None] == tokens).to(rows.dtype)  # [vocabulary, trained tokens]
        features = torch.cat([input, F.linear(input, rows)], -1)
        return F.linear(features, torch.cat([self.weight, is_token], 1), self.bias)


def frozen_tables(built: BuiltModel) -> list[str]:
    """The weights with a row for each token that neither train nor have an adapter."""
    modules = token_modules(built.module, built.vocab_size)
    weights = {id(module.weight) for module in modules if not isinstance(module, LoraLinear)}
    return [name for name, x in built.module.named_parameters() if id(x) in weights and not x.requires_grad]


def token_rows_of(built: BuiltModel) -> TokenRows:
    names = [name for name, _ in built.module.named_parameters() if name.endswith(f".{ROWS}")]
    return TokenRows(built.trained_tokens, tuple(map(table_of, names)))


def with_token_rows(built: BuiltModel, wanted: TokenRows) -> BuiltModel:
    """The model in which these rows train, and no others. Its module is changed in place."""
    model, sources = built.module, dict(built.sources)
    paths = {module: path for path, module in model.named_modules()}
    for module in paths:
        if isinstance(module, _WithRows):
            setattr(module, ROWS, None)
            setattr(module, TOKENS, None)
    tokens = torch.empty(len(wanted.tokens), dtype=torch.int64, device="meta")
    for table in wanted.tables:
        weight = model.get_parameter(table)
        rows = nn.Parameter(torch.empty(len(tokens), weight.shape[1], device="meta"))
        for module in token_modules(model, built.vocab_size):
            if module.weight is weight and not isinstance(module, LoraLinear):
                _let_rows_in(module, paths[module])
                module.register_parameter(ROWS, rows)
                module.register_buffer(TOKENS, tokens)
                sources[f"{paths[module]}.{ROWS}"] = fill_zeros
                sources[f"{paths[module]}.{TOKENS}"] = partial(copy_computed, partial(_ids, wanted.tokens))
    return replace(built, sources=sources, trained_tokens=wanted.tokens)


def rows_of_tables(model: nn.Module) -> dict[str, str]:
    """For each table that has trained rows, the name of those. A tied table has its first name."""
    names = [name for name, _ in model.named_parameters() if name.endswith(f".{ROWS}")]
    return {table_of(name): name for name in names}


def table_of(rows: str) -> str:
    return f"{rows.removesuffix(ROWS)}weight"


def fill_zeros(offsets: tuple[int, ...], out: Tensor) -> None:
    out.detach().zero_()


def _ids(tokens: tuple[int, ...]) -> Tensor:
    return torch.tensor(tokens, dtype=torch.int64)


def _let_rows_in(module: Any, path: str) -> None:
    """A subclass, such as an embedding that scales its rows, reaches ours by its call of `super`."""
    if isinstance(module, _WithRows):
        return
    own = type(module)
    plain, ours = (
        (nn.Embedding, _Embedding) if isinstance(module, nn.Embedding) else (nn.Linear, _OutputLayer)
    )
    if own.forward is not plain.forward and "super" not in own.forward.__code__.co_names:
        raise InputError(
            f"Some tokens are new to the model, and their rows cannot train in the frozen {path}, since "
            f"{own.__name__} reads its weight by itself. Let it train whole: name it in lora.also_train, "
            "and not in model.freeze."
        )
    module.__class__ = ours if own is plain else type(own.__name__, (own, ours), {})
