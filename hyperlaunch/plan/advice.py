"""What to change when a layout does not fit, or has memory to spare.

The sketch picks the fewest changes that seem to close the gap. One is named only after its own plan fits.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.layout import check_depth
from hyperlaunch.config.schema.pass_config import AXES
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.garbage_collection import collect_recent
from hyperlaunch.graph.ir.step import CompileSpec
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.plan.captures import Captures
from hyperlaunch.plan.changes import (
    USUAL_COMMUNICATORS,
    Changes,
    as_overrides,
    leanest,
    sketch_of,
    with_changes,
)
from hyperlaunch.plan.estimate import Plan, keeps_copy, make_plan, target_of
from hyperlaunch.plan.machine import Machine, runtime_bytes
from hyperlaunch.plan.sketch import RoughEstimate
from hyperlaunch.plan.text import size_text
from hyperlaunch.tasks.build import model_of

SMALL_STATE: Changes = {"optimizer.state_dtype": "int8"}
_GROWTH = (2, 4, 8, 16, 32, 64)  # times the ranks
_MOST_MISSES = 3  # plans that turn out not to fit, before the advice gives up
_DOUBT = 0.05  # of the memory, which the sketch must leave free for each time that it has been wrong
_MOST_BLOCKS_FOR_A_SECOND_CHOICE = 16  # A deeper model's plan takes too long.
_SAFE_SHARE = 0.9  # of the memory, for a hint that only the sketch stands behind
_LEAST_GAIN = 0.02
_SLICE_TOKENS = 16384


@dataclass(frozen=True)
class _Option:
    changes: Changes
    job: Job
    machine: Machine
    target: CompileSpec
    rough: RoughEstimate


def advise(plan: Plan, model: BuiltModel | Captures, say: Callable[[str], None] = lambda line: None) -> str:
    """A sentence or two, or nothing for a layout that fits and has no use for its spare memory."""
    captures = Captures.around(model)
    try:
        return _speed_hint(plan, captures) if plan.fits else _ways_to_fit(plan, captures, say)
    except InputError:  # The sketch captures one sequence on one rank, which a model may refuse.
        return ""


def _ways_to_fit(plan: Plan, captures: Captures, say: Callable[[str], None]) -> str:
    trials = _Trials(plan, captures, say)
    count = 2 if trials.sketch.num_blocks <= _MOST_BLOCKS_FOR_A_SECOND_CHOICE else 1
    ways = list(itertools.islice(trials.that_fit(plan.machine, {}), count))
    if not ways:  # Those that keep the numbers come first.
        ways = list(itertools.islice(trials.that_fit(plan.machine, {}, offloads=True), 1))
        is_solved = bool(ways)
        larger = (way for more in _more_ranks(plan) for way in trials.that_fit(*more))
        ways += itertools.islice(larger, 1)
        ways += [] if is_solved else itertools.islice(_ways_that_change_the_numbers(plan, captures, say), 1)
    if not ways:
        return "No simple change was found to close the gap. Use a shorter train.seq_len or a smaller model."
    return f"Try {'; or '.join(ways)}."


def _ways_that_change_the_numbers(
    plan: Plan, captures: Captures, say: Callable[[str], None]
) -> Iterator[str]:
    rounding = [SMALL_STATE] * (
        plan.job.recipe.optimizer.state_dtype != "int8" and not plan.job.recipe.lora.rank
    )
    for changes in (*rounding, *ways_to_tune(plan.job)):
        if changed := captures if changes is SMALL_STATE else built_with(plan.job, changes):
            ways = _Trials(plan, Captures.around(changed), say, changes).that_fit(
                plan.machine, changes, offloads=True
            )
            yield from (
                f"{way}, {'which rounds' if changes is SMALL_STATE else 'to fine-tune'}" for way in ways
            )


def ways_to_tune(job: Job) -> list[Changes]:
    """With adapters, and then also with a quantized base, as far as the run has neither."""
    adapters = {} if job.recipe.lora.rank else {"lora.rank": 16}
    quantized = {} if job.recipe.model.quantize else {**adapters, "model.quantize": "nf4"}
    return [changes for changes in (adapters, quantized) if changes]


def built_with(job: Job, changes: Changes) -> BuiltModel | None:
    """The run's model after `changes`. None if it cannot take them."""
    try:
        return model_of(with_changes(job, changes), weights=False)
    except InputError:
        return None


