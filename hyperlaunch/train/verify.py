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
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.supervisor import Supervisor
from hyperlaunch.models.build import BuiltModel, build_model
from hyperlaunch.models.random_weights import fill_normal
from hyperlaunch.passes.order import PassPipeline
from hyperlaunch.runtime.device import has_bf16
from hyperlaunch.runtime.world import World
from hyperlaunch.train.assemble import stated_hardware
from hyperlaunch.train.display import Display
from hyperlaunch.train.parallelize import build_step
from hyperlaunch.train.reference import Distance, Outcome, distance, plain_step

LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 1e-4
_BF16_FACTOR = 3  # of the error that plain PyTorch itself makes in bf16
_BF16_LOSS_FLOOR = 1e-3  # rounding errors in a loss may cancel by luck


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
    def __init__(self, run: Run, world: World, model: BuiltModel, batch: list[Tensor]) -> None:
        self._run, self._world, self._model, self._batch = run, world, model, batch
        model.module.eval()  # plain PyTorch cannot draw our dropout masks
        self._reference = self._plain(torch.float32)

    def run(self, say: Callable[[str], None]) -> None:
        config, world = self._run.pass_config, self._world
        axes = Mesh.of(config, world.size).describe()
        say(f"Comparing {axes} with one plain process, on {len(self._batch[0])} sequences, with dropout off.")
        self._check(replace(config, precision="fp32"), Distance(LOSS_TOLERANCE, GRADIENT_TOLERANCE, ""), say)
        if config.precision == "bf16" or (
            config.precision == "auto" and world.gather(has_bf16(world.device))[0]
        ):
            own = self._distance(self._plain(torch.bfloat16))
            limit = Distance(max(_BF16_FACTOR * own.loss, _BF16_LOSS_FLOOR), _BF16_FACTOR * own.gradient, "")
            self._check(replace(config, precision="bf16"), limit, say)
        say("The layout computes what one process would.")

    def _check(self, config: PassConfig, limit: Distance, say: Callable[[str], None]) -> None:
        def is_off(found: Distance) -> bool:
            return not (found.loss <= limit.loss and found.gradient <= limit.gradient)

        found = self._measure(config, ())
        figures = (
            f"In {config.precision} the loss is off by {found.loss:.1e} (limit {limit.loss:.1e}), and the "
            f"worst gradient, of {found.parameter}, by {found.gradient:.1e} (limit {limit.gradient:.1e})."
        )
        if not is_off(found):
            return say(figures)
        say("They differ. Looking for the first pass that causes it.")
        cause = self._blame(config, lambda config, without: is_off(self._measure(config, without)))
        raise HyperlaunchError(f"The layout differs from one plain process. {figures} {cause}")

    def _blame(self, config: PassConfig, differs: Callable[[PassConfig, Collection[str]], bool]) -> str:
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
            "it. Or the model's result depends on random numbers, or on the other sequences or documents of "
            "a batch."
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
        tokens, labels, *positions = (x[step.rows.start : step.rows.stop] for x in batch)
        result = step(tokens, labels, positions[0] if positions else None)
        return self._distance(Outcome(result.loss.item(), step.gradients()))

    def _plain(self, dtype: torch.dtype) -> Outcome | None:
        if self._world.rank != 0:
            return None
        return plain_step(self._model.module, self._fill, self._batch, self._world.device, dtype)

    def _distance(self, outcome: Outcome | None) -> Distance:
        found = astuple(distance(outcome, self._reference)) if outcome and self._reference else None
        return Distance(*self._world.gather(found)[0])

    def _fill(self, name: str, offsets: tuple[int, ...], out: Tensor) -> None:
        if name.endswith(".lora_b"):  # it starts at zero, which would hide the gradient of lora_a
            shape = self._model.module.get_parameter(name).shape
            fill_normal(self._run.run.seed, name, shape, 0.0, 0.02, offsets, out)
        else:
            self._model.fill(name, offsets, out)
