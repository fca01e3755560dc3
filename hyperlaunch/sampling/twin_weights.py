"""Lend an engine's weights to the model that samples, with as few copies as can be.

| a tensor of the engine | the sampler has |
|---|---|
| whole on this rank, in the type of compute | the same memory |
| split among ranks, or trained in fp32 beside 16 bits | a whole copy |
| quantized | an expanded copy, or with `keeps_packed` the same memory, which each call expands |
"""

from collections import defaultdict

import torch
from torch import Tensor, nn

from hyperlaunch.engine.eager.calls import with_expanded_weights
from hyperlaunch.engine.engine import Engine
from hyperlaunch.engine.shards import LocalShard
from hyperlaunch.engine.whole import WholeTensors
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.token_rows import rows_of_tables


class TwinWeights:
    def __init__(self, twin: nn.Module, model: BuiltModel, engine: Engine, keeps_packed: bool) -> None:
        self._engine, self._whole = engine, WholeTensors(engine)
        self._rows, self._tokens = rows_of_tables(model.module), model.trained_tokens
        self._places = _places(twin, engine)
        self._loaded: set[str] = set()
        packed: dict[nn.Module, dict[str, LocalShard]] = defaultdict(dict)
        for name in list(self._places) if keeps_packed else ():
            shard = engine.shards[name] if self._whole.is_local(name) else None
            if shard and shard.packing and shard.tensor.device == engine.world.device:
                ((module, attribute),) = self._places.pop(name)
                packed[module][attribute] = shard
        for module, shards in packed.items():
            with_expanded_weights(module, shards, engine.dtype)

    def load(self) -> None:
        """Fetch what is missing, and what training changes. Collective."""
        for name in self._places:
            if name not in self._loaded or name in self._rows or self._whole.may_change(name):
                self._put(name, self._with_rows(name, self._whole.get(name, self._engine.dtype)))
                self._loaded.add(name)

    def release(self) -> None:
        for name in self._loaded:
            self._put(name, torch.empty(self._engine.layout.state[name].shape, device="meta"))
        self._loaded.clear()

    def _with_rows(self, name: str, table: Tensor) -> Tensor:
        if name not in self._rows:
            return table
        tokens = torch.tensor(self._tokens, device=table.device)
        rows = table[tokens].float() + self._whole.get(self._rows[name], torch.float32)
        return table.index_copy(0, tokens, rows.to(table.dtype))

    def _put(self, name: str, tensor: Tensor) -> None:
        for module, attribute in self._places[name]:
            is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
            setattr(module, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def _places(twin: nn.Module, engine: Engine) -> dict[str, list[tuple[nn.Module, str]]]:
    """Where each of the engine's tensors belongs. A tied one has several places."""
    spellings: dict[Tensor, list[str]] = defaultdict(list)
    for named in (twin.named_parameters, twin.named_buffers):
        for name, tensor in named(remove_duplicate=False):
            spellings[tensor].append(name)
    found = {}
    for tensor, names in spellings.items():
        parts = (name.rpartition(".") for name in names)
        places = [(twin.get_submodule(path), attribute) for path, _, attribute in parts]
        if known := [name for name in names if name in engine.layout.state]:
            found[known[0]] = places
            continue
        assert not tensor.is_meta, f"the engine has no {names[0]}"
        for module, attribute in places:
            setattr(module, attribute, tensor.to(engine.world.device))
    return found