class _Trials:
    """Sketches changes of a plan, and plans those that promise to fit."""

    def __init__(
        self, plan: Plan, captures: Captures, say: Callable[[str], None], given: Changes | None = None
    ) -> None:
        self.plan, self.captures, self.say = plan, captures, say
        self.sketch = sketch_of(
            with_changes(plan.job, given or {}), captures, plan.target.batch.packed, plan.machine
        )
        self.num_misses = 0
        self.correction = 1.0  # what a plan needs, for each byte that the sketch counts
        # What CUDA and NCCL take, which grows with the communicators, and so with the axes in use.
        self.runtime_bytes = {_axes_in_use(plan.target): plan.fullest.runtime_bytes}

    def that_fit(self, machine: Machine, given: Changes, offloads: bool = False) -> Iterator[str]:
        """The fewest changes first, and of those the fastest. None merely adds to an earlier one."""
        choices = _memory_savers(self.plan.job, self.sketch.num_experts, machine)
        if offloads and machine.hardware.device == "cuda":
            choices += _offloads(self.plan.job)
        elif offloads and not given:
            return
        options = list(map(self._at_its_leanest, self.options(choices, machine, given)))
        options.sort(key=lambda option: (len(option.changes), option.rough.step_s))
        if not given:
            self.correct_by(self.plan, self.sketch.estimate(_lean_target(self.plan.job, self.plan.target)))
        found: list[Changes] = []
        for option in options:
            if self.num_misses == _MOST_MISSES:
                return
            is_new = not any(changes.keys() <= option.changes.keys() for changes in found)
            room = machine.usable_bytes * (1 - _DOUBT * self.num_misses)
            if not option.changes or not is_new or self.needed_bytes(option) > room:
                continue
            overrides = " ".join(as_overrides(option.changes))
            if plan := self._plan_if_it_fits(option, overrides):
                found.append(option.changes)
                how = "at least " if option.target.config.chosen_by_memory else ""
                yield f"{overrides} (needs {how}{size_text(plan.fullest.needed_bytes)})"

    def _at_its_leanest(self, option: _Option) -> _Option:
        """A choice by memory fills what there is, which says nothing of whether it fits."""
        least = self.sketch.estimate(_lean_target(option.job, option.target)).peak_bytes
        return replace(option, job=leanest(option.job), rough=replace(option.rough, peak_bytes=least))

    def options(
        self, choices: Sequence[Sequence[Changes]], machine: Machine, given: Changes
    ) -> Iterator[_Option]:
        """Each way to take at most one change from each of `choices`, if the config allows it."""
        for picked in itertools.product(*([{}, *changes] for changes in choices)):
            changes = {name: value for change in (given, *picked) for name, value in change.items()}
            # The machine stands for the launch keys.
            keys = {name: value for name, value in changes.items() if not name.startswith("launch.")}
            try:
                job = with_changes(self.plan.job, keys)
                check_depth(job.recipe.pass_config, self.sketch.num_blocks)
                target = target_of(job, job.recipe.batch_shape(self.plan.target.batch.packed), machine)
            except InputError:
                continue
            yield _Option(changes, job, machine, target, self.sketch.estimate(target))

    def correct_by(self, plan: Plan, rough: RoughEstimate) -> None:
        self.correction = (plan.fullest.needed_bytes - plan.fullest.runtime_bytes) / rough.peak_bytes
        self.runtime_bytes[_axes_in_use(plan.target)] = plan.fullest.runtime_bytes

    def needed_bytes(self, option: _Option) -> float:
        fullest = self.plan.fullest
        spared = fullest.at_peak["checkpoint"] if "checkpoint.async" in option.changes else 0
        usual = max(fullest.runtime_bytes, runtime_bytes(option.machine.hardware, USUAL_COMMUNICATORS))
        runtime = self.runtime_bytes.get(_axes_in_use(option.target), usual)
        return self.correction * option.rough.peak_bytes + runtime - spared

    def _plan_if_it_fits(self, option: _Option, overrides: str) -> Plan | None:
        self.say(f"Planning {overrides}")
        collect_recent()
        try:
            plan = make_plan(option.job, self.captures, option.target.batch, option.machine)
        except InputError:  # as for a model with an op that an axis cannot shard
            self.num_misses += 1
            return None
        if plan.fits:
            return plan
        self.num_misses += 1
        self.correct_by(plan, option.rough)
        return None


def _lean_target(job: Job, target: CompileSpec) -> CompileSpec:
    return replace(target, config=leanest(job).recipe.pass_config)


def _axes_in_use(target: CompileSpec) -> tuple[str, ...]:
    return tuple(axis for axis in AXES if target.mesh.size([axis]) > 1)


