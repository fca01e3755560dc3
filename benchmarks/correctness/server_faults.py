"""Kill ranks, launchers and the sampling server of a GRPO run, and compare it with an undisturbed one.

    python -m benchmarks server_faults [--kills 20] [--kills-per-run 10] [--seed 0] [OVERRIDES]

The server is that of the tests, which speaks vLLM's protocol and starts again with other weights than the
run's. It gets whole weights, or adapters with lora.rank=4. The exit status is 1 unless every run finishes
with the undisturbed run's answers and losses, bit for bit, with each step once and no stored answer sampled
again, and leaves no process.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.launch.kills import run_trials
from tests.sampling.served_kills import ServedTrial


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--kills-per-run", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    overrides = [f"train.steps={8 * (given.kills_per_run + 1)}", *given.overrides]
    with tempfile.TemporaryDirectory() as folder:
        kills, failures = run_trials(
            Path(folder), given.kills, given.kills_per_run, given.seed, overrides, ServedTrial
        )
    for (victim, moment), count in sorted(kills.items()):
        print(f"{victim:10}{moment:10}{count:3}")
    print(*failures, f"{kills.total()} kills, {len(failures)} runs went wrong.", sep="\n")
    return int(bool(failures) or kills.total() < given.kills)


if __name__ == "__main__":
    sys.exit(main())
