"""The moments of a rank's shards, chunk by chunk: on the device or on the host, and in any format."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from hyperlaunch.distributed.device import synchronize
from hyperlaunch.distributed.host_link import HostLink, pinned_zeros
from hyperlaunch.distributed.transport.base import Wait
from hyperlaunch.graph.ir.step import CompileSpec
from hyperlaunch.optim import formats
from hyperlaunch.optim.chunks import SQUARES, Chunk, Segment

Stored = dict[str, list[Tensor]]  # for each moment, the parts of its format


def part_of(shard: Tensor, segment: Segment) -> Tensor:
    return shard.view(-1)[segment.start : segment.stop]


def compiles_formats(target: CompileSpec) -> bool:
    """On a CPU a chunk fits the cache, so passing over it often costs little."""
    return target.hardware.device == "cuda" and target.config.has_regions


class Moments:
    """They exist from the start, since a checkpoint is loaded into them before the first step."""

    def __init__(self, chunks: list[Chunk], shards: Mapping[str, Tensor], target: CompileSpec) -> None:
        offload, device = target.config.offload, target.device
        self._compiles = compiles_formats(target)
        self._chunks, self._shards, self._offload, self._device = chunks, shards, offload, device
        self.link = HostLink(device) if offload.optimizer or offload.weights else None
        self._stored = [{name: self._zeros(chunk, name) for name in chunk.moments} for chunk in chunks]
        self._places: dict[str, list[tuple[Stored, Segment]]] = {name: [] for name in shards}
        for chunk, stored in zip(chunks, self._stored, strict=True):
            for segment in chunk.segments:
                self._places[segment.name].append((stored, segment))

    def in_turn(self, step: int) -> Iterator[tuple[Chunk, list[Tensor], dict[str, Tensor]]]:
        """Each chunk with its segments' weights and its moments, in fp32 and on the device, to be updated.

        Meanwhile the next chunk comes from the host, and the last one goes back.
        """
        arriving, leaving = self._fetch(0), None
        threshold = torch.full((), formats.threshold_of(step), dtype=torch.float64, device=self._device)
        for index, chunk in enumerate(self._chunks):
            is_compiled = self._compiles and chunk.state_dtype != "fp32"
            decode, encode = formats.compiled() if is_compiled else (formats.decode, formats.encode)
            on_host, fetched = self._on_host(index), list(arriving())
            arriving, rest = self._fetch(index + 1), iter(fetched)
            weights, stored = [part_of(self._shards[x.name], x) for x in chunk.segments], self._stored[index]
            if self._fetches_weights(chunk):
                weights = [next(rest) for _ in weights]
            if self._offload.optimizer:
                stored = {name: [next(rest) for _ in parts] for name, parts in stored.items()}
            moments = {name: decode(parts) for name, parts in stored.items()}
            yield chunk, weights, moments
            for name, parts in stored.items():
                encode(moments.pop(name), parts, threshold)
            if leaving:
                leaving()
            leaving = self.link and self.link.to_host(fetched, on_host)
        if leaving:
            leaving()

    def gives_views(self, name: str) -> bool:
        """Whether a shard's moments are stored in fp32, and in one piece."""
        places = self._places[name]
        return len(places) == 1 and all(parts[0].dtype == torch.float32 for parts in places[0][0].values())

    def read(self, name: str) -> dict[str, Tensor]:
        """A shard's moments in fp32: views, or else copies on the host."""
        if self.link:
            synchronize(self._device)
        places, moments = self._places[name], {}
        for kind in places[0][0] if places else ():
            parts = [_cut(stored[kind], segment) for stored, segment in places]
            if self.gives_views(name):
                flat = parts[0][0]
            else:
                flat = torch.cat([formats.decode(each).cpu() for each in parts])
            moments[kind] = flat.view(self._shards[name].shape)
        return moments

    def write(self, name: str, moments: Mapping[str, Tensor]) -> None:
        for stored, segment in self._places[name]:
            for kind, moment in moments.items():
                parts = _cut(stored[kind], segment)
                formats.encode(
                    part_of(moment, segment).to(parts[0].device), parts, torch.tensor(formats.NEAREST)
                )

    def on_device(self) -> list[Tensor]:
        return (
            []
            if self._offload.optimizer
            else [x for each in self._stored for parts in each.values() for x in parts]
        )

    def _zeros(self, chunk: Chunk, name: str) -> list[Tensor]:
        parts = formats.parts_of(chunk.state_dtype, chunk.size, name == SQUARES)
        if self._offload.optimizer:
            return [pinned_zeros([size], dtype, self._device) for size, dtype in parts]
        return [torch.zeros(size, dtype=dtype, device=self._device) for size, dtype in parts]

    def _fetches_weights(self, chunk: Chunk) -> bool:
        """Muon needs its weights only later, once it has orthogonalized."""
        return self._offload.weights and chunk.rule != "muon"

    def _on_host(self, index: int) -> list[Tensor]:
        segments = self._chunks[index].segments if self._fetches_weights(self._chunks[index]) else []
        stored = self._stored[index].values() if self._offload.optimizer else ()
        return [
            *(part_of(self._shards[x.name], x) for x in segments),
            *(x for parts in stored for x in parts),
        ]

    def _fetch(self, index: int) -> Wait:
        return self.link.to_device(self._on_host(index)) if self.link and index < len(self._chunks) else list


def _cut(parts: Sequence[Tensor], segment: Segment) -> list[Tensor]:
    own = segment.in_chunk
    return [parts[0][own], *(x[own.start // formats.BLOCK : own.stop // formats.BLOCK] for x in parts[1:])]
