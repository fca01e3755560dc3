"""Step graphs made ready to run on this rank: from a batch to its totals and gradients."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hyperlaunch.compat import divide_each
from hyperlaunch.distributed.cuda_graph import CudaGraphed
from hyperlaunch.distributed.device import sum_of_squares, upload
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.graph.executor import Executor
from hyperlaunch.engine.graph.feeds import Feeds
from hyperlaunch.engine.graph.programs import shape_of
from hyperlaunch.engine.graph.regions import compile_regions
from hyperlaunch.engine.loss_scale import LossScale
from hyperlaunch.engine.shards import LocalShard
from hyperlaunch.engine.totals import as_vector
from hyperlaunch.engine.trimming import Part, Shape
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.effects import Effect, effect, op_name
from hyperlaunch.graph.ir.program import TOTALS, exchanges, size_of_totals, tied_sums
from hyperlaunch.graph.ir.regions import regions_of
from hyperlaunch.graph.ir.step import LOSS_SCALE, StepGraph, where
from hyperlaunch.objectives.terms import Batch
from hyperlaunch.user_code.generators import GENERATORS, seed_of

TotalsAndGradients = tuple[Tensor, dict[str, Tensor]]


class _Call(NamedTuple):
    """A program, and the rows that it runs."""

    shape: Shape
    rows: slice
    packed: Tensor
    on_host: Batch | None = None


class Runner:
    """It begins with one program. Those that are added run on the same shards."""

    def __init__(
        self,
        step: StepGraph,
        shards: Mapping[str, LocalShard],
        world: World,
        seed: int,
        loss_scale: LossScale | None = None,
        resident: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`resident` has the feeds that are in no batch, and stay on the device."""
        mesh, transport = step.target.mesh, world.transport
        self.graph, self._shards, self._world, self._seed = step, shards, world, seed
        stage = mesh.index(world.rank, ["pp"])
        random = [node for node in step.nodes() if effect(node) is Effect.RANDOM]
        self._draws = bool(random)
        self.loss_scale = loss_scale
        self._graphed: CudaGraphed[TotalsAndGradients] | None = None
        if step.target.config.inductor.cuda_graphs and step.target.training:
            if random:
                raise InputError(
                    f"{where(random[0])}: {op_name(random[0])} draws numbers that a replayed graph could not "
                    "repeat on resume. Use inductor.cuda_graphs=false."
                )
            rows = slice(0, len(step.target.batch.rows(mesh, world.rank)))
            self._graphed = CudaGraphed(lambda packed: self._step([_Call(shape_of(step), rows, packed)]))
        self._resident, self._programs = resident, dict[Shape, tuple[Feeds, Executor]]()
        self.num_regions, self.num_compiled, self.compile_s = 0, 0, 0.0
        self.add(step)
        self._tied = [
            (
                names,
                transport.collective(
                    mesh, collective, [shards[name].tensor for name in names], [True] * len(names)
                ),
            )
            for collective, names in tied_sums(step).items()
            if stage in collective.stages
        ]
        totals = torch.empty(size_of_totals(step), dtype=torch.float64)
        self._sum_totals = transport.collective(mesh, TOTALS, [totals], [True])
        self._counts_tokens = (
            stage == 0 and mesh.index(world.rank, mesh.replicated_axes(mesh.batch_axes)) == 0
        )

    def add(self, step: StepGraph) -> None:
        """Collective."""
        mesh, world = step.target.mesh, self._world
        started, regions = (
            time.perf_counter(),
            regions_of(step.graphs[mesh.index(world.rank, ["pp"]) :: mesh.pp]),
        )
        functions, num_compiled = compile_regions(regions, world.device)
        self.num_regions += len(regions)
        self.num_compiled += num_compiled
        self.compile_s += time.perf_counter() - started
        world.gather(None)  # a rank that compiles for long must not time out the others' first collective

        world.transport.connect(mesh, *exchanges(step), step.target.config.fsdp.symmetric_memory)
        executor = Executor(step, world.rank, self._shards, world.transport, functions)
        self._programs[shape_of(step)] = Feeds(step, self._seed, self._resident), executor

    @torch.no_grad()
    def __call__(self, batch: Batch, parts: Sequence[Part], index: int) -> TotalsAndGradients:
        """The `TOTALS` of all ranks, and this rank's gradients. The `parts` take the rows in turn."""
        device, calls, first = self._world.device, [], 0
        if self.graph.target.batch.packed and "positions" in batch:
            # The host counts the documents, and sizes attention's grid by them.
            batch = {**batch, "positions": batch["positions"].cpu()}
        for part in parts:
            feeds, rows = self._programs[part.shape][0], slice(first, first + part.num_rows)
            packed = upload(feeds.pack(batch, rows, index), device)
            calls.append(_Call(part.shape, rows, packed, feeds.on_host(batch, rows)))
            first = rows.stop
        if not self._draws:
            return self._graphed(calls[0].packed) if self._graphed else self._step(calls)
        # The caller's generators stay as they were: its ranks may be drawing one global batch from them.
        with GENERATORS, torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed_of(self._seed, index, self._world.rank))
            return self._step(calls)

    def _step(self, calls: Sequence[_Call]) -> TotalsAndGradients:
        losses: dict[str, list[Tensor]] = {}
        gradients: dict[str, Tensor] = {}
        for shape, rows, packed, on_host in calls:
            of_program, executor = self._programs[shape]
            feeds = of_program.unpack(packed, rows, on_host)
            if self.loss_scale is not None:
                feeds = [feed | {LOSS_SCALE: self.loss_scale.value} for feed in feeds]
            executor.run(feeds, losses, gradients)
        for names, start in self._tied:
            own = [
                gradients[name]
                if name in gradients
                else torch.zeros_like(self._shards[name].tensor, device=packed.device)
                for name in names
            ]
            gradients.update(zip(names, start(own)(), strict=True))
        if self.loss_scale is not None and gradients and not self.graph.target.unscales_in_the_graph:
            divide_each(list(gradients.values()), self.loss_scale.value)
        owned = [gradient for name, gradient in gradients.items() if self._shards[name].owner]
        counts = [feeds[0][f"count of {name}"] for name in self.graph.counts if self._counts_tokens]
        totals = as_vector(self.graph, sum_of_squares(owned, packed.device), losses, counts)
        return (self._sum_totals([totals])()[0] if self._world.size > 1 else totals), gradients
