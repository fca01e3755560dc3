"""How the time and the memory of preparing pictures grow with their number.

    python -m benchmarks picture_preparation [--pictures 500]

Each form is prepared at two sizes, ten times apart, in a fresh process with an empty cache. A record has one
JPEG of 640 x 480 pixels and about 50 KB, and the processor is SmolVLM's. The seconds are those of all cores
together, from the files to packed samples, and leave out loading the processor.
"""

import argparse
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.data.pictures.processor import ProcessorSpec, load_processor
from hyperlaunch.hub.model_files import resolve_pretrained
from hyperlaunch.tasks.build import build_task

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
RECORD = {"prompt": "What is this?", "completion": "Noise."}


def write(folder: Path, count: int) -> dict[str, Path]:
    """The pictures differ in a comment behind their pixels."""
    import pyarrow.parquet

    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8))
    noise.resize((640, 480), Image.Resampling.BICUBIC).save(content := io.BytesIO(), "JPEG", quality=40)
    pictures = [content.getvalue() + b"%d" % number for number in range(count)]
    folder.mkdir()
    with (folder / "paths.jsonl").open("w") as file:
        for number, picture in enumerate(pictures):
            (folder / f"{number}.jpg").write_bytes(picture)
            print(json.dumps(RECORD | {"image": f"{number}.jpg"}), file=file)
    table = pyarrow.Table.from_pylist([RECORD | {"image": {"bytes": x, "path": None}} for x in pictures])
    pyarrow.parquet.write_table(table, folder / "bytes.parquet", row_group_size=100)  # as `datasets` does
    return {"paths in JSON Lines": folder / "paths.jsonl", "bytes in Parquet": folder / "bytes.parquet"}


def prepare(file: Path) -> dict[str, float]:
    keys = [f"model.pretrained={MODEL}", f"data.path={file}", "data.pictures=true", "train.seq_len=4096"]
    job, folder = Job(compose(keys)), resolve_pretrained(MODEL, weights=False)
    load_processor(ProcessorSpec.of(job.recipe.data, folder))
    before = sum(os.times()[:4])
    build_task(job.task).load_data(job.data, folder, None)
    status = Path("/proc/self/status").read_text()  # ru_maxrss would begin at the parent's
    peak = int(status.partition("VmHWM:")[2].split()[0])
    of_workers = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return {"seconds": sum(os.times()[:4]) - before, "peak": peak / 1024, "of_workers": of_workers / 1024}


def in_fresh_process(file: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "benchmarks", "picture_preparation", "--job", str(file)]
        return json.loads(subprocess.check_output(command, env=os.environ | {"HYPERLAUNCH_CACHE": cache}))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--pictures", type=int, default=500, help="the smaller number")
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        return print(json.dumps(prepare(args.job)))
    counts = args.pictures, 10 * args.pictures
    print(
        f"| form | {counts[0]:,} | {counts[1]:,} | time ratio | peak MiB | a worker's |\n" + "|---" * 6 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        few, many = (write(Path(folder, str(count)), count) for count in counts)
        for form in few:
            short, long = in_fresh_process(few[form]), in_fresh_process(many[form])
            short_s, long_s = short["seconds"], long["seconds"]
            times = f"{short_s:.1f} s | {long_s:.1f} s | {long_s / short_s:.1f}"
            peaks = " | ".join(f"{short[name]:.0f} and {long[name]:.0f}" for name in ("peak", "of_workers"))
            print(f"| {form} | {times} | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
