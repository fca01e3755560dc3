"""Give a model on the meta device its weights, for one rank. `sharded.py` does the same for several."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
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
    """The model's buffers are the shards. So are its parameters in fp32, and in 16 bits they are copies.

    Only the user's code `may_write` into parameters, so only then is that looked for.
    """

    def __init__(
        self, model: ModelWithLoss, layout: ModelLayout, world: World, fill: WeightSource, may_write: bool
    ) -> None:
        self._model, self._layout, self._world, self._may_write = model, layout, world, may_write
        self._originals, self._places = model.named_state(), places_of(model)
        self.parameters: dict[str, nn.Parameter] = {}
        self._sums: dict[str, Tensor] = {}  # of the gradients of copies, in fp32
        self._in_fp32 = {name for name, places in self._places.items() if _meets_buffers(places[0][0])}
        for name in filter(self._in_fp32.__contains__, layout.state):
            if layout.state[name].is_parameter:
                layout.state[name].dtype = torch.float32
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # For cuDNN, it would move its weights to memory of its own.
                vars(module)["flatten_parameters"] = lambda: None
        self.shards = self._allocate(fill)
        quantized: dict[nn.Module, dict[str, LocalShard]] = defaultdict(dict)
        for name, shard in self.shards.items():
            if shard.packing:
                ((module, attribute),) = self._places[name]
                quantized[module][attribute] = shard
            elif not isinstance(self._originals[name], nn.Parameter):
                self._put(name, shard.tensor)
            elif name not in self.parameters:
                self._add_whole_parameter(name)
        for module, shards in quantized.items():
            with_expanded_weights(module, shards, layout.target.dtype)
        self.saved_buffers = [
            name for name, x in self.shards.items() if x.persistent and not layout.state[name].is_parameter
        ]

    def begin(self) -> None:
        """Ahead of a step or an evaluation."""
        for name in self._copies():
            self.parameters[name].detach().copy_(self.shards[name].tensor.detach())

    def forward(self, compute: Callable[[], Tensor], is_last: bool) -> Tensor:
        """The loss that `compute` gives for one micro-batch. All ranks make the same calls."""
        return compute()

    def end_evaluation(self) -> None:
        pass

    def end_step(self) -> dict[str, Tensor]:
        """Returns the gradients of the parameters that any rank has used."""
        for name, parameter in self.parameters.items() if self._may_write else ():
            self._refuse_replaced(name, parameter)
        for name in self._copies() if self._may_write else ():  # Keep what the model has written.
            copy, shard = self.parameters[name].detach(), self.shards[name].tensor.detach()
            shard.copy_(shard.where(shard.to(copy.dtype) == copy, copy))
        return self._whole_gradients(self.parameters)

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

    def _add_whole_parameter(self, name: str) -> None:
        shard, spec = self.shards[name], self._layout.state[name]
        stays = name in self._in_fp32 or not spec.is_parameter or not spec.shape
        values = shard.tensor.detach().to(spec.dtype if stays else self._layout.target.dtype)
        parameter = nn.Parameter(values, shard.trainable)
        self._put(name, parameter)
        self._watch(name, parameter)
        if shard.trainable and values.dtype != spec.dtype:
            parameter.register_post_accumulate_grad_hook(partial(self._add_to_sum, name))

    def _add_to_sum(self, name: str, parameter: Any) -> None:
        gradient, parameter.grad = parameter.grad, None
        self._sums[name] = self._sums[name].add_(gradient) if name in self._sums else gradient.float()

    def _whole_gradients(self, names: Iterable[str]) -> dict[str, Tensor]:
        gradients, self._sums = self._sums, {}
        for name in names:
            if (gradient := self.parameters[name].grad) is not None:
                gradients[name], self.parameters[name].grad = gradient, None
        return {name: gradient.to_dense().contiguous() for name, gradient in gradients.items()}

    def _copies(self) -> list[str]:
        """Also those that the model has given other memory, by assigning to `.data`."""
        return [
            name for name, x in self.parameters.items() if x.data_ptr() != self.shards[name].tensor.data_ptr()
        ]

    def _refuse_replaced(self, name: str, parameter: Tensor) -> None:
        if getattr(*self._places[name][0]) is not parameter:
            raise InputError(
                f"The model replaces its parameter {name} as it runs, so no optimizer would train it. Keep "
                "the parameter, or make it a buffer."
            )

    def _watch(self, name: str, parameter: Tensor) -> None:
        """`parameter` is the one that forward reads."""
        if parameter.requires_grad:
            copy_tensor_hooks(self._originals[name], parameter)

    def _put(self, name: str, tensor: Tensor) -> None:
        for module, attribute in self._places[name]:
            setattr(module, attribute, tensor)
        if isinstance(tensor, nn.Parameter):
            self.parameters[name] = tensor


def _meets_buffers(module: nn.Module) -> bool:
    """Whether its kernels need its weights in the type of its buffers, as BatchNorm and spectral norm do."""
    is_parametrized = isinstance(module, nn.utils.parametrize.ParametrizationList) and any(
        True for _ in module.buffers()
    )
    return is_parametrized or hasattr(module, "running_mean") or hasattr(module, "weight_u")


def places_of(model: ModelWithLoss) -> dict[str, list[Place]]:
    """Where each parameter and buffer stands. A tied one has several places."""
    names = {id(tensor): name for name, tensor in model.named_state().items()}
    places = defaultdict(list)
    for module in model.modules():
        parameters = module.named_parameters(recurse=False, remove_duplicate=False)
        for attribute, tensor in (*parameters, *module.named_buffers(recurse=False, remove_duplicate=False)):
            places[names[id(tensor)]].append((module, attribute))
    return places
