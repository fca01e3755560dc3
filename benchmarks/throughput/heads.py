"""Whole jobs of `objective=classify` and `reward`, beside the Trainer of `transformers` and TRL's.

    python -m benchmarks heads [classify] [reward] [--texts 256] [--pairs 16] [--prompt-words 100]

It needs `pip install trl`. DistilBERT classifies texts of about 40 words, 32 in a step, and their lengths
vary as those of reviews do. SmolLM2-135M learns pairs with answers of about 50 words, 4 in a step. Each
contender has all cores to itself, starts from empty caches, trains one epoch in fp32, and saves a checkpoint.
Each draws its own head, so the first losses differ. It exits with 1 on a missed target.
"""

import argparse
import json
import random
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.harness.whole_job import calling, download, race, trl_settings, write_steps
from benchmarks.throughput.dpo import ANSWER_WORDS, PAIRS_IN_A_STEP, write_pairs
from benchmarks.throughput.dpo import MODEL as DECODER

ENCODER, RATE, TARGET = "distilbert/distilbert-base-uncased", 2e-5, 2
TEXTS_IN_A_STEP, MOST_TOKENS = 32, 512


def write_texts(file: Path, count: int) -> None:
    """The words are from Python's language reference."""
    draw, words = random.Random(0), re.findall("[a-z]+", " ".join(topics.values()))
    with file.open("w") as lines:
        for _ in range(count):
            length, start = (
                min(round(draw.lognormvariate(3.4, 0.8)) + 1, 400),
                draw.randrange(len(words) - 400),
            )
            text = " ".join(words[start : start + length])
            lines.write(json.dumps({"text": text, "label": int(" class " in text)}) + "\n")


def train_rival(job: str, file: Path, micro_batch_size: int, by_length: bool, run_dir: Path) -> None:
    import datasets
    import transformers

    from benchmarks.harness.trl_clock import StepClock
    from hyperlaunch.distributed.device import keep_freed_memory

    keep_freed_memory()  # as hyperlaunch's ranks do
    name, step_size = (ENCODER, TEXTS_IN_A_STEP) if job == "classify" else (DECODER, PAIRS_IN_A_STEP)
    settings = trl_settings(run_dir, micro_batch_size, step_size)
    settings |= {"num_train_epochs": 1, "learning_rate": RATE}
    settings |= {"train_sampling_strategy": "group_by_length"} if by_length else {}
    records = datasets.Dataset.from_list(list(map(json.loads, file.read_text().splitlines())))
    tokenizer, clock = transformers.AutoTokenizer.from_pretrained(name), StepClock()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, dtype="float32", num_labels=2 if job == "classify" else 1
    )
    if job == "classify":
        records = records.map(lambda rows: tokenizer(rows["text"], truncation=True), batched=True)
        make, config = transformers.Trainer, transformers.TrainingArguments(**settings)
    else:
        import trl

        make, config = trl.RewardTrainer, trl.RewardConfig(**settings)
    trainer = make(model, args=config, train_dataset=records, processing_class=tokenizer, callbacks=[clock])
    trainer.train()
    write_steps(run_dir, clock.seconds, trainer.state.log_history)


def ours(keys: str, file: Path, run_dir: Path) -> list[str]:
    keys += f" optimizer.lr={RATE} train.epochs=1 launch.device=cpu launch.nproc_per_node=1"
    return [sys.executable, "-m", "hyperlaunch", *keys.split(), f"data.path={file}", f"run.dir={run_dir}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", help="classify, reward")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--prompt-words", type=int, default=100)
    given = parser.parse_args()
    if unknown := set(given.jobs) - {"classify", "reward"}:
        parser.error(f"{unknown.pop()} is neither classify nor reward")
    is_met = True
    for job in given.jobs or ("classify", "reward"):
        with tempfile.TemporaryDirectory() as name:
            file = Path(name, "records.jsonl")
            rival = partial(calling, "benchmarks.throughput.heads.train_rival", job, file)
            if job == "classify":
                download(ENCODER)
                write_texts(file, given.texts)
                keys = f"model.pretrained={ENCODER} train.seq_len={MOST_TOKENS} train.global_batch_size=3"
                rivals = {
                    "Trainer, 32 texts at a time": partial(rival, 32, False),
                    "Trainer, 8 at a time, grouped by length": partial(rival, 8, True),
                }
            else:
                download(DECODER)
                write_pairs(file, given.pairs, 0, given.prompt_words)
                seq_len = 64 * round(1.25 * PAIRS_IN_A_STEP * (given.prompt_words + 2 * ANSWER_WORDS) / 64)
                keys = f"model.pretrained={DECODER} train.seq_len={seq_len} train.global_batch_size=1"
                rivals = {"TRL, 1 pair at a time": partial(rival, 1, False)}
            print(f"\n{job}\n")
            contenders = {"hyperlaunch": partial(ours, f"objective={job} {keys}", file), **rivals}
            is_met &= race(contenders, Path(name), TARGET)
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
