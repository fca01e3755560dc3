"""The ranks of `hyperlaunch verify`: compare the layout with one plain process, and find the cause."""

from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import astuple, replace
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.config.layout import Mesh
from hyperlaunch.config.pass_config import OPTIONAL_PASSES, PassConfig, PipelineConfig
from hyperlaunch.config.run import Run
from hyperlaunch.data.load import is_packed, load_data
from hyperlaunch.data.samples import IGNORED
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.graph.source import raised_at
from hyperlaunch.launch.supervisor import Supervisor
from hyperlaunch.models.build import BuiltModel, build_model
from hyperlaunch.passes.order import PassPipeline
from hyperlaunch.runtime.device import has_bf16
from hyperlaunch.runtime.state import Fill
from hyperlaunch.runtime.step import Step
from hyperlaunch.runtime.world import World
from hyperlaunch.train.assemble import stated_hardware
from hyperlaunch.train.display import Display
from hyperlaunch.train.parallelize import build_step
from hyperlaunch.train.perturb import jittered, perturbed
from hyperlaunch.train.plain_step import Outcome, first_nan, plain_step
from hyperlaunch.train.reference import Distance, Limits, bf16_limits, distance, fp32_limits

_NUM_CALLS_TO_CAPTURE = 3  # of a step, until it is a CUDA graph


def verify(run: Run, world: World, supervisor: Supervisor) -> None:
    with supervisor.busy("verifying"):
        model = build_model(run)
        samples = load_data(run, model.pretrained_dir, model.vocab_size).train
        first = samples.batch(range(run.train.global_batch_size))
        batch = [torch.from_numpy(x) for x in first if x is not None]
        Comparison(run, world, model, batch).run(Display(supervisor.console).say)


