"""How preparing data scales, and how near it comes to the tokenizer's own speed.

    python -m benchmarks data_preparation [--megabytes 5] [--formats jsonl txt] [--tokenizer FOLDER_OR_ID]

Each format is prepared at two sizes, ten times apart, in a fresh process with an empty cache. That time
covers everything from the files to packed samples, loading the tokenizer included. The rival is the
tokenizer's fastest batch call alone, on the same texts, already in memory, at the better of two batch sizes.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.data import DataConfig, FieldsConfig
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.schema.training import TrainConfig
from hyperlaunch.data.corpus.passages import read_samples, text_passages
from hyperlaunch.data.records.findings import Findings
from hyperlaunch.data.sources.files import default_source
from hyperlaunch.data.tokenizer import load_tokenizer
from hyperlaunch.data.tokenizer_files import find_tokenizer
from hyperlaunch.tasks.build import build_task

FILES = {"jsonl": "text.jsonl", "txt": "text.txt", "parquet": "text.parquet", "chat": "chat.jsonl"}


def texts(num_chars: int) -> Iterator[str]:
    """Stretches of the standard library, 200 to 4,000 characters long."""
    corpus = "".join(file.read_text("utf-8") for file in default_source().files)
    draw = random.Random(0)
    while num_chars > 0:
        start, length = draw.randrange(len(corpus) - 4000), draw.randint(200, 4000)
        num_chars -= length
        yield corpus[start : start + length]


def write(file: Path, kind: str, num_chars: int) -> None:
    stream = texts(num_chars)
    if kind == "parquet":
        import pyarrow.parquet

        with pyarrow.parquet.ParquetWriter(file, pyarrow.schema({"text": pyarrow.string()})) as writer:
            while group := list(islice(stream, 1000)):
                writer.write_table(pyarrow.table({"text": group}))
        return
    with file.open("w", encoding="utf-8") as out:
        for text in stream:
            quarters = [text[i * len(text) // 4 : (i + 1) * len(text) // 4] for i in range(4)]
            turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(quarters)]
            record = {"messages": turns} if kind == "chat" else {"text": text}
            out.write((text if kind == "txt" else json.dumps(record)) + "\n")


def prepare(file: Path, tokenizer: str) -> dict[str, float]:
    run = Run(data=DataConfig(path=(str(file),), tokenizer=tokenizer), train=TrainConfig(seq_len=4096))
    job = Job(run)
    start = time.perf_counter()
    build_task(job.task).load_data(job.data, None, None)
    seconds = time.perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    return {"seconds": seconds, "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}


def tokenize_only(file: Path, tokenizer: str) -> dict[str, float]:
    import tokenizers

    files = find_tokenizer(DataConfig(tokenizer=tokenizer), None)
    loaded = load_tokenizer(files)
    if file.suffix == ".txt":
        read = text_passages(file, loaded, lambda count: None)
    else:
        reader = read_samples(file, FieldsConfig(), loaded, Findings())
        read = reader.passages(reader.records(lambda count: None))
    passages = [passage.text for passage in read]
    rival = tokenizers.Tokenizer.from_file(str(files.main))
    rival = rival.compile() if hasattr(rival, "compile") else rival
    encode = getattr(rival, "encode_batch_fast", rival.encode_batch)
    times = []
    for size in (128, 1024):
        start = time.perf_counter()
        for at in range(0, len(passages), size):
            encode(passages[at : at + size], add_special_tokens=False)
        times.append(time.perf_counter() - start)
    return {"seconds": min(times)}


def in_fresh_process(job: str, file: Path, tokenizer: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "benchmarks", "data_preparation"]
        command += ["--tokenizer", tokenizer, "--job", job, str(file)]
        return json.loads(subprocess.check_output(command, env=os.environ | {"HYPERLAUNCH_CACHE": cache}))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabytes", type=float, default=5, help="the smaller size")
    parser.add_argument("--formats", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=1, help="the table shows medians")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        job = {"prepare": prepare, "tokenize": tokenize_only}[args.job[0]]
        print(json.dumps(job(Path(args.job[1]), args.tokenizer)))
        return

    import tokenizers

    tokenizer = str(find_tokenizer(DataConfig(tokenizer=args.tokenizer), None).main)
    small, large = args.megabytes, 10 * args.megabytes
    print(f"{args.tokenizer}, tokenizers {tokenizers.__version__}, {os.cpu_count()} cores\n")
    print(
        f"| format | {small:g} MB | {large:g} MB | time ratio | peak MiB | tokenizer alone | of its speed |"
    )
    print("|---" * 7 + "|")
    for kind in args.formats:
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, f"{size}-{FILES[kind]}") for size in (small, large)]
            for file, size in zip(files, (small, large), strict=True):
                write(file, kind, int(size * 1e6))
            jobs = [("prepare", files[0]), ("prepare", files[1]), ("tokenize", files[1])]
            rounds = [[in_fresh_process(*job, tokenizer) for job in jobs] for _ in range(args.repeats)]
        short, long, alone = (statistics.median(one[at]["seconds"] for one in rounds) for at in range(3))
        peaks = " and ".join(f"{max(one[at]['peak_bytes'] for one in rounds) / 2**20:.0f}" for at in range(2))
        print(
            f"| {kind} | {short:.2f} s | {long:.2f} s | {long / short:.1f} | {peaks} | {alone:.2f} s "
            f"| {alone / long:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
