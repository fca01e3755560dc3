"""From a run's config to its data and its compiled step, for training and for evaluation alike."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from hyperlaunch.checkpoint.manifest import Base
from hyperlaunch.checkpoint.provenance import Provenance
from hyperlaunch.checkpoint.read import Reader
from hyperlaunch.config.schema.hardware import Hardware, known_hardware
from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import load_run
from hyperlaunch.data.load import load_data
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.models.build import build_model
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.passes.base import PassReport
from hyperlaunch.plan.estimate import make_plan
from hyperlaunch.plan.machine import Machine, machine_of_ranks, runtime_bytes
from hyperlaunch.plan.text import kept_lines
from hyperlaunch.report.display import log
from hyperlaunch.report.summary import summary
from hyperlaunch.runtime.device import device_name
from hyperlaunch.runtime.state import Fill
from hyperlaunch.runtime.step import Step
from hyperlaunch.runtime.world import World
from hyperlaunch.train.agreement import check_same_data
from hyperlaunch.train.feed import check_inputs
from hyperlaunch.train.initial_weights import InitialWeights
from hyperlaunch.train.parallelize import build_step
from hyperlaunch.train.trained_tokens import as_it_starts, describe_trained_tokens, with_new_tokens


def stated_hardware(hardware: Hardware | None, world: World) -> Hardware | None:
    """The recipe's `hardware`, unless it was named only to plan for another kind of device."""
    return hardware if hardware is not None and hardware.device == world.device.type else None


def _bytes_left(machine: Machine, device: torch.device) -> int:
    """The memory that other programs leave to this rank. On CPUs, the machine's figure is that already."""
    if device.type != "cuda":
        return machine.memory_bytes
    # A plan counts all that this process holds, so what it has taken by now is still its own.
    own = torch.cuda.memory_reserved(device) + runtime_bytes(machine.hardware, num_communicators=0)
    return min(machine.memory_bytes, torch.cuda.mem_get_info(device)[0] + own)


def agreed_budgets(run: Run, model: BuiltModel, batch: BatchShape, world: World) -> tuple[float, ...]:
    """What a choice by memory may keep. All plan for the rank that has the least free, and take one plan."""
    if not run.pass_config.chosen_by_memory:
        return ()
    named = stated_hardware(run.hardware, world)
    machine = machine_of_ranks(world.device, world.local_size, world.size, named)
    machine = replace(machine, memory_bytes=min(world.gather(_bytes_left(machine, world.device))))
    return tuple(world.gather(make_plan(run, model, batch, machine).target.budgets)[0])


class Assembly:
    def __init__(
        self,
        run: Run,
        world: World,
        supervisor: Supervisor,
        say: Callable[[str], None],
        training: bool = True,
    ) -> None:
        self.run, self.world, self.supervisor, self.say = run, world, supervisor, say
        self.training = training
        self.base: Base | None = None
        """After `build`, the pretrained weights that checkpoints refer to and leave out."""
        with supervisor.busy("loading the model and the data"):
            self.model = build_model(run)
            self.provenance = Provenance(run)
            self.provenance.note_imports()
            self.data = load_data(run, self.model.pretrained_dir, self.model.vocab_size, training=training)
            check_same_data(self.data, world)
            objective = self.model.objective
            inputs = objective.inputs(run.batch_shape(self.data.packed))
            unused = check_inputs(self.data.train, inputs, objective.is_own)
        # Costs decide the order of collectives, so all ranks must assume the same device.
        self.device_name = world.gather(device_name(world.device))[0]
        self.hardware = stated_hardware(run.hardware, world) or known_hardware(self.device_name)
        opening = summary(run, self.model, self.data, world.size, self.device_name) if training else []
        for line in (*opening, *self.model.notes, *self.data.notes, *unused):
            say(line)

    def build(self, weights: Reader | None, dump_dir: Path | None = None) -> Step:
        run = self.run
        with self.supervisor.busy("checking the embedding"):
            self._choose_trained_tokens(weights)
        initial = InitialWeights(run.model, self.model, run.checkpoint.allow_changes, self.world, self.say)
        with self.supervisor.busy("checking the weights"):
            model, self.base = initial.of_new_run() if weights is None else initial.of_checkpoint(weights)
        self.fill, self.weights_from = model.fill, weights and weights.folder
        started = time.perf_counter()
        with self.supervisor.busy("compiling"):
            batch = run.batch_shape(self.data.packed)
            budgets = agreed_budgets(run, model, batch, self.world) if self.training else ()
            step = build_step(
                model.module,
                run.pass_config,
                batch,
                self.world,
                fill=model.fill,
                objective=model.objective,
                parallel_plan=model.parallel_plan,
                hardware=self.hardware,
                seed=run.run.seed,
                on_pass=self._report,
                warn=self.say,
                dump_dir=dump_dir,
                search_path=run.search_path,
                training=self.training,
                will_evaluate=self.data.eval is not None,
                budgets=budgets,
            )
        self.provenance.note_imports()
        for line in kept_lines(step.graph.kept, run.pass_config):
            self.say(line)
        axes = f" ({step.mesh.describe()})" if self.world.size > 1 else ""
        types = str(step.dtype).removeprefix("torch.") + " and Float8" * (
            self.run.pass_config.precision == "fp8"
        )
        self.say(
            f"{step.num_parameters:,} parameters in {types} on "
            f"{self.world.size} x {self.device_name}{axes}, "
            f"ready in {time.perf_counter() - started:.1f} s."
        )
        return step

    def starting_fill(self, weights: Reader | None) -> Fill:
        """That of a new run, which starts from `weights` or else from the model's own."""
        initial = InitialWeights(self.run.model, self.model, True, self.world, lambda _: None)
        return (initial.of_new_run() if weights is None else initial.of_checkpoint(weights))[0].fill

    def _choose_trained_tokens(self, weights: Reader | None) -> None:
        """A resume trains the rows that its checkpoint does, unless it adds tokens."""
        self.model = as_it_starts(self.model, weights)
        if not self.training:
            return
        resumes = weights and weights.folder.resolve().parents[1] == Path(self.run.run.dir).resolve()
        if not (weights and resumes) or load_run(weights.folder).data.add_tokens != self.run.data.add_tokens:
            self.model = with_new_tokens(self.model, weights, self.data, self.world)
        if self.model.trained_tokens:
            self.say(describe_trained_tokens(self.model, self.data))

    def _report(self, report: PassReport) -> None:
        if report.name == "capture":  # It has imported the user's passes, and run the model's forward.
            self.provenance.note_imports()
        log(f"pass {report.name:<22}{report.seconds:6.2f} s  {report.effect}")