def verify_on_random_tokens(run: Run, world: World, supervisor: Supervisor) -> None:
    """For a narrowed model, whose vocabulary is not the data's."""
    num_rows, length = shape = run.train.global_batch_size, run.train.seq_len
    random = torch.Generator().manual_seed(run.run.seed)
    batch = [*torch.randint(run.model.vocab_size, (2, *shape), generator=random)]
    batch[1][torch.rand(shape, generator=random) < 0.2] = IGNORED
    if is_packed(run):
        document_lengths = torch.randint(length // 4 + 1, length + 1, (num_rows, 1), generator=random)
        batch.append(torch.arange(length) % document_lengths)
    with supervisor.busy("verifying"):
        Comparison(run, world, build_model(run), batch).run(Display(supervisor.console).say)


class Comparison:
    """Every rank takes part. The first alone runs the plain process, and tells the others what it finds."""

    def __init__(self, run: Run, world: World, model: BuiltModel, batch: list[Tensor]) -> None:
        self._run, self._world, self._model, self._batch = run, world, model, batch
        self._fill: Fill = perturbed(model.module, model.fill, run.run.seed)
        self._limits: dict[str, Limits] = {}
        model.module.eval()  # plain PyTorch cannot draw our dropout masks

    def run(self, say: Callable[[str], None]) -> None:
        config, world = self._run.pass_config, self._world
        axes = Mesh.of(config, world.size).describe()
        say(f"Comparing {axes} with one plain process on the CPU, on {len(self._batch[0])} sequences.")
        if not self._on_first_rank(self._make_reference):
            say("The model gives NaN at perturbed weights, so its own are used.")
            self._fill = self._model.fill
        self._check(replace(config, precision="fp32"), say)
        if config.precision == "bf16" or (
            config.precision == "auto" and world.gather(has_bf16(world.device))[0]
        ):
            self._check(replace(config, precision="bf16"), say)
        say("The layout computes what one process would.")

    def _make_reference(self) -> bool:
        """Whether the model takes perturbed weights."""
        if not (self._batch[1] >= 0).any():
            raise InputError("The first batch has no counted token, so it tests nothing. Change run.seed.")
        self._reference = self._plain(self._model.fill)
        if result := self._reference.not_finite():
            origin = first_nan(self._model.module, self._model.fill, self._batch)
            raise InputError(
                f"The model itself is at fault, not the layout: {result} is NaN or infinite in plain "
                f"PyTorch too. {f'The first NaN comes from {origin}. ' if origin else ''}Fix the model."
            )
        outcome = self._plain(self._fill)
        if outcome.not_finite():
            return False
        self._reference = outcome
        return True

    def _make_limits(self, precision: str) -> list[str]:
        """The names of the parameters whose gradients can't be tested."""
        module = self._model.module
        if precision == "fp32":
            again = self._plain(jittered(module, self._fill, self._run.run.seed))
            limits = fp32_limits(self._reference, again)
        else:
            limits = bf16_limits(
                self._reference, self._plain(self._fill, torch.bfloat16), self._limits["fp32"]
            )
        if not limits.gradients:
            raise InputError(
                f"Nothing can be verified in {precision}: in plain PyTorch, each of the model's gradients is "
                "zero, or changes too much from one run to the next. Check the model and what is frozen."
            )
        self._limits[precision] = limits
        return [
            name for name, x in module.named_parameters() if x.requires_grad and name not in limits.gradients
        ]

    def _check(self, config: PassConfig, say: Callable[[str], None]) -> None:
        untested = self._on_first_rank(lambda: self._make_limits(config.precision))
        found = self._measure(config, ())
        figures = f"In {config.precision} {found}."
        if found.is_off:
            say("They differ. Looking for the first pass that causes it.")
            cause = self._blame(config, lambda config, without: self._measure(config, without).is_off)
            raise HyperlaunchError(f"The layout differs from one plain process. {figures} {cause}")
        say(figures)
        if config.inductor.cuda_graphs:
            say("That is a replay of a CUDA graph that was captured on another batch.")
        if untested:
            say(f"Not tested, as their gradients are zero or mere rounding noise: {', '.join(untested)}.")

    def _blame(self, config: PassConfig, differs: Callable[[PassConfig, Collection[str]], bool]) -> str:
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
            "recompute": {"recompute": type(config.recompute)()},
            "tensor_parallel": {"tp": type(config.tp)()},
            "context_parallel": {"cp": type(config.cp)()},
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

    def _measure(self, config: PassConfig, without: Collection[str]) -> Distance:
        run, world = self._run, self._world
        # Fewer ranks on the other axes leave more for data. Copies of the batch have its loss and gradients.
        copies = (
            Mesh.of(config, world.size).num_data_ranks // Mesh.of(run.pass_config, world.size).num_data_ranks
        )
        batch = [x.repeat(copies, 1) for x in self._batch]
        shape = replace(run.batch_shape(len(batch) == 3), global_batch_size=len(batch[0]))
        step = build_step(
            self._model.module,
            config,
            shape,
            world,
            fill=self._fill,
            parallel_plan=self._model.parallel_plan,
            hardware=stated_hardware(run, world),
            seed=run.run.seed,
            search_path=run.search_path,
            without=without,
        )
        if config.inductor.cuda_graphs:
            for _ in range(_NUM_CALLS_TO_CAPTURE):
                _call(step, _another(batch), index=0)
        outcome = Outcome(_call(step, batch, index=1), step.gradients())
        return Distance(
            *self._on_first_rank(
                lambda: astuple(distance(outcome, self._reference, self._limits[config.precision]))
            )
        )

    def _plain(self, fill: Fill, dtype: torch.dtype = torch.float32) -> Outcome:
        try:
            return plain_step(self._model.module, fill, self._batch, dtype)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise InputError(
                f"{raised_at(error)}: the model fails in plain PyTorch: {type(error).__name__}: {reason}. "
                "To be verified, it must run on the CPU, on one document of any length."
            ) from error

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


def _call(step: Step, batch: list[Tensor], index: int) -> float:
    tokens, labels, *positions = (x[step.rows.start : step.rows.stop] for x in batch)
    return step(tokens, labels, positions[0] if positions else None, index).loss.item()


def _another(batch: list[Tensor]) -> list[Tensor]:
    """A batch with other tokens, another count of labels and other documents in each row."""
    tokens, labels = batch[0].flip(1), batch[1].clone()
    labels[:, ::3] = IGNORED
    return [tokens, labels, *(positions.roll(1, 0) for positions in batch[2:])]
