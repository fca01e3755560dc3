"""`hyperlaunch verify`."""

from dataclasses import replace

from hyperlaunch.cli.commands import Parser
from hyperlaunch.config.compose import compose
from hyperlaunch.config.schema.run import Run
from hyperlaunch.data.load import check_sources
from hyperlaunch.launch.machine import choose_ranks
from hyperlaunch.launch.notices import say
from hyperlaunch.launch.start import launch
from hyperlaunch.runtime.toolchain import check_toolchain


def main(args: list[str]) -> int:
    run = compose(Parser("verify").parse(args).overrides)
    check_sources(run.data)
    from hyperlaunch.plan.packing import with_safe_packing
    from hyperlaunch.verify.scale_down import on_one_node, scaled_down

    run = with_safe_packing(run, say)
    if run.launch.node_counts[-1] > 1 and run.launch.rdzv_endpoint is None:
        run = on_one_node(run)
        say(
            "There is no launch.rdzv_endpoint, so this runs on one node, "
            f"with {run.launch.nproc_per_node} ranks."
        )
    entry = "verify"
    if smaller := scaled_down(run):
        run, entry = smaller, "verify_on_random_tokens"
        say(
            "The model is too large to verify on this machine. "
            "Verifying a narrower one with the same layers, "
            f"heads and layout: dim {run.model.dim}, {run.train.seq_len} random tokens in a sequence."
        )
    run = replace(run, launch=replace(run.launch, max_restarts=0))
    return launch(run, f"hyperlaunch.verify.compare:{entry}", preflight=_preflight, own_folder=False)


def _preflight(run: Run, world_size: int) -> None:
    check_toolchain(run.pass_config, choose_ranks(run.launch, run.pass_config)[0])
