"""Hold `hyperlaunch plan` against real runs on 2 CPU ranks, and its search against their measured order.

    python -m benchmarks plan_accuracy

Run it from the repository's root, on a quiet machine. It prints Markdown, and exits with 1 on a miss.
The first run also compiles; later ones reuse the regions.
"""

import argparse
import pickle
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.step_times import observe_and_time
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.keys import plain
from hyperlaunch.config.yaml_file import dump_yaml
from hyperlaunch.launch.start import launch
from hyperlaunch.plan.estimate import make_plan
from hyperlaunch.plan.machine import machine_for
from hyperlaunch.plan.measure import measure
from hyperlaunch.plan.search import search
from hyperlaunch.tasks.build import model_of

BASE = [
    *("model.dim=256", "model.num_layers=4", "model.vocab_size=2048"),
    *("train.seq_len=256", "train.global_batch_size=8", "train.micro_batch_size=2", "inductor.mode=none"),
]
LAYOUTS = [
    "fsdp.enabled=true",
    "fsdp.enabled=false",
    "fsdp.reshard_after_forward=true",
    "recompute.policy=selective",
    "recompute.policy=full",
    "train.micro_batch_size=1",
    "train.micro_batch_size=4",
    "tp.size=2",
    "cp.size=2",
    "pp.stages=2 pp.schedule=gpipe",
    "pp.stages=2 pp.schedule=1f1b",
    "pp.stages=2 pp.schedule=interleaved pp.chunks=2",
    "pp.stages=2 pp.schedule=zero_bubble",
]
COMPILED = ["inductor.mode=regional", "inductor.mode=regional fsdp.reshard_after_forward=true"]


def on_two_ranks(function, *args):
    """What `function(world, *args)` returns on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, args)))
        keys = ("device=cpu", "nproc_per_node=2", "max_restarts=0")
        run = compose([f"run.dir={folder}", *(f"launch.{key}" for key in keys)])
        if status := launch(Job(run), "benchmarks.planning.plan_accuracy:do_job", own_folder=False):
            sys.exit(status)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(2)]


def do_job(job, world, supervisor):
    function, args = pickle.loads((job.folder / "call").read_bytes())
    with supervisor.busy("measuring"):
        (job.folder / str(world.rank)).write_bytes(pickle.dumps(function(world, *args)))


def planned(command):
    job = Job(compose(command))
    return make_plan(job, model_of(job), job.recipe.batch_shape(False), machine_for(job))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="added to every layout, such as model.dim=512")
    parser.add_argument("--rounds", type=int, default=7, help="timed steps of each layout")
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out the layouts that Inductor compiles"
    )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "measured.yaml"
        file.write_text(dump_yaml(plain(on_two_ranks(measure)[0])))
        print(f"```yaml\n{file.read_text()}```\n", flush=True)
        base = [*BASE, *given.overrides, f"hardware={file}"]
        job = Job(compose(base))
        found, _ = search(job, model_of(job), False, machine_for(job), (), lambda _: None)
        chosen = [" ".join(overrides) for overrides, _ in found]
        layouts = list(dict.fromkeys([*LAYOUTS, *chosen, *([] if given.no_compile else COMPILED)]))
        commands = [[*base, *layout.split()] for layout in layouts]
        plans = list(map(planned, commands))
        ranks = on_two_ranks(observe_and_time, commands, given.rounds)

    print("| layout | collectives, MB | exact | peak MiB: plan, run | error | step ms: plan, run | error |")
    print("|---|---|---|---|---|---|---|")
    seconds, missed = dict(zip(layouts, ranks[0][1], strict=True)), False
    for index, (layout, plan) in enumerate(zip(layouts, plans, strict=True)):
        pairs = [(plan.ranks[rank % len(plan.ranks)], *ranks[rank][0][index]) for rank in range(2)]
        exact = all({k: tuple(v) for k, v in own.clock.traffic.items()} == seen for own, seen, _ in pairs)
        peak, real = max(
            ((own.peak_bytes, real) for own, _, real in pairs), key=lambda p: abs(p[0] / p[1] - 1)
        )
        count, size = map(sum, zip(*pairs[0][1].values(), strict=True))
        memory_error, time_error = peak / real - 1, plan.step_s / seconds[layout] - 1
        missed |= not exact or abs(memory_error) > 0.05 or abs(time_error) > 0.25
        print(
            f"| `{layout}` | {count}, {size / 1e6:.1f} | {'yes' if exact else 'NO'} "
            f"| {peak / 2**20:.1f}, {real / 2**20:.1f} | {memory_error:+.1%} "
            f"| {1e3 * plan.step_s:.0f}, {1e3 * seconds[layout]:.0f} | {time_error:+.0%} |"
        )
    fastest = min((layout for layout in layouts if layout not in COMPILED), key=seconds.get)
    behind = seconds[chosen[0]] / seconds[fastest] - 1
    print(f"\nThe search chose `{chosen[0]}`, which ran {behind:.1%} behind the fastest, `{fastest}`.")
    return int(missed or behind > 0.10)


if __name__ == "__main__":
    sys.exit(main())
