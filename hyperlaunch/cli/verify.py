"""`hyperlaunch verify`."""

from dataclasses import replace

from hyperlaunch.cli.commands import Parser
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.data.load import check_sources
from hyperlaunch.engine.compiling import as_if_short
from hyperlaunch.engine.toolchain import check_toolchain
from hyperlaunch.launch.machine import choose_ranks
from hyperlaunch.launch.notices import say
from hyperlaunch.launch.scheduled_keys import with_torchruns_keys
from hyperlaunch.launch.start import launch
from hyperlaunch.launch.torchrun.place import under_torchrun
from hyperlaunch.train.resolve import resolve


def main(args: list[str]) -> int:
    overrides = Parser("verify").parse(args).overrides
    run = with_torchruns_keys(compose(overrides), overrides)
    check_sources(run.data)
    from hyperlaunch.verify.scale_down import on_one_node, scaled_down

    job, entry = resolve(Job(run)), "verify"
    if run.launch.node_counts[-1] > 1 and run.launch.rdzv_endpoint is None and not under_torchrun():
        job = on_one_node(job)
        count = job.recipe.launch.nproc_per_node
        say(f"There is no launch.rdzv_endpoint, so this runs on one node, with {count} ranks.")
    if smaller := scaled_down(job):
        job, entry = smaller, "verify_on_random_tokens"
        say(
            "The model is too large to verify on this machine. Verifying a narrower one with the same "
            f"layers, heads and layout: dim {job.model.config.dim}, {job.model.seq_len} random tokens in a "
            "sequence."
        )
    job = job.with_sections(launch=replace(job.recipe.launch, max_restarts=0))
    return launch(job, f"hyperlaunch.verify.compare:{entry}", preflight=_preflight, own_folder=False)


def _preflight(job: Job, world_size: int) -> None:
    device, _ = choose_ranks(job.recipe.launch, job.engine.passes)
    if not job.engine.is_eager:
        check_toolchain(as_if_short(job, device).engine.passes, device)
