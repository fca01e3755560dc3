"""From a job's engine and its model to what runs the steps."""

import logging
from collections.abc import Callable
from pathlib import Path

from hyperlaunch.config.job import EngineSpec
from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.eager.engine import EagerEngine
from hyperlaunch.engine.engine import Engine
from hyperlaunch.engine.graph.engine import GraphEngine
from hyperlaunch.engine.hardware import hardware_of, stated_hardware
from hyperlaunch.engine.trimming import Longest
from hyperlaunch.graph.ir.step import CompileSpec
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.passes.base import PassReport

log = logging.getLogger(__name__)


def build_engine(
    spec: EngineSpec,
    model: BuiltModel,
    batch: BatchShape,
    world: World,
    *,
    training: bool = True,
    budgets: tuple[float, ...] = (),
    longest: Longest | None = None,
    dump_dir: Path | None = None,
    after_capture: Callable[[], None] = lambda: None,
) -> Engine:
    """The eager engine takes the model's module over. `GraphEngine.build` explains the keywords."""
    hardware = stated_hardware(spec.hardware, world)
    if spec.is_eager:
        target = CompileSpec.of(spec.passes, batch, world.size, hardware_of(world, hardware), world.device)
        return EagerEngine(model.module, model.objective, target, world, model.fill, spec.seed)

    def report(done: PassReport) -> None:
        if done.name == "capture":
            after_capture()
        log.debug(f"pass {done.name:<22}{done.seconds:6.2f} s  {done.effect}")

    return GraphEngine.build(
        model.module,
        spec.passes,
        batch,
        world,
        fill=model.fill,
        objective=model.objective,
        parallel_plan=model.parallel_plan,
        hardware=hardware,
        seed=spec.seed,
        on_pass=report,
        warn=log.info,
        dump_dir=dump_dir,
        search_path=spec.search_path,
        uses_cache=True,
        training=training,
        budgets=budgets,
        longest=longest,
    )
