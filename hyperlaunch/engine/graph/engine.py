"""Capture a model's step, run the passes on it, and run the result."""

import logging
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

from torch import Tensor, nn

from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.engine import Engine
from hyperlaunch.engine.graph.runner import Runner
from hyperlaunch.engine.graph.tower import TowerRunner
from hyperlaunch.engine.hardware import hardware_of
from hyperlaunch.engine.shards import WeightSource, allocate
from hyperlaunch.engine.totals import Totals
from hyperlaunch.errors import InputError
from hyperlaunch.graph.capture.findings import generator_draws
from hyperlaunch.graph.ir.garbage_collection import without_collection
from hyperlaunch.graph.ir.step import CompileSpec, StepGraph
from hyperlaunch.graph.lowering.recurrent.costs import describe_scans
from hyperlaunch.models.vision.tower import Tower
from hyperlaunch.objectives.next_token import NEXT_TOKEN
from hyperlaunch.objectives.terms import Batch, Objective
from hyperlaunch.passes.base import PassReport
from hyperlaunch.passes.cache import run_or_load
from hyperlaunch.passes.order import PassPipeline

log = logging.getLogger(__name__)


class GraphEngine(Engine):
    def __init__(
        self,
        graph: StepGraph,
        eval_graph: Callable[[], StepGraph],
        world: World,
        fill: WeightSource,
        seed: int,
    ) -> None:
        inputs, tower = graph.objective.inputs(graph.target.batch), graph.objective.tower
        super().__init__(graph, inputs, allocate(graph, world.rank, fill), world)
        self.graph, self.flops = graph, graph.flops
        self._tower = (
            TowerRunner(tower, graph, self.shards, world, seed) if isinstance(tower, Tower) else None
        )
        self._resident = self._tower.resident if self._tower else {}
        self.runner = Runner(graph, self.shards, world, seed, self.loss_scale, self._resident)
        self._eval_graph, self._seed = eval_graph, seed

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
    ) -> Self:
        """`hardware` gives the rates that bucketing and overlap work from; by default, those of this device.

        `without` names passes to leave out, also ones that `passes.disable` does not take. An engine that is
        not for `training` only evaluates. `warn` is told what the model does that the step does not honour.
        `budgets` are those of a choice by memory, which keeps the least without them.
        """
        if config.inductor.cuda_graphs and world.device.type != "cuda":
            raise InputError("inductor.cuda_graphs=true needs GPUs, and this run is on CPUs. Use false.")
        target = CompileSpec.of(config, batch, world.size, hardware_of(world, hardware), world.device)
        target = replace(target, budgets=budgets)

        @without_collection()
        def lower(target: CompileSpec, report: Callable[[PassReport], None], dump: Path | None) -> StepGraph:
            pipeline = PassPipeline.from_config(config, parallel_plan, search_path=search_path, fill=fill)
            pipeline.passes = [each for each in pipeline.passes if each.name not in without]
            graph, findings, captured = pipeline.capture(model, target, objective)
            report(captured)
            graph.gather, graph.rank = world.gather, world.rank
            if uses_cache and dump_dir is None:
                run_or_load(pipeline, graph, report)
            else:
                pipeline.run(graph, report, dump)
            if target.training == training:
                for message in (*findings.ignored, *findings.layout_dependent, *generator_draws(graph)):
                    warn(message)
            return graph

        def for_evaluation() -> StepGraph:
            return lower(replace(target, cuts=graph.cuts, training=False), lambda _: None, None)

        graph = lower(replace(target, training=training), on_pass, dump_dir if world.rank == 0 else None)
        if scans := describe_scans(graph):
            log.info(scans)
        engine = cls(graph, for_evaluation, world, fill, seed)
        if (runner := engine.runner).num_regions:
            reused = runner.num_regions - runner.num_compiled
            effect = f"{runner.num_regions} regions: {runner.num_compiled} compiled here, {reused} reused"
            on_pass(PassReport("compile", runner.compile_s, effect))
        return engine

    def _forward_and_backward(self, batch: Batch) -> tuple[Totals, Tensor, dict[str, Tensor]]:
        tower = self._tower
        vector, gradients = self.runner(tower.forward(batch, self.index) if tower else batch, self.index)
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
        vector, _ = self._evaluator(self._tower.forward(batch, None) if self._tower else batch, 0)
        return Totals.of(self._evaluator.graph, vector[1:])

    @cached_property
    def _evaluator(self) -> Runner:
        if not self.target.training:
            return self.runner
        return Runner(self._eval_graph(), self.shards, self.world, self._seed, resident=self._resident)
