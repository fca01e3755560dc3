"""What the trainer, the optimizer and a task may ask of whatever runs the model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from hyperlaunch.distributed.device import synchronize
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.balance import update_biases
from hyperlaunch.engine.loss_scale import LossScale
from hyperlaunch.engine.optimizer_guard import guard
from hyperlaunch.engine.shards import LocalShard, WeightSource
from hyperlaunch.engine.totals import Totals
from hyperlaunch.engine.trimming import Arrangement, Trimmer, TypicalSteps
from hyperlaunch.graph.ir.step import PRECISIONS, ModelLayout
from hyperlaunch.nn.slices import slices
from hyperlaunch.objectives.terms import Batch, Row
from hyperlaunch.run_folder.checkpoint.read import Reader
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot


@dataclass(frozen=True)
class StepResult:
    """Scalars on the device, the same on every rank. Reading one waits for the step."""

    loss: Tensor
    grad_norm: Tensor
    num_tokens: Tensor
    terms: Mapping[str, Tensor] = field(default_factory=dict)  # the objective's, each without its weight
    loss_scale: Tensor | None = None  # in fp16, the one that this step ran with
    real_share: float = 1.0  # of the global batch's tokens, without the padding that the data knows of
    figures: Mapping[str, float] = field(default_factory=dict)  # the task's own, such as the mean reward


class TrimmedBatch(dict[str, Tensor]):
    """A rank's rows as a `Trimmer` has arranged them. They still have their padding."""

    def __init__(self, tensors: Batch, arrangement: Arrangement) -> None:
        super().__init__(tensors)
        self.arrangement = arrangement


