"""A whole job of `objective=grpo` beside TRL's `GRPOTrainer`, on all of SmolLM2-135M in fp32.

    python -m benchmarks grpo [--steps 3] [--prompts-per-step 2] [CONTENDER...]
    python -m benchmarks grpo --prompt-tokens 24 --answer-tokens 128 --steps 2

It needs `pip install trl`. A prompt has 256 tokens, and 8 answers of up to 24. All prompts have one length,
so TRL pads none. Each contender has all cores to itself, starts from empty caches, samples without a server,
makes one update in each step with no KL term, and saves a checkpoint. The target holds for the default
lengths, and the benchmark exits with 1 if it is missed.
"""

import argparse
import json
import random
import re
import sys
import tempfile
from dataclasses import astuple, dataclass, fields
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.harness.grpo_reward import checksum
from benchmarks.harness.whole_job import calling, download, race, trl_settings, write_steps

MODEL, RATE, TARGET, GROUP_SIZE = "HuggingFaceTB/SmolLM2-135M", 1e-6, 2, 8
CONTENDERS = {"trl1": "TRL, 1 answer at a time", "ours": "hyperlaunch", "trl8": "TRL, 8 answers at a time"}


@dataclass(frozen=True)
class Sizes:
    steps: int = 3
    prompts_per_step: int = 2
    prompt_tokens: int = 256
    answer_tokens: int = 24


def write_prompts(file: Path, sizes: Sizes) -> None:
    """The words are from Python's language reference."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    ids = tokenizer.encode(" ".join(re.findall("[a-z]+", " ".join(topics.values())))).ids
    draw, prompts = random.Random(0), []
    while len(prompts) < sizes.steps * sizes.prompts_per_step:
        start = draw.randrange(len(ids) - sizes.prompt_tokens)
        text = tokenizer.decode(ids[start : start + sizes.prompt_tokens])
        if len(tokenizer.encode(text).ids) == sizes.prompt_tokens:
            prompts.append({"prompt": text})
    file.write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))


def train_with_trl(file: Path, given: tuple[int, ...], micro_batch_size: int, run_dir: Path) -> None:
    import datasets
    import transformers
    import trl

    from benchmarks.harness.trl_clock import StepClock
    from hyperlaunch.distributed.device import keep_freed_memory

    keep_freed_memory()  # as hyperlaunch's ranks do
    sizes = Sizes(*given)
    config = trl.GRPOConfig(
        **trl_settings(run_dir, micro_batch_size, sizes.prompts_per_step * GROUP_SIZE),
        num_generations=GROUP_SIZE,
        max_completion_length=sizes.answer_tokens,
        max_steps=sizes.steps,
        learning_rate=RATE,
        pad_to_multiple_of=None,
    )
    prompts = datasets.Dataset.from_list(list(map(json.loads, file.read_text().splitlines())))
    model, clock = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), StepClock()
    trainer = trl.GRPOTrainer(model, checksum, args=config, train_dataset=prompts, callbacks=[clock])
    trainer.train()
    write_steps(run_dir, clock.seconds, trainer.state.log_history)


def command_of(contender: str, file: Path, sizes: Sizes, run_dir: Path) -> list[str]:
    if contender.startswith("trl"):
        arguments = file, astuple(sizes), int(contender[3:]), run_dir
        return calling("benchmarks.throughput.grpo.train_with_trl", *arguments)
    keys = f"model.pretrained={MODEL} objective=grpo optimizer.lr={RATE} train.steps={sizes.steps}"
    keys += f" objective.rewards=[{checksum.__module__}.checksum] objective.group_size={GROUP_SIZE}"
    keys += (
        f" objective.prompts_per_step={sizes.prompts_per_step} generation.max_tokens={sizes.answer_tokens}"
    )
    keys += f" train.seq_len={sizes.prompt_tokens + GROUP_SIZE * sizes.answer_tokens}"
    keys += " launch.device=cpu launch.nproc_per_node=1"
    return [sys.executable, "-m", "hyperlaunch", *keys.split(), f"data.path={file}", f"run.dir={run_dir}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("contenders", nargs="*", help=", ".join(CONTENDERS))
    for size in fields(Sizes):
        parser.add_argument(f"--{size.name.replace('_', '-')}", type=int, default=size.default)
    given = parser.parse_args()
    if unknown := set(given.contenders) - CONTENDERS.keys():
        parser.error(f"{unknown.pop()} is none of {', '.join(CONTENDERS)}")
    sizes = Sizes(*(getattr(given, size.name) for size in fields(Sizes)))
    has_target = (sizes.prompt_tokens, sizes.answer_tokens) == (Sizes.prompt_tokens, Sizes.answer_tokens)
    download(MODEL)
    with tempfile.TemporaryDirectory() as name:
        write_prompts(file := Path(name, "prompts.jsonl"), sizes)
        chosen = given.contenders or CONTENDERS
        commands = {CONTENDERS[each]: partial(command_of, each, file, sizes) for each in chosen}
        return int(not race(commands, Path(name), TARGET) and has_target)


if __name__ == "__main__":
    sys.exit(main())
