"""Kill ranks and launchers at random moments, and compare each run with an undisturbed one.

    python -m benchmarks faults [--kills 50] [--kills-per-run 5] [--seed 0] [OVERRIDES]

A kill is SIGKILL to a random rank or to the launcher, which is then started again. It comes during
start-up, during training, or while a checkpoint is being written. The exit status is 1 unless every run
finishes with the undisturbed run's losses, bit for bit, with each step once, and leaves no process.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.launch.kills import MOMENTS, run_trials


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--kills-per-run", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        kills, failures = run_trials(
            Path(folder), given.kills, given.kills_per_run, given.seed, given.overrides
        )
    print(f"\n{'killed':10}" + "".join(f"{moment:>10}" for moment in MOMENTS))
    for victim in ("rank", "launcher"):
        print(f"{victim:10}" + "".join(f"{kills[victim, moment]:10}" for moment in MOMENTS))
    print(*failures, f"{kills.total()} kills, {len(failures)} runs went wrong.", sep="\n")
    return int(bool(failures) or kills.total() < given.kills)


if __name__ == "__main__":
    sys.exit(main())
