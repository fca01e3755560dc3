"""Rank layouts. A sketch orders them all; the most promising get the real plan, and only those are shown."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.layout import Mesh, check_depth
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.garbage_collection import collect_recent
from hyperlaunch.graph.ir.step import CompileSpec
from hyperlaunch.models.build import BuiltModel
from hyperlaunch.plan.advice import SMALL_STATE, built_with, ways_to_tune
from hyperlaunch.plan.captures import Captures
from hyperlaunch.plan.changes import (
    USUAL_COMMUNICATORS,
    Changes,
    as_overrides,
    read_key,
    sketch_of,
    with_changes,
)
from hyperlaunch.plan.estimate import Plan, make_plan, target_of
from hyperlaunch.plan.machine import Machine, runtime_bytes
from hyperlaunch.plan.sketch import RoughEstimate, Sketch
from hyperlaunch.plan.text import fit_text

_NUM_SHOWN = 5
# Work is counted in plans and blocks, not in seconds, so that one command always gives one answer.
_BLOCKS_TO_PLAN, _FEWEST_PLANS, _MOST_PLANS = 192, 3, 24
_SCHEDULES = (("1f1b", 1), ("zero_bubble", 1), ("interleaved", 2), ("interleaved", 4), ("gpipe", 1))


@dataclass(frozen=True, eq=False)
class Candidate:
    overrides: list[str]
    job: Job
    target: CompileSpec
    rough: RoughEstimate

    @property
    def kin(self) -> tuple[Mesh, str]:
        """The sketch errs alike on these."""
        return self.target.mesh, self.target.config.recompute.policy


def search(
    job: Job,
    model: BuiltModel,
    packed: bool,
    machine: Machine,
    fixed: Collection[str],
    say: Callable[[str], None],
) -> tuple[list[tuple[list[str], Plan]], str]:
    """The fastest layouts that fit, as overrides with their plans, and a line on how they were found.

    If none does, it tries again with more offloaded, and only then with keys that change the numbers.
    """
    say("Sketching every layout")
    try:
        return _search(job, model, packed, machine, fixed, say)
    except _NoneFits:
        for changes in _further_savings(job, machine):
            changed = built_with(job, changes) if changes.keys().isdisjoint(fixed) else None
            with suppress(InputError):
                if changed is not None:
                    found, summary = _search(
                        with_changes(job, changes), changed, packed, machine, fixed, say, True
                    )
                    rounds = any(not name.startswith("offload.") for name in changes)
                    summary += (
                        f" None fits without {', '.join(changes)}{', which changes the numbers' * rounds}."
                    )
                    return [([*as_overrides(changes), *keys], plan) for keys, plan in found], summary
        raise


class _NoneFits(InputError):
    pass


def _further_savings(job: Job, machine: Machine) -> Iterator[Changes]:
    if machine.hardware.device != "cuda":
        return
    offload = job.recipe.pass_config.offload
    offloads: Changes = {}
    for kind in ("activations", "optimizer", "weights"):
        if not getattr(offload, kind):
            yield (offloads := {**offloads, f"offload.{kind}": True})
    for changes in (SMALL_STATE, *ways_to_tune(job)):
        yield changes
        yield {**changes, **offloads}


def _search(
    job: Job,
    model: BuiltModel,
    packed: bool,
    machine: Machine,
    fixed: Collection[str],
    say: Callable[[str], None],
    only_if_hopeful: bool = False,
) -> tuple[list[tuple[list[str], Plan]], str]:
    captures = Captures(model)
    sketch = sketch_of(job, captures, packed, machine)
    left = candidates(job, sketch, packed, machine, fixed)
    if only_if_hopeful and min(each.rough.peak_bytes for each in left) > machine.usable_bytes:
        raise _NoneFits
    total = len(left)
    budget = min(max(_BLOCKS_TO_PLAN // sketch.num_blocks, _FEWEST_PLANS), _MOST_PLANS)
    planned: dict[Candidate, Plan] = {}
    refusal, num_refused = None, 0
    while left and len(planned) < budget * (1 if any(plan.fits for plan in planned.values()) else 2):
        candidate = _most_promising(left, planned, machine)
        if candidate is None:
            break
        left.remove(candidate)
        num_planned = len(planned) + 1
        most = min(budget if num_planned <= budget else 2 * budget, total)
        say(f"Planning layout {num_planned} of at most {most}: {' '.join(candidate.overrides)}")
        collect_recent()
        try:
            planned[candidate] = make_plan(candidate.job, captures, candidate.target.batch, machine)
        except InputError as error:  # as for a model with an op that an axis cannot shard
            refusal, num_refused = refusal or error, num_refused + 1
            if candidate.target.mesh.size(["pp", "ep", "cp", "tp"]) > 1 or num_refused > budget:
                left = [other for other in left if other.kin[0] != candidate.kin[0]]
    found = sorted((c for c, plan in planned.items() if plan.fits), key=lambda c: planned[c].step_s)
    if not found:
        if not planned:
            raise refusal or InputError("No layout can be planned.")
        smallest = min(planned, key=lambda c: planned[c].fullest.needed_bytes)
        raise _NoneFits(
            f"No layout of {machine.world_size} x {machine.hardware.name} fits. "
            f"The smallest is {' '.join(smallest.overrides)}. {fit_text(planned[smallest])}"
        )
    summary = (
        f"{total:,} layouts sketched, the most promising {len(planned)} planned; {len(found)} of those fit."
    )
    return [(c.overrides, planned[c]) for c in found[:_NUM_SHOWN]], summary


def _most_promising(
    left: list[Candidate], planned: dict[Candidate, Plan], machine: Machine
) -> Candidate | None:
    """Each real plan corrects the sketch for its kin. Those without one get the benefit of the doubt."""
    times = {c.kin[0]: plan.step_s / c.rough.step_s for c, plan in planned.items()}
    tried, hope = Counter(c.kin[0] for c in planned), min(times.values(), default=1.0)
    fullest = {c: plan.fullest for c, plan in planned.items()}
    sizes = {
        c.kin: (rank.needed_bytes - rank.runtime_bytes) / c.rough.peak_bytes for c, rank in fullest.items()
    }
    runtime = {c.kin[0]: rank.runtime_bytes for c, rank in fullest.items()}
    usual_runtime = runtime_bytes(machine.hardware, USUAL_COMMUNICATORS if machine.world_size > 1 else 0)

    def needed_bytes(c: Candidate, default_factor: float) -> float:
        return c.rough.peak_bytes * sizes.get(c.kin, default_factor) + runtime.get(c.kin[0], usual_runtime)

    roomy = [c for c in left if needed_bytes(c, 0.95) <= machine.usable_bytes]
    if roomy:
        return min(roomy, key=lambda c: c.rough.step_s * times.get(c.kin[0], hope) * 1.02 ** tried[c.kin[0]])
    smallest = min(left, key=lambda c: needed_bytes(c, 1.0))
    none_fits = not any(plan.fits for plan in planned.values())
    may_fit = none_fits and smallest.rough.peak_bytes < 1.5 * machine.usable_bytes
    return smallest if may_fit or not planned else None


def candidates(
    job: Job, sketch: Sketch, packed: bool, machine: Machine, fixed: Collection[str]
) -> list[Candidate]:
    """Every layout that the config allows, with the keys in `fixed` as the run has them."""
    found, refusal, sections = [], None, dict[str, Any]()
    for keys in _layouts(job, machine, fixed, sketch.num_experts):
        changes = {name: value for name, value in keys.items() if value != read_key(job, name)}
        if (
            "pp.cuts" not in fixed
            and job.recipe.pass_config.pp.cuts
            and {"pp.stages", "pp.chunks"} & set(changes)
        ):
            changes["pp.cuts"] = ()
        try:
            changed = with_changes(job, changes, sections)
            check_depth(changed.recipe.pass_config, sketch.num_blocks)
            target = target_of(changed, changed.recipe.batch_shape(packed), machine)
        except InputError as error:
            refusal = refusal or error
            continue
        if _is_distinct(target, fixed):
            shown = {**changes, "train.micro_batch_size": changed.recipe.train.micro_batch_size}
            found.append(Candidate(as_overrides(shown), changed, target, sketch.estimate(target)))
    if not found:
        raise InputError(
            f"No layout of {machine.world_size} ranks suits the keys that you gave. {refusal or ''}".strip()
        )
    return found


def _layouts(
    job: Job, machine: Machine, fixed: Collection[str], num_experts: int
) -> Iterator[dict[str, Any]]:
    size, per_node = machine.world_size, machine.hardware.devices_per_node
    is_auto = job.recipe.pass_config.recompute.policy == "auto"  # It covers the other policies.
    reshard = job.recipe.pass_config.fsdp.reshard_after_forward or True  # as auto covers true

    def values(name: str, options: Any) -> Any:
        return [read_key(job, name)] if name in fixed else options

    def pinned(keys: dict[str, Any]) -> dict[str, Any]:
        return {name: read_key(job, name) if name in fixed else value for name, value in keys.items()}

    meshes = [
        (pp, tp, cp, ep)
        for pp in values("pp.stages", _divisors(size, 16))
        for tp in values("tp.size", _divisors(size // pp, per_node))
        for cp in values("cp.size", _divisors(size // (pp * tp), max(job.recipe.train.seq_len // 1024, 2)))
        for ep in values("ep.size", _divisors(math.gcd(size // (pp * tp * cp), num_experts or 1), size))
    ]
    for pp, tp, cp, ep in meshes:
        num_data_ranks = max(size // (pp * tp * cp), 1)
        # Hybrid sharding is for keeping the gathers within a few nodes.
        replicas = [
            n
            for n in _divisors(num_data_ranks // ep, num_data_ranks - 1)
            if n == 1 or size // (pp * n) in (per_node, 2 * per_node, 8 * per_node)
        ]
        shardings = [
            (True, n, *policy)
            for n in replicas or [1]
            for policy in ((False, None), (False, False), (reshard, None))
        ]
        names = (
            "fsdp.enabled",
            "fsdp.replicas",
            "fsdp.reshard_after_forward",
            "fsdp.reduce_once",
            "pp.schedule",
            "pp.chunks",
        )
        options = itertools.product(
            [*shardings, (False, 1, False, None)], _SCHEDULES[: None if pp > 1 else 1]
        )
        distinct = {tuple(pinned(dict(zip(names, (*a, *b), strict=True))).items()): None for a, b in options}
        num_rows = job.recipe.batch_shape(packed=True).global_batch_size
        micro_batch_sizes = _divisors(num_rows // num_data_ranks, 64) or [1]
        for keys, policy, micro_batch_size in itertools.product(
            distinct,
            values("recompute.policy", ["auto"] if is_auto else ["none", "selective", "full"]),
            values("train.micro_batch_size", micro_batch_sizes),
        ):
            mesh = {"pp.stages": pp, "tp.size": tp, "cp.size": cp, "ep.size": ep}
            yield {
                **mesh,
                **dict(keys),
                "recompute.policy": policy,
                "train.micro_batch_size": micro_batch_size,
            }


def _is_distinct(target: CompileSpec, fixed: Collection[str]) -> bool:
    """Leaves out a layout that a plainer one equals, or beats in memory at the same speed."""
    config, mesh, count = target.config, target.mesh, target.num_micro_batches
    is_sharded = mesh.size(mesh.shard_axes) > 1
    needless = {
        "fsdp.enabled": not config.fsdp.enabled and mesh.replica * mesh.ep * mesh.cp == 1,
        "fsdp.reduce_once": config.fsdp.reduce_once is False and (count == 1 or not is_sharded),
        "fsdp.reshard_after_forward": config.fsdp.reshard_after_forward
        and not is_sharded
        and target.dtype.itemsize == 4,
        "pp.schedule": config.pp.schedule == "gpipe" and count >= mesh.pp,
    }
    return not any(is_needless and name not in fixed for name, is_needless in needless.items())


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]
