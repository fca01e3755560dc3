"""A plan, or a search's result, for the terminal."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.graph.ir.step import PRECISIONS, ExpertLayers, SavedActivations
from hyperlaunch.plan.estimate import Plan
from hyperlaunch.plan.tower import SIDE, TowerPlan


def size_text(num_bytes: float) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if num_bytes >= 2**power:
            return f"{num_bytes / 2**power:.1f} {unit}"
    return f"{num_bytes:.0f} B"


def time_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.{2 if seconds < 0.01 else 0}f} ms"


def headline(plan: Plan) -> str:
    machine, precision = plan.machine, PRECISIONS[plan.target.dtype]
    precision = "bf16 and Float8" if plan.target.config.precision == "fp8" else precision
    where = f"{machine.world_size} x {machine.hardware.name}{' (this machine)' if machine.is_here else ''}"
    return f"{plan.num_parameters:,} parameters in {precision} on {where}"


def batch_text(plan: Plan) -> str:
    batch, count = plan.target.batch, plan.target.num_micro_batches
    return (
        f"{batch.global_batch_size} {'packed ' * batch.packed}sequences of {batch.seq_len:,} tokens "
        f"in a {'usual ' * batch.varies}step, "
        f"as {count} micro-batch{'es' * (count > 1)} of {batch.micro_batch_size} on each rank"
    )


def experts_text(layers: ExpertLayers, count: int) -> str:
    way = "" if layers.mode == "local" else f", reached by {layers.mode}"
    return (
        f"Experts: {count} layers with {layers.num_experts} on each rank{way}, in {layers.kernel} matmuls. "
        f"A rank gets {layers.usual_rows:,} rows under even routing and at most {layers.most_rows:,}, which "
        f"take {size_text(layers.most_bytes)} while a layer runs. The memory below holds for any routing, "
        "and the times for an even one."
    )


def tower_text(tower: TowerPlan) -> str:
    memory = size_text(tower.weight_bytes + tower.gradient_bytes + tower.activation_bytes)
    later = "" if tower.trains else " Once their features are kept, it costs nothing."
    return (
        f"Tower: {tower.num_parameters:,} parameters, which {'train' if tower.trains else 'are frozen'}. A "
        f"picture of {SIDE} x {SIDE} pixels is {tower.picture_tokens:,} tokens, and takes "
        f"{time_text(tower.picture_s)} and {memory} beside the stored weights. The plan fills each sequence "
        f"with such pictures: {tower.pictures_on_a_rank:,} for a rank, and {time_text(tower.step_s)} of the "
        f"step.{later}"
    )


def sampling_text(plan: Plan) -> str:
    assert plan.sampling is not None
    weights, cache = map(size_text, (plan.sampling.weight_bytes, plan.sampling.cache_bytes))
    memory = f"Between steps, each rank samples with {weights} of further weights and up to {cache} of cache."
    if plan.job.recipe.generation.server:
        memory = "The server samples, with memory of its own."
    if plan.sampling.reward_model_bytes:
        memory += f" The reward model takes {size_text(plan.sampling.reward_model_bytes)} at all times."
    if plan.fullest.sampling_bytes or not plan.job.recipe.generation.server:
        memory += f" That adds {size_text(plan.fullest.sampling_bytes)} to what a rank needs."
    if not plan.target.batch.varies:
        return f"Sampling: {memory}"
    return (
        "Sampling: A step runs as many sequences as its answers fill, and the times are for one update on "
        f"those above, without sampling. {memory}"
    )


def kept_lines(kept: Sequence[SavedActivations], config: PassConfig) -> list[str]:
    settings = " with ".join(config.chosen_by_memory)
    return [
        f"{settings} keeps {size_text(each.num_bytes)}{f' on stage {stage}' * (len(kept) > 1)}. "
        f"{each.choices or 'The model has no repeated blocks'}."
        for stage, each in enumerate(kept)
    ]


def uncosted_text(plan: Plan) -> str:
    return (
        f"These ops could not be costed, so the step may take longer: {', '.join(plan.uncosted_ops)}. "
        "torch.utils.flop_counter.register_flop_formula gives an op its cost."
    )


def fit_text(plan: Plan) -> str:
    fullest, machine = plan.fullest, plan.machine
    text = (
        f"rank {fullest.rank} needs {size_text(fullest.needed_bytes)}, and can use "
        f"{size_text(machine.usable_bytes)} of its {size_text(machine.memory_bytes)}."
    )
    if plan.host_bytes:
        most = "" if machine.host_bytes is None else f", which has {size_text(machine.host_bytes)}"
        text += f" A node's ranks pin {size_text(plan.host_bytes)} of the host's memory{most}."
        if plan.host_needs > plan.host_bytes:
            text += f" While they save, they need {size_text(plan.host_needs)}."
    return f"It fits: {text}" if plan.fits else f"It does not fit: {text}"


def show_plan(plan: Plan, console: Console) -> None:
    _say(console, f"{headline(plan)}: {plan.target.mesh.describe()}", "bold")
    _say(console, f"{batch_text(plan)}.\n")
    if plan.parallel_plan:
        console.print(_table(["tp.plan", "style"], plan.parallel_plan.items()), "")
    if plan.cp_modes:
        _say(console, f"Attention along cp: {plan.cp_modes}.\n")
    if plan.tower:
        _say(console, f"{tower_text(plan.tower)}\n")
    if plan.sampling:
        _say(console, f"{sampling_text(plan)}\n")
    if plan.scans:
        _say(console, f"{plan.scans}\n")
    for layers, count in plan.expert_layers.items():
        _say(console, f"{experts_text(layers, count)}\n")
    if plan.kept:
        _say(console, "\n".join([*kept_lines(plan.kept, plan.target.config), ""]))
    memory = [
        [rank.rank, *(size_text(rank.at_peak[kind]) for kind in plan.kinds), size_text(rank.peak_bytes)]
        for rank in plan.ranks
    ]
    console.print(_table(["rank", *plan.kinds, "peak"], memory), "")
    if plan.machine.hardware.device == "cuda":
        totals = [
            [rank.rank, *map(size_text, (rank.reserved_bytes or 0, rank.runtime_bytes, rank.needed_bytes))]
            for rank in plan.ranks
        ]
        console.print(_table(["rank", "reserved", "CUDA and NCCL", "needed"], totals), "")
    traffic = [
        [rank.rank, kind, axis, f"{count:,}", size_text(size)]
        for rank in plan.ranks
        for (kind, axis), (count, size) in rank.clock.traffic.items()
    ]
    if traffic:
        console.print(_table(["rank", "collective", "axis", "count", "bytes"], traffic), "")
    times = [
        [rank.rank, time_text(rank.clock.compute_s), time_text(rank.clock.exposed_s), f"{rank.bubble:.1%}"]
        for rank in plan.ranks
    ]
    console.print(_table(["rank", "compute", "exposed communication", "bubble"], times), "")
    _say(
        console,
        f"Estimated step: {time_text(plan.step_s)}, {plan.tokens_per_s / plan.machine.world_size:,.0f} "
        f"tokens/s for each rank, MFU {plan.mfu:.1%}.",
    )
    if plan.machine.hardware.device == "cuda":
        least, most = map(time_text, plan.step_range)
        _say(console, f"Published runs suggest a step between {least} and {most}.")
    if plan.uncosted_ops:
        _say(console, uncosted_text(plan), "yellow")
    if plan.machine.is_here and plan.machine.hardware.device == "cpu":
        _say(console, "The CPU's rates are assumed. `hyperlaunch doctor --measure FILE` measures them.")
    _say(console, fit_text(plan), "green" if plan.fits else "red")


def show_advice(advice: str, console: Console) -> None:
    _say(console, f"{advice} --search ranks the layouts that fit.")


def show_search(found: Sequence[tuple[Sequence[str], Plan]], summary: str, console: Console) -> None:
    _say(console, headline(found[0][1]), "bold")
    _say(console, f"{summary} Times are estimates.\n")
    rows = [
        [
            place,
            plan.target.mesh.describe(),
            time_text(plan.step_s),
            f"{plan.mfu:.1%}",
            size_text(plan.fullest.needed_bytes),
        ]
        for place, (_, plan) in enumerate(found, start=1)
    ]
    console.print(_table(["", "mesh", "step", "MFU", "memory"], rows), "")
    _say(console, "Add to the command:")
    for place, (overrides, _) in enumerate(found, start=1):
        _say(console, f"{place}  {' '.join(overrides)}")


def _say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(text, style), soft_wrap=True)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(
            heading,
            justify="left" if heading in ("collective", "axis", "mesh", "tp.plan", "style") else "right",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    return table