class Engine(ABC):
    """A step, an evaluation, and this rank's shards. Both calls are collective."""

    flops = 0.0
    """Of the plain model's forward and backward over a global batch without padding, if that is known."""

    def __init__(
        self, layout: ModelLayout, inputs: Mapping[str, Row], shards: dict[str, LocalShard], world: World
    ) -> None:
        self.layout, self.inputs, self.shards, self.world = layout, inputs, shards, world
        self.target = replace(layout.target, batch=layout.target.batch.uncut)
        self.mesh, self.dtype = self.target.mesh, self.target.dtype
        self.rows = self.target.batch.rows(self.mesh, world.rank)
        self.num_parameters = layout.num_parameters
        self.loss_scale = LossScale(world.device) if self.target.scales_loss else None
        self.index = 0  # of the last step
        self._gradients_apart: dict[str, Tensor] = {}

    @abstractmethod
    def trimmer(self, steps: TypicalSteps = (), num_steps: int = 0, training: bool = True) -> Trimmer:
        """Get ready for `num_steps` such steps, and say how to arrange their rows. Collective."""

    @abstractmethod
    def measure(self, batch: Batch) -> Totals:
        """The objective's sums over all ranks, in eval mode. `batch` is trimmed, or this rank's `rows`."""

    @abstractmethod
    def _forward_and_backward(self, batch: Batch) -> tuple[Totals, Tensor, dict[str, Tensor]]:
        """The sums and the gradient's squared norm over all ranks, and the gradients of these shards."""

    def look_ahead(self, batch: Batch) -> None:  # noqa: B027
        """Begin to read the pictures of a batch that will come. It is called from another thread."""

    def places_of(self, batch: Batch) -> list[int]:
        """Where each of its rows stands in the global batch. That of mere padding does not matter."""
        places = batch.arrangement.places if isinstance(batch, TrimmedBatch) else self.rows
        return [place or 0 for place in places]

    def step(self, batch: Batch, index: int) -> StepResult:
        """Set each shard's gradient. Random numbers follow from `index`."""
        self.index = index
        self.take_gradients()
        totals, squared_norm, gradients = self._forward_and_backward(batch)
        self.set_gradients(gradients)
        loss, norm = totals.loss().float(), squared_norm.sqrt().float()
        if totals.loads and (rate := self.target.config.moe.bias_rate):
            update_biases(self.shards, totals, rate, (loss + norm).isfinite())
        result = StepResult(loss, norm, totals.num_tokens.long(), totals.means())
        if isinstance(batch, TrimmedBatch):
            num_real, shape = sum(batch.arrangement.lengths), self.target.batch
            result = replace(result, real_share=num_real / shape.global_batch_size / shape.seq_len)
        if self.loss_scale is None:
            return result
        # Clipping by a norm of NaN would spoil even gradients of zero.
        norm, scale = norm.nan_to_num(math.inf, math.inf), self.loss_scale.value.clone()
        self.loss_scale.update(loss, norm)
        return replace(result, grad_norm=norm, loss_scale=scale)

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """This rank's trainable shards in fp32, under the plain model's names, for an optimizer.

        One that does not treat each element alone is refused at its first step, unless every rank has the
        whole model.
        """
        shards = [shard for shard in self.shards.values() if shard.trainable]
        guard((shard.tensor for shard in shards if shard.tensor.shape != shard.shape), is_split=True)
        if self.mesh.pp > 1:
            guard((shard.tensor for shard in shards if shard.tensor.shape == shard.shape), is_split=False)
        return [(shard.name, shard.tensor) for shard in shards]

    def set_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """A weight on the host cannot have a `.grad` on the device, so those are kept apart."""
        if self.target.config.offload.weights:
            self._gradients_apart = dict(gradients)
            return
        for name, gradient in gradients.items():
            self.shards[name].tensor.grad = gradient

    def take_gradients(self) -> dict[str, Tensor]:
        """The shards' gradients, which the engine then holds no longer."""
        gradients, self._gradients_apart = self._held_gradients(), {}
        for name in gradients:
            self.shards[name].tensor.grad = None
        return gradients

    def load_weights(self, fill: WeightSource) -> None:
        for name, shard in self.shards.items():
            if shard.persistent:
                shard.fill(fill, name, shard.tensor)

    def save_weights(self, snapshot: Snapshot) -> None:
        synchronize(self.world.device)  # An update may still be on its way to the host.
        for name, shard in self.shards.items():
            if shard.is_saved and name not in snapshot.left_out:
                is_copy = shard.packing is not None
                snapshot.tensors[name] = shard.slices(shard.tensor, shard.trainable, is_copy)

    def save_state(self, snapshot: Snapshot) -> None:
        self.save_weights(snapshot)
        scale = self.loss_scale.to_plain() if self.loss_scale else None
        snapshot.note(precision=PRECISIONS[self.dtype], loss_scale=scale)

    def restore_state(self, saved: Reader) -> None:
        """All but the weights."""
        if self.loss_scale is not None:
            self.loss_scale.restore(saved.progress.loss_scale)

    def state_dict(self) -> dict[str, Tensor]:
        """The whole model on the CPU of every rank, under the plain model's names. Collective."""
        saved = [name for name, spec in self.layout.state.items() if spec.persistent]
        whole = {name: self.whole(name) for name in saved}
        tied = {
            f"{path}.{attribute}".lstrip("."): whole[name]
            for path, owned in self.layout.modules.items()
            for attribute, name in owned.items()
            if name in whole
        }
        return {**whole, **tied}

    def whole(self, name: str) -> Tensor:
        """One parameter or buffer, on the CPU of every rank. Collective."""
        return self._joined(name, self.shards[name].tensor if name in self.shards else None)

    def gradients(self) -> Mapping[str, Tensor]:
        """The last step's whole gradients on the CPU of every rank. Collective."""
        own = self._held_gradients()
        present = {name for names in self.world.gather(list(own)) for name in names}
        return {name: self._joined(name, own.get(name)) for name in self.layout.state if name in present}

    def _held_gradients(self) -> dict[str, Tensor]:
        own = {name: shard.tensor.grad for name, shard in self.shards.items()}
        return self._gradients_apart or {name: x for name, x in own.items() if x is not None}

    def _joined(self, name: str, local: Tensor | None) -> Tensor:
        spec, shard = self.layout.state[name], self.shards.get(name)
        whole = torch.zeros(spec.shape, dtype=spec.dtype)
        if shard is not None and shard.owner and local is not None:
            synchronize(self.world.device)  # An update may still be on its way to the host.
            for offsets, box in shard.boxes(local):
                whole[slices(offsets, box.shape)] = box.cpu()
        # Each byte has one owner, so adding bytes joins tensors of any type exactly.
        self.world.add_up(whole.view(-1).view(torch.uint8))
        return whole
