"""`objective=dpo` beside TRL's `DPOTrainer`, on all of SmolLM2-135M in fp32. It needs `pip install trl`.

    python -m benchmarks dpo [--steps 5] [--rounds 1]

Each contender has a process and all cores to itself, and they take turns. A step has about four pairs, whose
prompts are as long as their answers. Both trainers compute the reference ahead of training, and that time
counts, as it does in a run of one epoch. The first step, and the first batch of the reference, do not.
"""

import argparse
import io
import json
import math
import multiprocessing
import random
import re
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

MODEL, PAIRS_IN_A_STEP, RATE = "HuggingFaceTB/SmolLM2-135M", 4, 1e-6


class Result(NamedTuple):
    """The seconds are those for one pair."""

    training_s: float
    reference_s: float
    first_loss: float
    peak_mib: float


def write_pairs(file: Path, count: int) -> None:
    """Each part has 35 to 70 words of Python's language reference."""
    draw, words = random.Random(0), re.findall("[a-z]+", " ".join(topics.values()))

    def text() -> str:
        start = draw.randrange(len(words) - 70)
        return " " + " ".join(words[start : start + draw.randint(35, 70)])

    pairs = ({part: text() for part in ("prompt", "chosen", "rejected")} for _ in range(count))
    file.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def timed(owner: Any, name: str) -> list[float]:
    """The seconds of each call of that method, from now on."""
    seconds, method = [], getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        started, result = time.perf_counter(), method(*args, **kwargs)
        seconds.append(time.perf_counter() - started)
        return result

    setattr(owner, name, wrapper)
    return seconds


def result_of(step_s: list[float], reference_s: list[float], num_pairs: int, first_loss: float) -> Result:
    for_a_pair = [statistics.median(each[1:]) * len(each) / num_pairs for each in (step_s, reference_s)]
    return Result(*for_a_pair, first_loss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def with_hyperlaunch(folder: Path, num_pairs: int) -> Result:
    from hyperlaunch.config.compose import compose
    from hyperlaunch.config.job import Job
    from hyperlaunch.distributed.world import World
    from hyperlaunch.engine.graph.engine import GraphEngine
    from hyperlaunch.launch.ranks.supervisor import Supervisor
    from hyperlaunch.train.trainer import train

    keys = f"model.pretrained={MODEL} objective=dpo optimizer.lr={RATE} launch.device=cpu train.epochs=1"
    keys += " train.seq_len=768 train.global_batch_size=1 checkpoint.async=false"
    run_dir, reference_s = Path(tempfile.mkdtemp(dir=folder)), timed(GraphEngine, "measure")
    run = compose([*keys.split(), f"data.path={folder / 'pairs.jsonl'}", f"run.dir={run_dir}"])
    with redirect_stdout(io.StringIO()):
        train(Job(run), World.join("cpu", 600), Supervisor(io.StringIO()))
    rows = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    return result_of([row["step_s"] for row in rows], reference_s, num_pairs, rows[0]["loss"])


def with_trl(micro_batch_size: int, folder: Path, num_pairs: int) -> Result:
    import datasets
    import transformers
    import trl

    from benchmarks.harness.trl_clock import StepClock
    from hyperlaunch.distributed.device import keep_freed_memory

    keep_freed_memory()  # as hyperlaunch's ranks do
    clock = StepClock()
    reference_s = timed(trl.DPOTrainer, "compute_ref_log_probs")
    config = trl.DPOConfig(
        output_dir=tempfile.mkdtemp(dir=folder),
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=PAIRS_IN_A_STEP // micro_batch_size,
        precompute_ref_log_probs=True,
        gradient_checkpointing=False,
        num_train_epochs=1,
        learning_rate=RATE,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
    )
    pairs = datasets.Dataset.from_list(
        list(map(json.loads, (folder / "pairs.jsonl").read_text().splitlines()))
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    with redirect_stdout(io.StringIO()):
        trainer = trl.DPOTrainer(model, args=config, train_dataset=pairs, callbacks=[clock])
        trainer.train()
    return result_of(clock.seconds, reference_s, num_pairs, float(trainer.state.log_history[0]["loss"]))


CONTENDERS: dict[str, Callable[[Path, int], Result]] = {
    "TRL, 1 pair at a time": partial(with_trl, 1),
    "hyperlaunch": with_hyperlaunch,
    "TRL, 4 pairs at a time": partial(with_trl, 4),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    num_pairs = args.steps * PAIRS_IN_A_STEP
    print(
        "| trainer | training, s a pair | reference, s a pair | pairs/s | peak MiB |\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as name:
        write_pairs(Path(name) / "pairs.jsonl", num_pairs)
        for title, contender in list(CONTENDERS.items()) * args.rounds:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                training_s, reference_s, loss, peak = process.submit(
                    contender, Path(name), num_pairs
                ).result()
            if not math.isclose(loss, math.log(2), rel_tol=1e-3):
                raise SystemExit(f"{title} begins with the loss {loss}, and not with ln 2.")
            rate = 1 / (training_s + reference_s)
            print(
                f"| {title} | {training_s:.2f} | {reference_s:.2f} | {rate:.2f} | {peak:,.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
