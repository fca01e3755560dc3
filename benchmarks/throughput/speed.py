"""hyperlaunch beside FSDP2, DDP and torch.distributed.pipelining, on 2 CPU ranks or on every GPU.

    python -m benchmarks speed                 every section
    python -m benchmarks speed tiny pipeline   only these

It prints Markdown. Run it on a quiet machine. `link` needs root, for network namespaces.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from benchmarks.harness.arena import DEVICE, NUM_RANKS, Team, race, ready
from benchmarks.harness.contenders import Contender
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from tests.launch.namespaces import linked_hosts, why_unavailable

TINY = ("+recipe=tiny", "optimizer.lr=1e-4", f"train.global_batch_size={12 * NUM_RANKS}")
SMOL = (
    "model=smollm2_135m",
    "train.seq_len=512",
    f"train.global_batch_size={NUM_RANKS}",
    "train.micro_batch_size=1",
    "optimizer.lr=1e-4",
)
KEEP, RESHARD, WHOLE = (
    "fsdp.reshard_after_forward=false",
    "fsdp.reshard_after_forward=true",
    "fsdp.enabled=false",
)
COMPILED, EAGER = {"compiled": True}, {"compiled": False}


def table(title: str, teams: Sequence[Team], same_maths: bool = True) -> None:
    """Speed is each row's tokens/s over the first row's."""
    print(f"\n{title}\n\n| | step, ms | tokens/s | speed | peak MiB |\n|---|---|---|---|---|")
    for team in teams:
        train = compose(team.contender.overrides).train
        rate = train.global_batch_size * train.seq_len / team.median
        row = (
            team.contender.name,
            team.timing,
            f"{rate:,.0f}",
            f"{teams[0].median / team.median:.2f}",
            f"{team.peak_bytes / 2**20:,.0f}",
        )
        print(f"| {' | '.join(row)} |", flush=True)
        if same_maths:
            for loss, expected in zip(team.losses[:3], teams[0].losses, strict=False):
                if not abs(loss - expected) < (1e-2 if DEVICE == "cuda" else 1e-4) * expected:
                    sys.exit(
                        f"{team.contender.name} trains something else: {team.losses[:3]}, "
                        f"not {teams[0].losses[:3]}"
                    )


def contest(
    title: str, contenders: Sequence[Contender], rounds: int, steps: int, same_maths: bool = True
) -> None:
    with ready(contenders) as teams:
        race(teams, rounds, steps)
        table(title, teams, same_maths)


def data_parallel(name: str, base: tuple[str, ...], rounds: int, steps: int) -> None:
    """At most three contenders are in memory at once."""
    for policy in (KEEP, RESHARD):
        keys = (*base, policy)
        with ready([Contender("hyperlaunch", "ours", keys)]) as ours:
            rivals = [
                Contender("FSDP2, eager", "fsdp2", keys, EAGER),
                Contender("FSDP2, compiled", "fsdp2", keys, COMPILED),
            ]
            with ready(rivals) as teams:
                race([*teams, *ours], rounds, steps)
                table(f"{name}, `{policy}`", [*teams, *ours])
            with ready([Contender("hyperlaunch, `engine=eager`", "ours", (*keys, "engine=eager"))]) as teams:
                race([*teams, *ours], rounds, steps)
                table(f"{name}, `{policy}`, beside the eager engine", [*teams, *ours])
            with ready([Contender("no communication", "ours", keys, {"silent": True})]) as teams:
                race([*teams, *ours], rounds, steps)
                table(f"{name}, `{policy}`, against the limit", [*teams, *ours], same_maths=False)
    keys = (*base, KEEP, WHOLE)
    contenders = [Contender("DDP, compiled", "ddp", keys, COMPILED), Contender("hyperlaunch", "ours", keys)]
    contest(f"{name}, `{WHOLE}`", contenders, rounds, steps)


def width256() -> None:
    """Beside FSDP2 at its best, which is compiled and keeps its weights gathered."""
    shapes = {
        "4 layers, 128 tokens": (),
        "6 layers, 256 tokens": ("model.num_layers=6", "train.seq_len=256", "train.micro_batch_size=4"),
    }
    for name, shape in shapes.items():
        keys = (*TINY, KEEP, "model.dim=256", *shape)
        contenders = [
            Contender("FSDP2, compiled", "fsdp2", keys, COMPILED),
            Contender("hyperlaunch, compiled", "ours", keys),
            Contender("hyperlaunch, not compiled", "ours", (*keys, "inductor.mode=none")),
        ]
        contest(f"A Llama of width 256: {name}", contenders, 7, 1)


def transport() -> None:
    """How much of the gain over FSDP2 is left when both use gloo's collectives."""
    if DEVICE == "cuda":
        return print("\nTransport: not run, since it is for CPUs.")
    for policy in (KEEP, RESHARD):
        keys = (*TINY, policy)
        contenders = [
            Contender("FSDP2, compiled", "fsdp2", keys, COMPILED),
            Contender("hyperlaunch over gloo", "ours", keys, {"gloo": True}),
            Contender("hyperlaunch", "ours", keys),
        ]
        contest(f"Transport: tiny, `{policy}`", contenders, 8, 3)


