"""Capture a model's step, run the passes on it, and run the result."""

import logging
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.engine import Engine, TrimmedBatch
from hyperlaunch.engine.graph import programs
from hyperlaunch.engine.graph.feeds import check_batch
from hyperlaunch.engine.graph.runner import Runner
from hyperlaunch.engine.graph.tower import TowerRunner
from hyperlaunch.engine.hardware import hardware_of
from hyperlaunch.engine.shards import WeightSource, allocate
from hyperlaunch.engine.totals import Totals
from hyperlaunch.engine.trimming import Longest, Part, Trimmer, TypicalSteps
from hyperlaunch.errors import InputError
from hyperlaunch.graph.capture.findings import generator_draws
from hyperlaunch.graph.ir.garbage_collection import without_collection
from hyperlaunch.graph.ir.step import PLACES, CompileSpec, StepGraph
from hyperlaunch.graph.lowering.recurrent.costs import describe_scans
from hyperlaunch.models.vision.tower import Tower
from hyperlaunch.objectives.next_token import NEXT_TOKEN
from hyperlaunch.objectives.terms import IS_SAMPLE, Batch, Objective
from hyperlaunch.passes.base import PassReport
from hyperlaunch.passes.cache import run_or_load
from hyperlaunch.passes.forward.place_stages import PlaceStages
from hyperlaunch.passes.order import PassPipeline

log = logging.getLogger(__name__)


