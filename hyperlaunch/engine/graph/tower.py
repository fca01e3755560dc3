"""Run a model's tower beside its captured step.

    pictures -> tower -> features -> the step -> gradient of the features -> tower, again -> its gradients

Ranks that work on the same rows, along pp, cp and tp, share out the pictures of those rows and add up the
features. Each picture goes through the tower alone. So there is no padding, its features do not depend on its
batch, and backward holds the activations of one picture.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyperlaunch.config.collectives import AllReduce
from hyperlaunch.data.cache import digest_of
from hyperlaunch.data.pictures.gallery import PICTURES, Picture, pictures_in
from hyperlaunch.data.pictures.processor import Outputs
from hyperlaunch.data.pictures.reader import Request
from hyperlaunch.distributed.device import device_name, upload
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.eager.calls import Recomputed, around_call
from hyperlaunch.engine.exchanges import Exchanges
from hyperlaunch.engine.graph.feature_cache import FeatureCache
from hyperlaunch.engine.graph.tower_weights import TowerWeights
from hyperlaunch.engine.shards import LocalShard
from hyperlaunch.errors import InputError
from hyperlaunch.graph.capture.model_layout import find_blocks
from hyperlaunch.graph.ir.step import StepGraph
from hyperlaunch.models.lora import adapters
from hyperlaunch.models.vision.tower import Tower, encode, without_padding
from hyperlaunch.objectives.pictures import (
    BLOCKS,
    MROPE,
    blocks_of,
    gradient_name,
    is_features,
    is_resident,
    mrope_of,
)
from hyperlaunch.objectives.terms import Batch
from hyperlaunch.user_code.generators import GENERATORS, seed_of
from hyperlaunch.version import __version__

PEER_AXES = ("pp", "cp", "tp")


class _Use(NamedTuple):
    """A picture in this rank's rows."""

    picture: Picture
    request: Request
    places: np.ndarray  # of its features, with the rows laid end to end