def pipeline() -> None:
    keys = (
        *TINY,
        KEEP,
        f"pp.stages={NUM_RANKS}",
        f"model.num_layers={4 * NUM_RANKS}",
        f"train.global_batch_size={8 * NUM_RANKS}",
    )
    contenders = [Contender("torch.distributed.pipelining, 1f1b, compiled", "pipelining", keys, COMPILED)]
    for schedule in ("1f1b", "zero_bubble", "gpipe", "interleaved"):
        chunks = f"pp.chunks={1 + (schedule == 'interleaved')}"
        contenders.append(
            Contender(f"hyperlaunch, {schedule}", "ours", (*keys, f"pp.schedule={schedule}", chunks))
        )
    contest("Pipeline: the tiny model with 4 layers a stage", contenders, 10, 4)


def passes() -> None:
    """Each pass is turned off on a workload that gives it something to do."""
    wide = (*SMOL, KEEP, "model.num_layers=4", "train.seq_len=64", f"train.global_batch_size={4 * NUM_RANKS}")
    workloads = {
        "tiny, resharded": ((*TINY, RESHARD), ("regional_inductor", "bucketing", "overlap")),
        "tiny, kept": ((*TINY, KEEP), ("cheap_recompute", "canonicalize", "dce")),
        "tiny, resharded, as a pipeline": (
            (*TINY, RESHARD, f"pp.stages={NUM_RANKS}"),
            ("simplify_collectives",),
        ),
        "4 layers of SmolLM2-135M, 4 micro-batches of 64 tokens": (wide, ("fuse_accumulation",)),
    }
    for title, (keys, names) in workloads.items():
        without = [
            Contender(f"without `{name}`", "ours", (*keys, f"passes.disable=[{name}]")) for name in names
        ]
        contest(f"Passes: {title}", [Contender("all passes", "ours", keys), *without], 8, 2)


def memory() -> None:
    keys = (*SMOL, RESHARD, "model.num_layers=4", "train.seq_len=2048")
    variants = {"all passes": (), "without `chunk_loss`": ("passes.disable=[chunk_loss]",)}
    variants |= {
        f"`recompute.policy={policy}`": (f"recompute.policy={policy}",) for policy in ("selective", "full")
    }
    contenders = [Contender(name, "ours", (*keys, *more)) for name, more in variants.items()]
    contest("Memory: 4 layers of SmolLM2-135M, 2,048 tokens", contenders, 2, 1)


def link() -> None:
    if reason := why_unavailable() or (DEVICE == "cuda" and "it is for CPUs"):
        return print(f"\nSlow link: not run, since {reason}.")
    for size, rounds in ((12, 10), (48, 7)):
        batch = (f"train.micro_batch_size={size}", f"train.global_batch_size={size * NUM_RANKS}")
        slow_link(
            f"the tiny model with 16 layers, {size} sequences", (*TINY, "model.num_layers=16", *batch), rounds
        )
    slow_link("SmolLM2-135M", SMOL, 4)