class GraphEngine(Engine):
    def __init__(
        self,
        graph: StepGraph,
        lower: programs.Lower,
        world: World,
        fill: WeightSource,
        seed: int,
        longest: Longest | None = None,
    ) -> None:
        """`lower` gives the same model's other programs. Rows are cut only if their `longest` is given."""
        own, whole = graph.target.batch, graph.target.batch.uncut
        inputs, tower = graph.objective.inputs(whole), graph.objective.tower
        super().__init__(graph, inputs, allocate(graph, world.rank, fill), world)
        self.graph, self.flops = graph, graph.flops * whole.seq_len / own.seq_len
        self._tower = None
        if isinstance(tower, Tower):
            self._tower = TowerRunner(tower, replace(graph, target=self.target), self.shards, world, seed)
        self._resident = self._tower.resident if self._tower else {}
        self.runner = Runner(graph, self.shards, world, seed, self.loss_scale, self._resident)
        self._lower, self._seed, self._longest = lower, seed, longest
        self._evaluator = None if self.target.training else self.runner
        self._trimmers: dict[bool, Trimmer] = {}

    @classmethod
    def build(
        cls,
        model: nn.Module,
        config: PassConfig,
        batch: BatchShape,
        world: World,
        *,
        fill: WeightSource,
        objective: Objective = NEXT_TOKEN,
        parallel_plan: Mapping[str, str] | None = None,
        hardware: Hardware | None = None,
        seed: int = 0,
        on_pass: Callable[[PassReport], None] = lambda _: None,
        warn: Callable[[str], None] = warnings.warn,
        dump_dir: Path | None = None,
        search_path: Sequence[str | Path] = (),
        without: Collection[str] = (),
        uses_cache: bool = False,
        training: bool = True,
        budgets: tuple[float, ...] = (),
        longest: Longest | None = None,
    ) -> Self:
        """`hardware` gives the rates that bucketing and overlap work from; by default, those of this device.

        `without` names passes to leave out, also ones that `passes.disable` does not take. An engine that is
        not for `training` only evaluates. `warn` is told what the model does that the step does not honour.
        `budgets` are those of a choice by memory, which keeps the least without them. With `longest`, the
        engine takes only batches that its `trimmer` has arranged.
        """
        if config.inductor.cuda_graphs and world.device.type != "cuda":
            raise InputError("inductor.cuda_graphs=true needs GPUs, and this run is on CPUs. Use false.")
        target = CompileSpec.of(config, batch, world.size, hardware_of(world, hardware), world.device)
        target = replace(target, budgets=budgets, training=training)
        longest = longest if programs.may_cut_rows(model, objective, config) else None
        pipeline = partial(
            PassPipeline.from_config, config, parallel_plan, search_path=search_path, fill=fill
        )

        @without_collection()
        def lower(target: CompileSpec, is_first: bool = False) -> StepGraph:
            passes = pipeline()
            passes.passes = [each for each in passes.passes if each.name not in without]
            report = on_pass if is_first else lambda _: None
            if target.batch.cut_from and target.mesh.pp > 1 and not target.cuts:
                target = replace(target, cuts=_cuts_of_the_plan(passes, model, target, objective))
            graph, findings, captured = passes.capture(model, target, objective)
            report(captured)
            programs.refuse_to_cut_what_is_seen(graph)
            graph.gather, graph.rank = world.gather, world.rank
            if uses_cache and dump_dir is None:
                run_or_load(passes, graph, report)
            else:
                passes.run(graph, report, dump_dir if is_first and world.rank == 0 else None)
            if is_first:
                for message in (*findings.ignored, *findings.layout_dependent, *generator_draws(graph)):
                    warn(message)
            return graph

        length = longest and (longest.training if training else longest.evaluation)
        graph = programs.lower_for_longest(partial(lower, is_first=True), target, length)
        if scans := describe_scans(graph):
            log.info(scans)
        engine = cls(graph, lower, world, fill, seed, longest)
        if (runner := engine.runner).num_regions:
            reused = runner.num_regions - runner.num_compiled
            effect = f"{runner.num_regions} regions: {runner.num_compiled} compiled here, {reused} reused"
            on_pass(PassReport("compile", runner.compile_s, effect))
        return engine

    def trimmer(self, steps: TypicalSteps = (), num_steps: int = 0, training: bool = True) -> Trimmer:
        runner = self._runner(training)
        trimmer = programs.trimmer_for(runner.graph, self.world.rank)
        if not steps or self._longest is None:
            return trimmer
        if training not in self._trimmers:  # Each evaluation has the same steps.
            self._trimmers[training], others = programs.lower_others(
                self._lower, runner.graph, trimmer, steps, num_steps
            )
            for graph in others:
                runner.add(graph)
        return self._trimmers[training]

    def _forward_and_backward(self, batch: Batch) -> tuple[Totals, Tensor, dict[str, Tensor]]:
        tower = self._tower
        vector, gradients = self._run(self.runner, batch, self.index)
        squares = vector[0]
        if tower is not None:
            of_tower, more = tower.backward(self.index, self.loss_scale.value if self.loss_scale else None)
            gradients, squares = gradients | of_tower, squares + more
        return Totals.of(self.graph, vector[1:]), squares, gradients

    def look_ahead(self, batch: Batch) -> None:
        if self._tower is not None:
            self._tower.look_ahead(batch)

    def load_weights(self, fill: WeightSource) -> None:
        super().load_weights(fill)
        if self._tower is not None:
            self._tower.reload()

    def measure(self, batch: Batch) -> Totals:
        runner = self._runner(training=False)
        return Totals.of(runner.graph, self._run(runner, batch, None)[0][1:])

    def _run(self, runner: Runner, batch: Batch, index: int | None) -> tuple[Tensor, dict[str, Tensor]]:
        """`index` is None in an evaluation."""
        places = self.places_of(batch)
        if isinstance(batch, TrimmedBatch):
            parts = batch.arrangement.parts
        else:
            assert self._longest is None, "the programs may be too short for these rows"
            check_batch(batch, self.inputs, len(self.rows), self.target.batch.packed)
            parts = (Part(programs.shape_of(self.graph), self.target.num_micro_batches),)
        device = next(iter(batch.values())).device
        batch = {IS_SAMPLE: torch.ones(len(places), dtype=torch.bool, device=device), **batch}
        if self._tower is not None:
            batch = self._tower.forward(batch, places, index)
        return runner({**batch, PLACES: torch.tensor(places)}, parts, index or 0)

    def _runner(self, training: bool) -> Runner:
        """Evaluation's is made on first use."""
        if training:
            return self.runner
        if self._evaluator is None:
            target = replace(self.target, cuts=self.graph.cuts, training=False)
            graph = programs.lower_for_longest(
                self._lower, target, self._longest and self._longest.evaluation
            )
            self._evaluator = Runner(graph, self.shards, self.world, self._seed, None, self._resident)
        return self._evaluator


def _cuts_of_the_plan(
    passes: PassPipeline, model: nn.Module, target: CompileSpec, objective: Objective
) -> tuple[int, ...]:
    """Shorter rows might balance the stages otherwise, and give one more weights than `plan` has counted."""
    step = passes.capture(model, replace(target, batch=target.batch.uncut), objective)[0]
    passes.run(step, part=slice([each.name for each in passes.passes].index(PlaceStages.name) + 1))
    return step.cuts
