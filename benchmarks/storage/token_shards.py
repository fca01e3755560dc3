"""The first step on token shards in a bucket, against that on shards of ten times the size.

Each launch has an empty cache and run folder. The S3 server is on loopback, in this process.
"""

import argparse
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.bucket_server import Bucket


def launch(bucket: Bucket, name: str) -> tuple[float, int, int, int]:
    """The seconds until the first step's row, the requests, the bytes fetched, and those in the cache."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "hyperlaunch", "+recipe=tiny", f"data.path={bucket.url}/{name}"]
        command += [f"run.dir={folder}/run", "train.steps=1", "inductor.mode=none", "launch.nproc_per_node=1"]
        environment = {key: x for key, x in os.environ.items() if not key.startswith(("AWS_", "FSSPEC_"))}
        environment |= bucket.environment() | {"HYPERLAUNCH_CACHE": f"{folder}/cache"}
        bucket.requests.clear()
        began = time.time()
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        seconds = Path(folder, "run/metrics.jsonl").stat().st_mtime - began
        on_disk = sum(file.stat().st_size for file in Path(folder, "cache/data").rglob("*") if file.is_file())
    return seconds, len(bucket.requests), sum(each.num_bytes for each in bucket.requests), on_disk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=200_000, help="in each of the small shards")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    sizes = {"small": args.tokens, "large": 10 * args.tokens}
    with Bucket() as bucket:
        for name, size in sizes.items():
            for shard in range(args.shards):
                np.save(file := io.BytesIO(), np.random.default_rng(shard).integers(0, 256, size, np.uint16))
                bucket.put(f"{name}/{shard:05}.npy", file.getvalue())
        rounds = [{name: launch(bucket, name) for name in sizes} for _ in range(args.rounds)]
    print("| corpus | first step | requests | fetched | in the data cache |\n|---|---|---|---|---|")
    for name, size in sizes.items():
        seconds, requests, fetched, on_disk = map(
            statistics.median, zip(*(x[name] for x in rounds), strict=True)
        )
        print(
            f"| {2 * size * args.shards / 1e6:,.1f} MB | {seconds:.2f} s | {requests:.0f} | "
            f"{fetched / 1e3:,.0f} kB | {on_disk / 1e3:,.1f} kB |"
        )


if __name__ == "__main__":
    main()
