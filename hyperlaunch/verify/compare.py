"""The ranks of `hyperlaunch verify`: compare the layout with one plain process, and find the cause."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import torch

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.layout import BatchShape, Mesh
from hyperlaunch.config.schema.pass_config import OPTIONAL_PASSES, PassConfig, PipelineConfig
from hyperlaunch.data.pictures.reader import PictureReader
from hyperlaunch.data.run_length import RunLength
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.batches import as_tensors, check_inputs
from hyperlaunch.engine.build import build_engine
from hyperlaunch.engine.engine import Engine, StepResult
from hyperlaunch.engine.graph.engine import GraphEngine
from hyperlaunch.engine.hardware import hardware_of, stated_hardware
from hyperlaunch.engine.loss_scale import is_scaled_too_far
from hyperlaunch.engine.toolchain import check_toolchain
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.graph.capture.findings import CaptureFindings, generator_draws
from hyperlaunch.graph.capture.forward import capture_with_findings
from hyperlaunch.graph.ir.step import PRECISIONS, CompileSpec, compute_dtype
from hyperlaunch.graph.lowering.random_ops import Draw
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.token_rows import token_rows_of, with_token_rows
from hyperlaunch.objectives.documents import num_rows
from hyperlaunch.objectives.terms import Batch
from hyperlaunch.optim.groups import assign_groups
from hyperlaunch.passes.order import PassPipeline
from hyperlaunch.report.display import Display
from hyperlaunch.tasks.build import build_task, model_of
from hyperlaunch.train.setup import agreed_budgets, settle_compiling
from hyperlaunch.train.trained_tokens import with_new_tokens
from hyperlaunch.verify.batches import Padding, another, as_whole_rows, copies_of, own_rows, random_batch
from hyperlaunch.verify.perturb import perturbed
from hyperlaunch.verify.plain_step import STEP_INDEX, LossAndGradients, PlainStep
from hyperlaunch.verify.reference import Reference
from hyperlaunch.verify.tolerance import Distance
from hyperlaunch.verify.update import UpdateDistance, update_distance, update_shards

log = logging.getLogger(__name__)

_NUM_CALLS_TO_CAPTURE = 3  # of a step, until it is a CUDA graph


def verify(job: Job, world: World, supervisor: Supervisor) -> None:
    with supervisor.busy("verifying"), Display(supervisor.console):
        task = build_task(job.task)
        model = model_of(job, task=task)
        data = task.load_data(job.data, model.pretrained_dir, model.vocab_size)
        model = with_new_tokens(model, None, data, world).with_trees(data.has_trees)
        if model.tower and data.gallery is not None:
            model.tower.read_from(PictureReader(data.gallery))
            model.tower.eval()  # Its dropout draws other numbers in the plain process.
        inputs = model.objective.inputs(job.recipe.batch_shape(data.packed))
        check_inputs(data.train, inputs, model.objective.is_custom)
        num_steps = RunLength(job.recipe.train, len(data.train)).last_step
        job = settle_compiling(job, task, model, data, num_steps, world)
        (first, lengths), padding = task.example(job, data), None
        if lengths is not None:
            padding = Padding(task.longest_rows(job, data), task.typical_steps(job, data), num_steps, lengths)
        batch = as_tensors(first, [name for name in inputs if name in first])
        Verification(job, world, model, batch, padding).run()


def verify_on_random_tokens(job: Job, world: World, supervisor: Supervisor) -> None:
    with supervisor.busy("verifying"), Display(supervisor.console):
        model, shape = model_of(job), job.recipe.batch_shape(build_task(job.task).is_packed(job.data))
        shape = shape.fitted_to(Mesh.of(job.engine.passes, world.size))
        check_toolchain(job.engine.passes, world.device.type)
        spec, inputs = job.model, model.objective.inputs(shape)
        batch = random_batch(shape, spec.config.vocab_size, spec.seed, inputs, len(spec.labels))
        Verification(job, world, model, batch).run()


class Verification:
    """Every rank takes part. The first alone runs the plain process, and tells the others what it finds."""

    def __init__(
        self, job: Job, world: World, model: BuiltModel, batch: Batch, padding: Padding | None = None
    ) -> None:
        run, self._padding = job.recipe, padding
        self._job, self._run, self._world, self._model = job, run, world, model
        self._is_packed = "positions" in batch and model.objective.takes_tokens
        inputs = model.objective.inputs(run.batch_shape(self._is_packed))
        self._batch = {name: x.to(inputs[name].dtype) for name, x in batch.items()}

    def run(self) -> None:
        axes = Mesh.of(self._run.pass_config, self._world.size).describe()
        log.info(f"Comparing {axes} with one plain process on the CPU, on {num_rows(self._batch)} sequences.")
        if self._job.engine.is_eager:
            self._compare_eagerly()
        else:
            self._compare_graphs()
        log.info("The layout computes what one process would.")

    def _compare_eagerly(self) -> None:
        # Any values serve for what the task has yet to add to the batch, such as DPO's reference.
        inputs, count = (
            self._model.objective.inputs(self._run.batch_shape(self._is_packed)),
            num_rows(self._batch),
        )
        batch = {name: torch.ones(count, *x.shape, dtype=x.dtype) for name, x in inputs.items()} | self._batch
        plain = PlainStep(self._model.module, self._model.objective, batch, [], self._run.run.seed)
        if self._world.gather(self._world.rank == 0 and plain.draws_numbers(self._model.fill))[0]:
            log.info("The model draws random numbers, which a row alone does not share. In eval mode:")
            self._model.module.eval()
        self._compare(self._batch, [])

    def _compare_graphs(self) -> None:
        training, evaluation = self._capture(training=True), self._capture(training=False)
        compare = self._compare
        for message in training.ignored:
            log.info(message)
        _refuse_layout_dependent(training.layout_dependent)
        packed = self._is_packed
        if evaluation.draws:
            first = evaluation.draws[0]
            message = (
                f"{first.source}: the model's {first.op} draws random numbers in eval mode too, so "
                "evaluation is noisy. Pass training=self.training to F.dropout, or test self.training."
            )
            if packed:
                raise InputError(f"{message} Until then, its packed documents can't be verified.")
            log.info(message)
        if packed and training.draws:
            # A document's random numbers follow from its place in the sequence, which it lacks when alone.
            log.info("With random numbers, and each sequence as one document:")
            compare(as_whole_rows(self._batch), training.draws)
            log.info("In eval mode, with packed documents:")
            self._model.module.eval()
            compare(self._batch, [])
        else:
            compare(self._batch, training.draws)

    def _capture(self, training: bool) -> CaptureFindings:
        config, shape = self._run.pass_config, self._run.batch_shape(self._is_packed)
        target = CompileSpec.of(
            config, shape, self._world.size, hardware_of(self._world), torch.device("cpu")
        )
        model = self._model
        return capture_with_findings(model.module, replace(target, training=training), model.objective)[1]

    def _compare(self, batch: Batch, draws: list[Draw]) -> None:
        trial = _Trial(self._job, self._world, self._model, batch, draws, self._padding)
        config, world = self._run.pass_config, self._world
        if not trial.is_perturbed:
            log.info("The model gives NaN at perturbed weights, so its own are used.")
        narrow = PRECISIONS[compute_dtype(config, hardware_of(world))]
        if narrow == "fp32" and config.fsdp.reduce_dtype == "bf16":
            narrow = "bf16"
        in_fp32 = replace(config, precision="fp32", fsdp=replace(config.fsdp, reduce_dtype="fp32"))
        trial.check(in_fp32)
        if narrow != "fp32":
            trial.check(replace(config, precision=narrow))
        if config.precision == "fp8":
            trial.check(config)


class _Trial:
    """One batch, on the layout and in the plain process."""

    def __init__(
        self,
        job: Job,
        world: World,
        model: BuiltModel,
        batch: Batch,
        draws: list[Draw],
        padding: Padding | None = None,
    ) -> None:
        run, self._padding = job.recipe, padding
        self._job, self._run, self._world, self._model = job, run, world, model
        self._has_draws = bool(draws)

        plain = PlainStep(model.module, model.objective, batch, draws, run.run.seed, run.pass_config.moe)

        def per_row(given: Batch, name: str) -> torch.Tensor:
            step = replace(plain, batch=given, draws=())
            values = self._on_first_rank(lambda: step.per_row(model.fill, name).tolist())
            return torch.tensor(values, dtype=torch.float64)

        self._batch = build_task(job.task).complete(batch, per_row)

        def make_reference() -> bool:
            self._reference = Reference(replace(plain, batch=self._batch), model.fill)
            return self._reference.is_perturbed

        self.is_perturbed = self._on_first_rank(make_reference)
        self._fill = perturbed(model.module, model.fill, run.run.seed) if self.is_perturbed else model.fill

    def check(self, config: PassConfig) -> None:
        found, step, result = self._measure(config, ())
        figures = f"In {config.precision} {found}."
        if found.is_off:
            log.info("They differ. Looking for the first pass that causes it.")
            cause = self._blame(config, lambda config, without: self._measure(config, without)[0].is_off)
            raise HyperlaunchError(f"The layout differs from one plain process. {figures} {cause}")
        log.info(figures)
        if config.inductor.cuda_graphs:
            log.info("That is a replay of a CUDA graph that was captured on another batch.")
        untested, loose = self._on_first_rank(
            lambda: [*map(self._reference.untested, ("fp32", _roughest(config)))]
        )
        if rough := [name for name in loose if name not in untested]:
            log.info(
                f"Tested only roughly, as rounding to {_roughest(config)} moves them far: {', '.join(rough)}."
            )
        if untested:
            log.info(
                f"Not tested, as their gradients are zero or mere rounding noise: {', '.join(untested)}."
            )
        if config.precision == "fp32":
            self._check_update(step, result)

    def _check_update(self, step: Engine, result: StepResult) -> None:
        spec, groups = self._job.optimizer, assign_groups(self._model.module, self._run.optimizer)
        gradients, before = step.gradients(), step.state_dict()
        update_shards(spec, step, result, groups)
        measure = partial(update_distance, spec, step.layout, groups, gradients, (before, step.state_dict()))
        found = UpdateDistance(*self._on_first_rank(measure))
        if not found.error <= found.limit:
            raise HyperlaunchError(
                f"The gradients agree with one plain process, but the optimizer does not: its {found}. "
                "An optimizer of your own must treat each element alone, and draw no random numbers."
            )
        log.info(f"The optimizer's {found}.")

    def _blame(self, config: PassConfig, differs: Callable[[PassConfig, Collection[str]], bool]) -> str:
        if self._job.engine.is_eager:
            return (
                f"A kernel of the {self._world.device.type} device causes it, or the model's result depends "
                "on the other rows of its batch or on its earlier calls."
            )
        if config.inductor.cuda_graphs:
            config = replace(config, inductor=replace(config.inductor, cuda_graphs=False))
            if not differs(config, ()):
                return "Replaying the CUDA graph causes it. Use inductor.cuda_graphs=false."
        passes = PassPipeline.from_config(config, search_path=self._run.search_path).passes
        required = {
            each.name
            for each in PassPipeline.from_config(replace(config, passes=type(config.passes)())).passes
        }
        required -= {*OPTIONAL_PASSES, "reshard_after_forward"}
        optional = [each.name for each in passes if each.name not in required]
        # The fewest of them, in order, with which it differs.
        count = bisect_left(range(len(optional)), True, key=lambda count: differs(config, optional[count:]))
        if count:
            return f"The first pass that causes it is {optional[count - 1]}."
        plainer: dict[str, dict[str, Any]] = {
            "pipeline": {"pp": PipelineConfig()},
            "offload": {"offload": type(config.offload)()},
            "recompute": {"recompute": type(config.recompute)()},
            "tensor_parallel": {"tp": type(config.tp)()},
            "context_parallel": {"cp": type(config.cp)()},
            "lower_experts": {"ep": type(config.ep)()},
        }
        for name, sections in plainer.items():
            before, config = config, replace(config, **sections)
            if config != before and not differs(config, optional):
                return f"The first pass that causes it is {name}."
        return (
            "It stays with every optional pass off, so capture, pack_documents, differentiate or fsdp causes "
            f"it, or a kernel of the {self._world.device.type} device. Or the model's result depends on the "
            "other sequences or documents of a batch."
        )

    def _measure(self, config: PassConfig, without: Collection[str]) -> tuple[Distance, Engine, StepResult]:
        run, world = self._run, self._world
        # Fewer ranks on the other axes leave more for data. Copies of the batch have its loss and gradients.
        copies = (
            Mesh.of(config, world.size).num_data_ranks // Mesh.of(run.pass_config, world.size).num_data_ranks
        )
        batch = copies_of(self._batch, copies, self._has_draws)  # a copy would draw other numbers
        is_packed = "positions" in batch and self._model.objective.takes_tokens
        shape = replace(run.batch_shape(is_packed), global_batch_size=num_rows(batch))
        changed = self._job.with_sections(pass_config=config)
        step = (
            self._eager_engine(changed, shape)
            if changed.engine.is_eager
            else self._graph_engine(changed, shape, without)
        )
        if isinstance(step, GraphEngine) and config.inductor.cuda_graphs:
            for _ in range(_NUM_CALLS_TO_CAPTURE):
                step.step(own_rows(step, another(batch), self._padding), STEP_INDEX + 1)
            for bias in filter(None, step.graph.loads.values()):  # those steps may have moved it
                step.shards[bias].fill(self._fill, bias, step.shards[bias].tensor)
        own = own_rows(step, batch, self._padding)
        result = step.step(own, STEP_INDEX)
        while _is_skipped(result):
            result = step.step(own, STEP_INDEX)
        outcome = LossAndGradients(result.loss.item(), step.gradients())
        found = self._on_first_rank(lambda: astuple(self._reference.distance(outcome, _roughest(config))))
        return Distance(*found), step, result

    def _graph_engine(self, job: Job, shape: BatchShape, without: Collection[str]) -> Engine:
        model, spec = self._model, job.engine
        engine = GraphEngine.build(
            model.module,
            spec.passes,
            shape,
            self._world,
            fill=self._fill,
            objective=model.objective,
            parallel_plan=model.parallel_plan,
            hardware=stated_hardware(spec.hardware, self._world),
            seed=spec.seed,
            search_path=spec.search_path,
            without=without,
            budgets=agreed_budgets(job, model, shape, self._world),
            longest=self._padding.longest if self._padding else None,
            warn=lambda _: None,  # each has been said, or is refused here
        )
        _refuse_layout_dependent(generator_draws(engine.graph))
        return engine

    def _eager_engine(self, job: Job, shape: BatchShape) -> Engine:
        """It takes its model over, so it gets a new one."""
        model = with_token_rows(model_of(job), token_rows_of(self._model))
        model = model.with_trees(self._model.objective.has_trees)
        if model.tower and self._model.tower:
            model.tower.read_from(self._model.tower.reader)
            model.tower.eval()
        if not self._model.module.training:
            model.module.eval()
        sources: dict[str, Any] = {name: partial(self._fill, name) for name in model.sources}
        return build_engine(job.engine, replace(model, sources=sources), shape, self._world)

    def _on_first_rank(self, function: Callable[[], Any]) -> Any:
        """Every rank gets the result, or the refusal."""
        result, refusal = None, None
        try:
            result = function() if self._world.rank == 0 else None
        except InputError as error:
            refusal = str(error)
        result, refusal = self._world.gather([result, refusal])[0]
        if refusal:
            raise InputError(refusal)
        return result


def _roughest(config: PassConfig) -> str:
    """The precision whose rounding decides the limits."""
    return "bf16" if (config.precision, config.fsdp.reduce_dtype) == ("fp16", "bf16") else config.precision


def _is_skipped(result: StepResult) -> bool:
    """Whether it overflowed fp16, so that the next call has a lower loss scale."""
    scale = result.loss_scale
    return scale is not None and is_scaled_too_far(result.loss.item(), result.grad_norm.item(), scale.item())


def _refuse_layout_dependent(messages: list[str]) -> None:
    if messages:
        raise InputError(f"The model's random numbers can't be verified. {messages[0]}")