class TowerRunner:
    def __init__(
        self, tower: Tower, step: StepGraph, shards: Mapping[str, LocalShard], world: World, seed: int
    ) -> None:
        self._tower, self._target, self._world, self._seed = tower, step.target, world, seed
        self._inputs = step.inputs
        self._rows: Sequence[int] = step.target.batch.rows(step.target.mesh, world.rank)
        self._weights = TowerWeights(step, {x: shards[x] for x in shards if tower.holds(x)}, world)
        self._body = tower.with_tensors(self._weights.tensors)
        self._modes = {module: module.training for module in self._body.modules()}
        if self._weights.trained and step.target.config.recompute.policy != "none":
            for block in map(self._body.get_submodule, list(find_blocks(self._body))):
                around_call(block, Recomputed(block))
        self._exchanges = Exchanges(step, world)
        self._among_peers = AllReduce(self._exchanges.wide(PEER_AXES))
        self._exchanges.connect(self._among_peers)
        self.resident = {
            name: torch.zeros(len(self._rows), *row.shape, dtype=row.dtype, device=world.device)
            for name, row in step.inputs.items()
            if is_resident(name)
        }
        """The feeds that the step reads and writes in place. A CUDA graph needs them to stay put."""
        self._levels = list(filter(is_features, self.resident))
        self._cache = FeatureCache(0 if self._weights.trained else tower.cache_bytes)
        self._read_ahead: dict[Request, Tensor] = {}
        self._for_backward: list[tuple[_Use, Outputs]] = []
        self._name_features()

    def reload(self) -> None:
        """After the engine has been given other weights."""
        self._weights.refresh(list(self._weights.tensors))
        self._read_ahead.clear()
        self._name_features()

    def look_ahead(self, batch: Batch) -> None:
        """Begin to read what a coming `forward` will need. It may be called from another thread."""
        tower = self._tower
        for (picture, request, _), *_ in self._own_pictures(batch):
            if request in self._read_ahead or tower.reader.is_asked(request):
                continue
            shape = (tower.num_levels, picture.num_features, tower.width)
            if (kept := self._cache.read(picture.checksum, shape, self._target.dtype)) is not None:
                self._read_ahead[request] = kept
            else:
                tower.reader.ask(request)

    @torch.no_grad()
    def forward(self, batch: Batch, rows: Sequence[int], index: int | None) -> Batch:
        """Fill in the features, and give the step's other feeds.

        `rows` has each row's place in the global batch. `index` is None in an evaluation.
        """
        self._rows = rows
        self.look_ahead(batch)
        self._weights.refresh(self._weights.trained)
        for module, is_training in self._modes.items():
            module.training = is_training and index is not None
        for x in self.resident.values():
            x.zero_()
        self._for_backward = []
        for uses in self._own_pictures(batch):
            first = uses[0]
            if (features := self._read_ahead.pop(first.request, None)) is None:
                outputs = without_padding(self._tower.reader.get(first.request))
                features = self._encode(first, outputs, index or 0)
                if not self._weights.trained:
                    self._cache.write(first.picture.checksum, features)
                elif index is not None:
                    self._for_backward.append((first, outputs))
            features = upload(features, self._world.device)
            for use in uses:
                for name, level in zip(self._levels, features, strict=True):
                    self.resident[name].flatten(0, 1).index_copy_(0, self._places(use), level)
        self._add_up(self._levels)
        return self._feeds(batch)

    def backward(self, index: int, loss_scale: Tensor | None) -> tuple[dict[str, Tensor], Tensor | float]:
        """After the step: the gradients of the tower's shards, and their squared norm over all ranks."""
        if not (trained := self._weights.trained):
            return {}, 0.0
        names, parameters = (
            list(map(gradient_name, self._levels)),
            [self._weights.tensors[x] for x in trained],
        )
        self._add_up(names)
        sums: dict[str, Tensor] = {}
        while self._for_backward:
            use, outputs = self._for_backward.pop()
            places = self._places(use)
            gradient = torch.stack([self.resident[x].flatten(0, 1).index_select(0, places) for x in names])
            with torch.enable_grad():
                features = self._encode(use, outputs, index)
            if not features.requires_grad:  # Only weights train that the features do not depend on.
                continue
            found = torch.autograd.grad(features, parameters, gradient, allow_unused=True)
            for name, x in zip(trained, found, strict=True):
                if x is not None:
                    sums[name] = sums[name].add_(x) if name in sums else _dense_fp32(x)
        if loss_scale is not None:
            for total in sums.values():
                total.div_(loss_scale)
        return self._weights.reduced(sums)

    def _own_pictures(self, batch: Batch) -> list[list[_Use]]:
        """This rank's share among its peers. The uses in one list have the same features."""
        numbers, gallery = batch[PICTURES].cpu().numpy(), self._tower.reader.gallery
        alike: dict[object, list[_Use]] = defaultdict(list)
        for row, own in enumerate(numbers):
            for number, places in pictures_in(own):
                use = _Use(gallery[number], Request((number,)), row * numbers.shape[1] + places)
                alike[int(use.places[0]) if self._weights.trained else use.picture.checksum].append(use)
        mesh = self._target.mesh
        loads, shares = [0] * mesh.size(PEER_AXES), defaultdict(list)
        for uses in sorted(alike.values(), key=lambda uses: -len(uses[0].places)):
            peer = loads.index(min(loads))
            loads[peer] += len(uses[0].places)
            shares[peer].append(uses)
        return shares[mesh.index(self._world.rank, PEER_AXES)]

    def _encode(self, use: _Use, outputs: Outputs, index: int) -> Tensor:
        inputs = {name: upload(torch.from_numpy(x), self._world.device) for name, x in outputs.items()}
        inputs = {
            name: x.to(self._target.dtype) if x.is_floating_point() else x for name, x in inputs.items()
        }
        row, place = divmod(int(use.places[0]), self._target.batch.seq_len)
        with self._seeded(index, self._rows[row] * self._target.batch.seq_len + place):
            features = encode(self._body, inputs).to(self._target.dtype)
        if features.shape[1] != len(use.places):
            raise InputError(
                f"{use.picture.record}: the processor gives a picture {len(use.places)} tokens, and the "
                f"tower {features.shape[1]}. Check data.processor_args against the model's config."
            )
        return features

    @contextmanager
    def _seeded(self, index: int, place: int) -> Iterator[None]:
        """Dropout follows from the step and the place in the global batch, so backward gets it again."""
        device = self._world.device
        with GENERATORS, torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed_of(self._seed, index, f"picture at {place}"))
            yield

    def _places(self, use: _Use) -> Tensor:
        return upload(torch.from_numpy(use.places), self._world.device)

    def _add_up(self, names: list[str]) -> None:
        own = [self.resident[name] for name in names]
        for x, total in zip(own, self._exchanges.run(self._among_peers, own), strict=True):
            if total.data_ptr() != x.data_ptr():
                x.copy_(total)

    def _feeds(self, batch: Batch) -> Batch:
        feeds = dict(batch)
        numbers = feeds.pop(PICTURES).cpu().numpy()
        if BLOCKS in self._inputs:
            feeds[BLOCKS] = torch.from_numpy(blocks_of(numbers))
        if MROPE in self._inputs:
            positions = batch.get("positions", torch.arange(numbers.shape[1]).expand(numbers.shape))
            mrope = mrope_of(numbers, positions.cpu().numpy(), self._tower.reader.gallery)
            feeds[MROPE] = torch.from_numpy(mrope)
        return feeds

    def _name_features(self) -> None:
        if self._tower.cache_bytes and not self._weights.trained:
            device = self._world.device
            scales = [adapter.scale for adapter in adapters(self._body).values()]
            of_model = self._weights.checksum(), scales, self._tower.config.to_json_string()
            of_machine = (
                __version__,
                torch.__version__,
                device_name(device),
                device.type == "cpu" and torch.get_num_threads(),
            )
            self._cache.tower_key = digest_of(
                *of_model, self._tower.reader.gallery.spec.digest(), *of_machine
            )


def _dense_fp32(x: Tensor) -> Tensor:
    return x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
