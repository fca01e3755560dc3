"""`hyperlaunch train`."""

from hyperlaunch.cli.commands import Parser
from hyperlaunch.cli.sweep import SWEEP_FLAGS, sweep
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.checks import check_layout, check_shape, check_training
from hyperlaunch.config.schema.run import Run
from hyperlaunch.errors import InputError
from hyperlaunch.launch.scheduled_keys import with_scheduled_keys
from hyperlaunch.launch.torchrun.place import under_torchrun


def main(args: list[str]) -> int:
    parser = Parser("train")
    parser.add_argument(*SWEEP_FLAGS, action="store_true")
    given = parser.parse(args)

    def job_of(run: Run) -> Job:
        return Job(with_scheduled_keys(run, given.overrides))

    if given.multirun and under_torchrun():
        raise InputError("A sweep starts new ranks for each run. Run it without torchrun, or leave out -m.")
    if given.multirun:
        return sweep(given.overrides, lambda run: _check(job_of(run)), lambda run: _start(job_of(run)))
    job = job_of(compose(given.overrides))
    _check(job)
    return _start(job)


def _check(job: Job) -> None:
    """What the config and a look at the files can refuse. A sweep asks this of every run first."""
    from hyperlaunch.data.load import check_sources

    run = job.recipe
    check_shape(run)
    check_training(run)
    if run.launch.nproc_per_node and len(counts := run.launch.node_counts) == 1:
        check_layout(run, run.launch.nproc_per_node * counts[0])
    check_sources(run.data)


def _start(job: Job) -> int:
    from hyperlaunch.launch.start import launch
    from hyperlaunch.train.preflight import preflight

    return launch(job, "hyperlaunch.train.trainer:train", preflight=preflight)
