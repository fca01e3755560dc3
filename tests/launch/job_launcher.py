"""A launcher for the jobs of jobs.py: `python -m tests.launch.job_launcher MODULE:FUNCTION OVERRIDES`."""

import os
import sys
import time

from hyperlaunch.cli.status import status_of
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.launch.scheduled_keys import with_scheduled_keys
from hyperlaunch.launch.start import launch
from hyperlaunch.launch.torchrun.place import under_torchrun


def prepare(job, world_size):
    time.sleep(float(os.environ.get("PREPARE_S", 0)))


if __name__ == "__main__":
    entry, *overrides = sys.argv[1:]

    def command():
        return launch(Job(with_scheduled_keys(compose(overrides), overrides)), entry, preflight=prepare)

    if under_torchrun():
        from hyperlaunch.launch.torchrun.rank import this_rank

        sys.exit(this_rank().run(command, entry))
    sys.exit(status_of(command))
