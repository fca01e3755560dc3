"""Give a model on the meta device its weights, for one rank. `sharded.py` does the same for several."""

from collections import defaultdict
from collections.abc import Callable

from torch import Tensor, nn

from hyperlaunch.compat import copy_tensor_hooks
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.eager.calls import with_expanded_weights
from hyperlaunch.engine.shards import LocalShard, WeightSource, allocate
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.step import ModelLayout
from hyperlaunch.objectives.terms import ModelWithLoss

Place = tuple[nn.Module, str]  # a module, and its name for a tensor


class LocalWeights:
    """The model's parameters and buffers are the shards themselves."""

    def __init__(self, model: ModelWithLoss, layout: ModelLayout, world: World, fill: WeightSource) -> None:
        self._model, self._layout, self._world = model, layout, world
        self._originals, self._places = model.named_state(), places_of(model)
        self.parameters: dict[str, nn.Parameter] = {}
        self.shards = self._allocate(fill)
        quantized: dict[nn.Module, dict[str, LocalShard]] = defaultdict(dict)
        for name, shard in self.shards.items():
            if shard.packing:
                ((module, attribute),) = self._places[name]
                quantized[module][attribute] = shard
            elif not isinstance(self._originals[name], nn.Parameter):
                self._put(name, shard.tensor)
            elif name not in self.parameters:
                self._put(name, nn.Parameter(shard.tensor.detach(), shard.trainable))
                self._watch(name, self.parameters[name])
        for module, shards in quantized.items():
            with_expanded_weights(module, shards, layout.target.dtype)
        self.saved_buffers = [
            name for name, x in self.shards.items() if x.persistent and not layout.state[name].is_parameter
        ]

    def forward(self, compute: Callable[[], Tensor], is_last: bool) -> Tensor:
        """The loss that `compute` gives for one micro-batch. All ranks make the same calls."""
        return compute()

    def end_evaluation(self) -> None:
        pass

    def take_gradients(self) -> dict[str, Tensor]:
        """Those of the parameters that any rank has used."""
        gradients = {name: x.grad for name, x in self.parameters.items() if x.grad is not None}
        for name in gradients:
            self.parameters[name].grad = None
        return {name: gradient.contiguous() for name, gradient in gradients.items()}

    def settle_buffers(self) -> None:
        """A forward may have assigned to a buffer, which then is its shard no longer."""
        for name in self.saved_buffers:
            shard, now = self.shards[name].tensor, getattr(*self._places[name][0])
            if now is shard or name in self.parameters:
                continue
            if not isinstance(now, Tensor) or now.shape != shard.shape:
                raise InputError(
                    f"forward gives the buffer {name} another shape than {list(shard.shape)}, which "
                    "checkpoints hold. Keep its shape, or register it with persistent=False."
                )
            self._put(name, shard.copy_(now.detach()))

    def _allocate(self, fill: WeightSource) -> dict[str, LocalShard]:
        return allocate(self._layout, self._world.rank, fill)

    def _watch(self, name: str, parameter: Tensor) -> None:
        """`parameter` is the one that forward reads."""
        if parameter.requires_grad:
            copy_tensor_hooks(self._originals[name], parameter)

    def _put(self, name: str, tensor: Tensor) -> None:
        for module, attribute in self._places[name]:
            setattr(module, attribute, tensor)
        if isinstance(tensor, nn.Parameter):
            self.parameters[name] = tensor


def places_of(model: ModelWithLoss) -> dict[str, list[Place]]:
    """Where each parameter and buffer stands. A tied one has several places."""
    names = {id(tensor): name for name, tensor in model.named_state().items()}
    places = defaultdict(list)
    for module in model.modules():
        parameters = module.named_parameters(recurse=False, remove_duplicate=False)
        for attribute, tensor in (*parameters, *module.named_buffers(recurse=False, remove_duplicate=False)):
            places[names[id(tensor)]].append((module, attribute))
    return places
