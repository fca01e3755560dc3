"""A compiled, sharded training step, as a loop uses it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from hyperlaunch.boxes import slices
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.step import StepGraph
from hyperlaunch.objectives.terms import Batch
from hyperlaunch.runtime.balance import update_biases
from hyperlaunch.runtime.device import synchronize
from hyperlaunch.runtime.optimizer_guard import guard
from hyperlaunch.runtime.overflow_guard import OverflowGuard
from hyperlaunch.runtime.runner import Runner
from hyperlaunch.runtime.state import Fill, allocate
from hyperlaunch.runtime.totals import Totals
from hyperlaunch.runtime.world import World


@dataclass(frozen=True)
class StepResult:
    """Scalars on the device, the same on every rank. Reading one waits for the step."""

    loss: Tensor
    grad_norm: Tensor
    num_tokens: Tensor
    terms: Mapping[str, Tensor] = field(default_factory=dict)  # the objective's, each without its weight
    loss_scale: Tensor | None = None  # in fp16, the one that this step ran with


class Step:
    def __init__(
        self, graph: StepGraph, eval_graph: Callable[[], StepGraph], world: World, fill: Fill, seed: int
    ) -> None:
        target = graph.target
        self.graph, self.world = graph, world
        self.mesh, self.dtype, self.flops = target.mesh, target.dtype, graph.flops
        self.inputs = graph.inputs
        self.rows = target.batch.rows(target.mesh, world.rank)
        self.num_parameters = graph.num_parameters
        self.shards = allocate(graph, world.rank, fill)
        self.runner = Runner(graph, self.shards, world, seed)
        self.loss_scale = self.runner.loss_scale
        self._overflow_guard: OverflowGuard | None = None
        self._apart: dict[str, Tensor] = {}
        self.check: Callable[[], None] = lambda: None  # runs ahead of each call
        self.index = 0  # of the last call
        self._eval_graph, self._seed = eval_graph, seed

    def parameters(self) -> list[Tensor]:
        """This rank's trainable shards, in fp32, for an optimizer that treats each element alone.

        One that does not is refused at its first step, unless every rank has the whole model.
        """
        return [tensor for _, tensor in self.named_parameters()]

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """The same shards, under the plain model's names. Each has as many dims as its parameter."""
        shards = [shard for shard in self.shards.values() if shard.trainable]
        guard((shard.tensor for shard in shards if shard.tensor.shape != shard.shape), is_split=True)
        if self.mesh.pp > 1:
            guard((shard.tensor for shard in shards if shard.tensor.shape == shard.shape), is_split=False)
        return [(shard.name, shard.tensor) for shard in shards]

    def __call__(
        self,
        tokens: Tensor | Batch,
        labels: Tensor | None = None,
        positions: Tensor | None = None,
        index: int | None = None,
    ) -> StepResult:
        """Run forward and backward on this rank's `rows` of the batch, and set each parameter's `.grad`.

        `tokens` may be the whole batch, as tensors by name.
        Labels below 0 are not counted. Dropout draws by `index`, which counts the calls unless it is given.
        """
        self.check()
        self.index = self.index + 1 if index is None else index
        self.take_gradients()
        vector, gradients = self.runner(_by_name(tokens, labels, positions), self.index)
        self.set_gradients(gradients)
        totals = Totals.of(self.graph, vector[1:])
        loss, norm = totals.loss().float(), vector[0].sqrt().float()
        if self.graph.loads and self.graph.target.config.moe.bias_rate:
            update_biases(self.graph, self.shards, totals, (loss + norm).isfinite())
        result = StepResult(loss, norm, totals.num_tokens.long(), totals.means())
        if self.loss_scale is None:
            return result
        # Clipping by a norm of NaN would spoil even gradients of zero.
        norm, scale = norm.nan_to_num(math.inf, math.inf), self.loss_scale.value.clone()
        self.loss_scale.update(loss, norm)
        if self._overflow_guard is not None:
            self._overflow_guard.after_step(self.index, torch.stack([loss, norm, scale]), gradients.values())
        return replace(result, grad_norm=norm, loss_scale=scale)

    def guard_against_overflow(self) -> None:
        """For a loop that updates the weights without asking whether the step was finite."""
        if self.loss_scale is not None:
            trainable = [shard.tensor for shard in self.shards.values() if shard.trainable]
            self._overflow_guard = OverflowGuard(trainable, self.world.device)

    def set_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """A weight on the host cannot have a `.grad` on the device, so those are kept apart."""
        if self.graph.target.config.offload.weights:
            self._apart = dict(gradients)
            return
        for name, gradient in gradients.items():
            self.shards[name].tensor.grad = gradient

    def take_gradients(self) -> dict[str, Tensor]:
        """The shards' gradients, which the step then holds no longer."""
        gradients, self._apart = self._held_gradients(), {}
        for name in gradients:
            self.shards[name].tensor.grad = None
        return gradients

    def _held_gradients(self) -> dict[str, Tensor]:
        own = {name: shard.tensor.grad for name, shard in self.shards.items()}
        return self._apart or {name: x for name, x in own.items() if x is not None}

    def evaluate(
        self, tokens: Tensor | Batch, labels: Tensor | None = None, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """In eval mode, the loss summed over all ranks' counted tokens, and their number."""
        totals = self.measure(_by_name(tokens, labels, positions))
        total = totals.loss() * totals.num_tokens if totals.terms else totals.sums[""]
        return total, totals.num_tokens.long()

    def measure(self, batch: Batch) -> Totals:
        """In eval mode."""
        vector, _ = self._evaluator(batch, 0)
        return Totals.of(self._evaluator.graph, vector[1:])

    @cached_property
    def _evaluator(self) -> Runner:
        if not self.graph.target.training:
            return self.runner
        return Runner(self._eval_graph(), self.shards, self.world, self._seed)

    def state_dict(self) -> dict[str, Tensor]:
        """The whole model on the CPU of every rank, under the plain model's names. Collective."""
        saved = [name for name, spec in self.graph.state.items() if spec.persistent]
        own = {name: shard.tensor for name, shard in self.shards.items()}
        whole = {name: self._whole(name, own.get(name)) for name in saved}
        tied = {
            f"{path}.{attribute}".lstrip("."): whole[name]
            for path, owned in self.graph.modules.items()
            for attribute, name in owned.items()
            if name in whole
        }
        return {**whole, **tied}

    def gradients(self) -> Mapping[str, Tensor]:
        """The last step's whole gradients on the CPU of every rank. Collective."""
        own = self._held_gradients()
        present = {name for names in self.world.gather(list(own)) for name in names}
        return {name: self._whole(name, own.get(name)) for name in self.graph.state if name in present}

    def close(self) -> None:
        """Leave the other ranks. Collective."""
        self.world.gather(None)
        self.world.close()

    def _whole(self, name: str, local: Tensor | None) -> Tensor:
        spec, shard = self.graph.state[name], self.shards.get(name)
        whole = torch.zeros(spec.shape, dtype=spec.dtype)
        if shard is not None and shard.owner and local is not None:
            synchronize(self.world.device)  # An update may still be on its way to the host.
            for offsets, box in shard.boxes(local):
                whole[slices(offsets, box.shape)] = box.cpu()
        # Each byte has one owner, so adding bytes joins tensors of any type exactly.
        self.world.add_up(whole.view(-1).view(torch.uint8))
        return whole


def _by_name(tokens: Tensor | Batch, labels: Tensor | None, positions: Tensor | None) -> Batch:
    if isinstance(tokens, Tensor):
        given = {"tokens": tokens, "labels": labels, "positions": positions}
        return {name: x for name, x in given.items() if x is not None}
    if labels is not None or positions is not None:
        raise InputError("A batch of named tensors comes alone. Give the step's number as index=N.")
    return tokens
