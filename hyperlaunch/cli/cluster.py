"""`hyperlaunch compose`, `slurm`, `kubernetes` and `doctor`, which get machines ready for a run."""

import os
from pathlib import Path

from hyperlaunch.cli.commands import Parser
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.places import SUFFIXES, absolute
from hyperlaunch.config.schema.checks import check_shape, check_training
from hyperlaunch.errors import InputError


def compose_file(args: list[str]) -> int:
    from hyperlaunch.launch.cluster.compose import compose_file

    overrides = Parser("compose").parse(args).overrides
    print(compose_file(_checked(overrides).recipe, overrides), end="")
    return 0


def slurm(args: list[str]) -> int:
    from hyperlaunch.launch.cluster.slurm import slurm_script

    overrides = Parser("slurm").parse(args).overrides
    print(slurm_script(_checked(overrides).recipe, overrides), end="")
    return 0


def kubernetes(args: list[str]) -> int:
    from hyperlaunch.launch.kubernetes.manifest import manifest
    from hyperlaunch.launch.kubernetes.options import DEFAULT_SECRET, Claim, Options

    parser = Parser("kubernetes")
    parser.add_argument("--image", help="hyperlaunch's image, in a registry that the cluster can reach")
    parser.add_argument(
        "--volume",
        action="append",
        default=[],
        metavar="CLAIM:PATH",
        help="mount a PersistentVolumeClaim; may be given several times",
    )
    parser.add_argument(
        "--secret", default=DEFAULT_SECRET, metavar="NAME", help="the Secret whose keys become variables"
    )
    parser.add_argument("--service-account", metavar="NAME", help="the pods' identity, as for a bucket")
    given = parser.parse(args)
    options = Options(given.image, given.secret, given.service_account, list(map(Claim.parse, given.volume)))
    run = compose(given.overrides)
    check_shape(run)
    check_training(run)
    print(manifest(run, given.overrides, options), end="")
    return 0


def doctor(args: list[str]) -> int:
    parser = Parser("doctor")
    parser.add_argument("--measure", metavar="FILE", help="time this machine, for `plan hardware=FILE`")
    measure = parser.parse(args).measure
    file = None if measure is None else _new_hardware_file(measure)

    from rich.console import Console

    from hyperlaunch.launch.doctor import doctor

    status = doctor(Console())
    if file:
        from hyperlaunch.plan.measure import measure_into

        measure_into(file)
        print(f"Wrote {measure}. Plan with hardware={measure}.")
    return status


def _checked(overrides: list[str]) -> Job:
    """What a look at the files can refuse should not wait in a queue first."""
    run = compose(overrides)
    check_shape(run)

    from hyperlaunch.data.load import check_sources
    from hyperlaunch.hub.model_files import local_model

    check_sources(run.data, runs_here=False)
    if run.model.pretrained is not None:
        local_model(run.model.pretrained, run.model.revision)
    return Job(run)


def _new_hardware_file(name: str) -> Path:
    file = Path(absolute(name, Path.cwd()))
    if file.suffix.lower() not in SUFFIXES or not os.path.isdir(file.parent):
        raise InputError(f"--measure {name}: name a .yaml file in a folder that exists.")
    if os.path.lexists(file):
        raise InputError(f"--measure {name}: the file exists. Remove it, or name another.")
    return file
