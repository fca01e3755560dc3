"""A launcher for the jobs of jobs.py: `python -m tests.launch.job_launcher MODULE:FUNCTION OVERRIDES`."""

import os
import sys
import time

from hyperlaunch.cli.status import status_of
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.launch.start import launch


def prepare(job, world_size):
    time.sleep(float(os.environ.get("PREPARE_S", 0)))


if __name__ == "__main__":
    entry, *overrides = sys.argv[1:]
    sys.exit(status_of(lambda: launch(Job(compose(overrides)), entry, preflight=prepare)))
