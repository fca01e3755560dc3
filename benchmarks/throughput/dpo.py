"""A whole job of `objective=dpo` beside TRL's `DPOTrainer`, on all of SmolLM2-135M in fp32.

    python -m benchmarks dpo [--pairs 24] [--seed 0] [--prompt-words 50] [CONTENDER...]

It needs `pip install trl`. An answer has about 50 words, and a step about four pairs. Each contender has all
cores to itself, starts from empty caches, computes the reference, trains one epoch, and saves a checkpoint.
The first loss must be ln 2 = 0.693. It exits with 1 on a missed target.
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

MODEL, RATE, TARGET = "HuggingFaceTB/SmolLM2-135M", 1e-6, 2
PAIRS_IN_A_STEP, ANSWER_WORDS = 4, 50


def write_pairs(file: Path, count: int, seed: int, prompt_words: int) -> None:
    """The words are from Python's language reference. Each part has 2/3 to 4/3 of its mean."""
    draw, words = random.Random(seed), re.findall("[a-z]+", " ".join(topics.values()))

    def text(mean: int) -> str:
        length = round(mean * draw.uniform(2 / 3, 4 / 3))
        start = draw.randrange(len(words) - length)
        return " " + " ".join(words[start : start + length])

    means = {"prompt": prompt_words, "chosen": ANSWER_WORDS, "rejected": ANSWER_WORDS}
    pairs = ({part: text(mean) for part, mean in means.items()} for _ in range(count))
    file.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def train_with_trl(file: Path, micro_batch_size: int, run_dir: Path) -> None:
    import datasets
    import transformers
    import trl

    from benchmarks.harness.trl_clock import StepClock
    from hyperlaunch.distributed.device import keep_freed_memory

    keep_freed_memory()  # as hyperlaunch's ranks do
    config = trl.DPOConfig(
        **trl_settings(run_dir, micro_batch_size, PAIRS_IN_A_STEP),
        precompute_ref_log_probs=True,
        num_train_epochs=1,
        learning_rate=RATE,
    )
    pairs = datasets.Dataset.from_list(list(map(json.loads, file.read_text().splitlines())))
    model, clock = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), StepClock()
    trainer = trl.DPOTrainer(model, args=config, train_dataset=pairs, callbacks=[clock])
    trainer.train()
    write_steps(run_dir, clock.seconds, trainer.state.log_history)


def command_of(contender: str, file: Path, prompt_words: int, run_dir: Path) -> list[str]:
    if contender.startswith("trl"):
        return calling("benchmarks.throughput.dpo.train_with_trl", file, int(contender[3:]), run_dir)
    seq_len = 64 * round(1.25 * PAIRS_IN_A_STEP * (prompt_words + 2 * ANSWER_WORDS) / 64)
    keys = f"model.pretrained={MODEL} objective=dpo optimizer.lr={RATE} train.epochs=1 launch.device=cpu"
    keys += f" train.seq_len={seq_len} train.global_batch_size=1 launch.nproc_per_node=1"
    return [sys.executable, "-m", "hyperlaunch", *keys.split(), f"data.path={file}", f"run.dir={run_dir}"]


CONTENDERS = {"trl1": "TRL, 1 pair at a time", "ours": "hyperlaunch", "trl4": "TRL, 4 pairs at a time"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("contenders", nargs="*", help=", ".join(CONTENDERS))
    parser.add_argument("--pairs", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--prompt-words", type=int, default=ANSWER_WORDS)
    given = parser.parse_args()
    if unknown := set(given.contenders) - CONTENDERS.keys():
        parser.error(f"{unknown.pop()} is none of {', '.join(CONTENDERS)}")
    download(MODEL)
    with tempfile.TemporaryDirectory() as name:
        file = Path(name, "pairs.jsonl")
        write_pairs(file, given.pairs, given.seed, given.prompt_words)
        chosen = given.contenders or CONTENDERS
        commands = {CONTENDERS[each]: partial(command_of, each, file, given.prompt_words) for each in chosen}
        return int(not race(commands, Path(name), TARGET))


if __name__ == "__main__":
    sys.exit(main())