def slow_link(name: str, keys: tuple[str, ...], rounds: int) -> None:
    """Communication takes `no overlap - compute`. The share hidden is how much of that a contender saves.

    At most three contenders are in memory at once.
    """
    from hyperlaunch.tasks.build import model_of

    keys = (*keys, RESHARD)
    # Two gathers and a reduction each send half of the weights' bytes.
    num_bytes = 1.5 * 4 * sum(p.numel() for p in model_of(Job(compose(keys))).module.parameters())
    with linked_hosts() as hosts, ExitStack() as kept, ExitStack() as bounds:

        def start(stack: ExitStack, *contender: Any) -> Team:
            return stack.enter_context(ready([Contender(*contender)], hosts))[0]

        def limit(rate: float) -> float:
            for host in hosts:
                host.limit_rate(rate)
            return rate

        compute = start(bounds, "hyperlaunch, no communication", "ours", keys, {"silent": True})
        race([compute], 2, 1)
        rate = num_bytes / compute.median
        keys = (*keys, "hardware=cpu", f"hardware.network_gb_per_s={rate / 1e9}")
        serial = start(bounds, "hyperlaunch, no overlap", "ours", (*keys, "overlap.enabled=false"))
        ours = start(kept, "hyperlaunch", "ours", keys)
        limit(rate)
        race([compute, serial], rounds // 2 + 1, 1)  # headers and the machine's drift put the first guess off
        rate = limit(rate * (serial.median - compute.median) / compute.median)
        race([compute, serial, ours], rounds, 1)
        table(f"Slow link: {name}, {8 * rate / 1e6:.0f} Mbit/s", [compute, serial, ours], same_maths=False)
        wire = serial.median - compute.median
        hidden = (serial.median - ours.median) / wire
        print(f"\nCommunication takes {1e3 * wire:,.0f} ms. hyperlaunch hides {hidden:.0%}.")
        bounds.close()
        rival = start(kept, "FSDP2, compiled", "fsdp2", keys, {**COMPILED, "prefetch": True})
        race([rival, ours], max(rounds // 2, 3), 1)
        table("On the same link", [rival, ours])


def cold() -> None:
    print("\nCold start, to the end of the first step\n")
    for layers in (4, 32):
        with tempfile.TemporaryDirectory() as empty:
            before = dict(os.environ)
            os.environ.update(HYPERLAUNCH_CACHE=empty, TORCHINDUCTOR_CACHE_DIR=empty)
            with ready([Contender("cold", "ours", (*TINY, f"model.num_layers={layers}"))], fresh=True) as (
                team,
            ):
                print(f"- cold, {layers} layers: {team.ready_s:.1f} s", flush=True)
            os.environ.clear()
            os.environ.update(before)


def warm() -> None:
    print("\nWarm start, to the end of the first step\n")
    contenders = [
        Contender("hyperlaunch", "ours", TINY),
        Contender("compiled FSDP2", "fsdp2", TINY, COMPILED),
    ]
    times: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    for number in range(8):
        with ready(contenders[:: (-1) ** number], fresh=True) as teams:
            for team in teams:
                times[team.contender.name].append(team.ready_s)
    for name, (_, *later) in times.items():
        print(f"- warm, {name}: {statistics.median(later):.1f} s ({min(later):.1f} to {max(later):.1f})")


def growth() -> None:
    keys = (*TINY, "train.global_batch_size=4")
    contest(
        "Depth: tiny",
        [Contender(f"{n} layers", "ours", (*keys, f"model.num_layers={n}")) for n in (4, 40)],
        5,
        5,
        False,
    )
    with ready([Contender("long run", "ours", keys)]) as (team,):
        team.train(99)
        early = team.peak_bytes
        team.train(1900)
        print(
            f"\nPeak memory after 100 steps: {early / 2**20:.1f} MiB. After 2,000: "
            f"{team.peak_bytes / 2**20:.1f} MiB."
        )


SECTIONS = {
    "tiny": lambda: data_parallel("Tiny", TINY, 8, 3),
    "smollm2": lambda: data_parallel("SmolLM2-135M", SMOL, 6, 1),
    **{
        section.__name__: section
        for section in (width256, transport, link, cold, warm, growth, passes, memory, pipeline)
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    names = parser.parse_args().sections
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"{unknown.pop()} is none of {', '.join(SECTIONS)}")
    for name in names or SECTIONS:
        SECTIONS[name]()


if __name__ == "__main__":
    main()