def _memory_savers(job: Job, num_experts: int, machine: Machine) -> list[list[Changes]]:
    """Changes that keep the run's results. Those in one list exclude each other."""
    config, savers = job.recipe.pass_config, list[list[Changes]]()
    if not config.fsdp.enabled:
        savers.append([{"fsdp.enabled": True}])
    if config.fsdp.replicas > 1:
        savers.append([{"fsdp.replicas": 1}])
    if not config.fsdp.reshard_after_forward:
        savers.append([{"fsdp.reshard_after_forward": True}])
    if config.fsdp.reduce_once:
        savers.append([{"fsdp.reduce_once": False}])
    if job.recipe.train.micro_batch_size > 1:
        savers.append([{"train.micro_batch_size": 1}])
    if config.pp.stages > 1 and config.pp.schedule == "gpipe":
        savers.append([{"pp.schedule": "1f1b"}])
    if keeps_copy(job, machine.hardware):
        savers.append([{"checkpoint.async": False}])
    stronger = {"none": ["selective", "full"], "selective": ["full"]}.get(config.recompute.policy, [])
    savers.append([{"recompute.policy": policy} for policy in stronger])
    savers.append([{"cp.size": config.cp.size * factor} for factor in _GROWTH])
    sizes = [config.tp.size * factor for factor in _GROWTH]
    savers.append([{"tp.size": size} for size in sizes if size <= machine.hardware.devices_per_node])
    sizes = [config.ep.size * factor for factor in _GROWTH]
    savers.append([{"ep.size": size} for size in sizes if num_experts and num_experts % size == 0])
    return savers


def _offloads(job: Job) -> list[list[Changes]]:
    """These keep the results too, but cost more time."""
    config = job.recipe.pass_config
    kinds = [kind for kind in ("activations", "optimizer", "weights") if not getattr(config.offload, kind)]
    slices = config.recompute.slice_tokens is None and job.recipe.train.seq_len > _SLICE_TOKENS
    slicing: list[Changes] = [{"recompute.slice_tokens": _SLICE_TOKENS}] if slices else []
    offloads: list[list[Changes]] = [[{f"offload.{kind}": True}] for kind in kinds]
    return [*offloads, slicing]


def _more_ranks(plan: Plan) -> Iterator[tuple[Machine, Changes]]:
    """A node's idle GPUs come first, and then more nodes."""
    machine, named = plan.machine, plan.job.recipe.hardware
    per_node = machine.hardware.devices_per_node
    most_per_node = named.devices_per_node if named and named.device == "cuda" and not machine.is_here else 0
    for factor in _GROWTH:
        num_ranks, changes = machine.world_size * factor, {}
        if 2 * per_node <= most_per_node:
            per_node *= 2
        if per_node > machine.hardware.devices_per_node:
            changes["launch.nproc_per_node"] = per_node
        if num_ranks // per_node > machine.world_size // machine.hardware.devices_per_node:
            changes["launch.nnodes"] = num_ranks // per_node
        hardware = replace(machine.hardware, devices_per_node=per_node)
        yield replace(machine, world_size=num_ranks, hardware=hardware), changes


def _speed_hint(plan: Plan, captures: Captures) -> str:
    room, choices = _SAFE_SHARE * plan.machine.usable_bytes, _memory_spenders(plan)
    if plan.fullest.needed_bytes > room or not any(choices):
        return ""
    trials = _Trials(plan, captures, lambda line: None)
    now = trials.sketch.estimate(plan.target)
    trials.correct_by(plan, now)
    roomy = [
        option for option in trials.options(choices, plan.machine, {}) if trials.needed_bytes(option) <= room
    ]
    # A further change must be worth half of the least gain.
    best = min(
        roomy,
        key=lambda option: option.rough.step_s * (1 + _LEAST_GAIN / 2) ** len(option.changes),
        default=None,
    )
    if best is None or best.rough.step_s > (1 - _LEAST_GAIN) * now.step_s:
        return ""
    spare = size_text(plan.machine.usable_bytes - plan.fullest.needed_bytes)
    return f"The spare {spare} could buy speed. Plan it with {' '.join(as_overrides(best.changes))}."


def _memory_spenders(plan: Plan) -> list[list[Changes]]:
    config, target = plan.job.recipe.pass_config, plan.target
    weaker = {"full": ["selective", "none"], "selective": ["none"]}.get(config.recompute.policy, [])
    spenders: list[list[Changes]] = [[{"recompute.policy": policy} for policy in weaker]]
    if config.fsdp.reshard_after_forward is True:
        spenders.append([{"fsdp.reshard_after_forward": False}])
    factors = [factor for factor in _GROWTH if target.num_micro_batches % factor == 0]
    spenders.append([{"train.micro_batch_size": target.batch.micro_batch_size * n} for n in factors])
    if config.offload.activations:
        spenders.append([{"offload.activations": False}])
    return spenders
