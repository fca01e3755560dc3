"""Clip and update a rank's shards, without waiting for the device.

AdamW is from Loshchilov and Hutter (2019, arXiv:1711.05101). It and SGD run as torch's fused kernels.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from hyperlaunch.config.job import OptimizerSpec
from hyperlaunch.engine.engine import Engine, StepResult
from hyperlaunch.optim.chunks import Chunk, Segment, chunks_of
from hyperlaunch.optim.footprint import weights_of
from hyperlaunch.optim.groups import Hyperparameters
from hyperlaunch.optim.moments import Moments, part_of
from hyperlaunch.optim.muon import Orthogonalizer
from hyperlaunch.run_folder.checkpoint.manifest import OPTIMIZER
from hyperlaunch.run_folder.checkpoint.read import Reader
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot


def clip_divisor(result: StepResult, max_grad_norm: float | None) -> Tensor | None:
    """1e-6 is clip_grad_norm_'s."""
    return (
        None if max_grad_norm is None else ((result.grad_norm.float() + 1e-6) / max_grad_norm).clamp_(min=1.0)
    )


class Optimizer:
    """`groups` comes from `assign_groups`. Without it, all parameters are treated alike."""

    def __init__(
        self, engine: Engine, spec: OptimizerSpec, groups: Mapping[str, Hyperparameters] | None = None
    ) -> None:
        config = spec.config
        self._engine, self._config, self._max_grad_norm = engine, config, spec.max_grad_norm
        self._shards = {
            name: shard.tensor.detach() for name, shard in engine.shards.items() if shard.trainable
        }
        default, target = Hyperparameters(1.0, config.weight_decay), engine.target
        self._settings = {name: (groups or {}).get(name, default) for name in self._shards}
        weights = weights_of(engine.layout, self._shards, config)
        chunks = chunks_of(weights, config, target.config.offload, target.device.type)
        self.moments = Moments(chunks, self._shards, target)
        counted = [x for chunk in chunks if chunk.rule == "adamw" for x in chunk.segments]
        self._counters = dict(
            zip(counted, torch.zeros(len(counted), device=target.device).unbind(), strict=True)
        )
        self._orthogonalize = Orthogonalizer(engine) if config.kind == "muon" else None

    def counters(self) -> dict[str, list[Tensor]]:
        """AdamW's count of the updates of each shard, which it keeps for each segment."""
        counters = defaultdict(list)
        for segment, counter in self._counters.items():
            counters[segment.name].append(counter)
        return counters

    def save_state(self, snapshot: Snapshot) -> None:
        saved = {name: x for name, x in self._engine.shards.items() if x.trainable and x.is_saved}
        for name, shard in saved.items():
            is_copy = not self.moments.gives_views(name)
            for kind, moment in self.moments.read(name).items():
                snapshot.tensors[f"{OPTIMIZER}{kind}/{name}"] = shard.slices(moment, True, is_copy)
        counters = {name: own[0] for name, own in self.counters().items() if name in saved}
        counts = torch.stack(list(counters.values())).long().tolist() if counters else []
        snapshot.note(num_updates=dict(zip(counters, counts, strict=True)))

    def restore_state(self, saved: Reader) -> None:
        """State that the checkpoint lacks stays zero. Only a change that the user allowed can cause that."""
        counters = self.counters()
        for name in self._shards:
            shard, moments = self._engine.shards[name], self.moments.read(name)
            for kind, tensor in moments.items():
                shard.load(saved, f"{OPTIMIZER}{kind}/{name}", tensor)
            self.moments.write(name, moments)
            for counter in counters.get(name, ()):
                counter.fill_(saved.progress.num_updates.get(name, 0))

    @torch.no_grad()
    def update(self, result: StepResult, lr: float) -> None:
        """Apply the gradients and free them. A loss or norm that is not finite changes nothing."""
        gradients = self._engine.take_gradients()
        for name in gradients:  # One at a time, since one that is transposed has to be copied.
            gradients[name] = gradients[name].contiguous()
        # The kernels divide each gradient by `grad_scale` as they read it.
        guards = {
            "grad_scale": clip_divisor(result, self._max_grad_norm),
            "found_inf": (result.loss + result.grad_norm.float()).isfinite().logical_not().float(),
        }
        for chunk, weights, moments in self.moments.in_turn(self._engine.index):
            alike: dict[Hyperparameters, dict[Segment, Tensor]] = defaultdict(dict)
            for segment, weight in zip(chunk.segments, weights, strict=True):
                if segment.name in gradients:
                    alike[self._settings[segment.name]][segment] = weight
            for settings, own in alike.items():
                tensors = [list(own.values()), [part_of(gradients[x.name], x) for x in own]]
                tensors += [[moment[x.in_chunk] for x in own] for moment in moments.values()]
                options = {"lr": lr * settings.lr_scale, "weight_decay": settings.weight_decay, **guards}
                self._apply(chunk, list(own), tensors, options)
                del tensors
        for name, update in self._orthogonalize(gradients) if self._orthogonalize else ():
            self._move(name, update, lr, guards["found_inf"])

    def _apply(
        self, chunk: Chunk, segments: list[Segment], tensors: list[Any], options: dict[str, Any]
    ) -> None:
        config = self._config
        if chunk.rule == "adamw":
            options |= {"beta1": config.betas[0], "beta2": config.betas[1], "eps": config.eps}
            options |= {"fused": True, "amsgrad": False, "maximize": False}
            arguments: list[Any] = [*tensors, [], [self._counters[x] for x in segments]]
            adamw(*arguments, **options)
        elif chunk.rule == "sgd":
            options |= {"momentum": config.momentum, "dampening": 0.0, "nesterov": False, "maximize": False}
            options |= {"fused": True}
            arguments = tensors if config.momentum else [*tensors, [None] * len(segments)]
            sgd(*arguments, **options)
        else:  # Each gradient becomes Nesterov's momentum, which is then orthogonalized.
            is_skipped = options["found_inf"] > 0
            for _, gradient, momentum in zip(*tensors, strict=True):
                if options["grad_scale"] is not None:
                    gradient.div_(options["grad_scale"])
                torch.where(is_skipped, momentum, gradient, out=gradient)
                gradient.lerp_(momentum.lerp_(gradient, 1 - config.muon_momentum), config.muon_momentum)

    def _move(self, name: str, update: Tensor, lr: float, found_inf: Any) -> None:
        settings, shard = self._settings[name], self._shards[name]
        link = self.moments.link if self._engine.target.config.offload.weights else None
        weight, rate = (
            link.to_device([shard])()[0] if link else shard,
            (1 - found_inf) * (lr * settings.lr_scale),
        )
        if settings.weight_decay:
            weight.mul_(1 - rate * settings.weight_decay)
        weight.addcmul_(update, rate, value=-1)
        if link:
            link.to_host([weight], [shard])()
