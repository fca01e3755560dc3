"""How long a run of one step takes, from its command to its end, beside `import torch`.

    python -m benchmarks start [--rounds 3] [OVERRIDES]

The first round begins with an empty cache, which the others then find. It exits with 1 on a missed target.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.whole_job import measure

TARGET = 4  # times as long as the import, for a warm run of tiny


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="in place of +recipe=tiny")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    train = [sys.executable, "-m", "hyperlaunch", *(given.overrides or ["+recipe=tiny"]), "train.steps=1"]
    runs, imports = [], []
    with tempfile.TemporaryDirectory() as name:
        for number in range(1 + given.rounds):
            imports.append(measure([sys.executable, "-c", "import torch"], Path(name))[0])
            runs.append(measure([*train, f"run.dir={name}/run{number}"], Path(name))[0])
    cold, warm, unit = runs[0], statistics.median(runs[1:]), statistics.median(imports)
    print(f"`import torch` takes {unit:.1f} s, a cold run {cold:.1f} s, and a warm one {warm:.1f} s.")
    print(f"That is {warm / unit:.1f} times the import.")
    return int(not given.overrides and warm > TARGET * unit)


if __name__ == "__main__":
    sys.exit(main())
