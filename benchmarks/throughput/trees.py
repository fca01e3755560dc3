"""A whole LoRA job on ten-turn reasoning chats beside TRL with a sample for each turn, on CPUs in fp32.

    python -m benchmarks trees [--chats 3] [--seed 0] [CONTENDER...]

It needs `pip install trl`. The model is SmolLM2-135M-Instruct, with a template that drops the reasoning of
earlier turns, as Qwen3's does. Each contender has all cores to itself, starts from empty caches, trains one
epoch with about one chat in a step, and saves its adapter. It exits with 1 on a missed target.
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

MODEL, RANK, RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 1e-4
NUM_TURNS, SEQ_LEN, TARGET = 10, 1536, 2.5
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if loop.last and message.reasoning_content %}"
    "<think>\n{{ message.reasoning_content }}\n</think>\n\n"
    "{% endif %}{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_chats(file: Path, count: int, seed: int, scales: tuple[float, float] = (1, 1)) -> None:
    """On average a question has 15 words, its reasoning 45 and its answer 25, times a chat's own scale."""
    draw, words = random.Random(seed), re.findall("[a-z]+", " ".join(topics.values()))

    def text(mean: float) -> str:
        length = round(mean * draw.uniform(0.5, 1.5))
        start = draw.randrange(len(words) - length)
        return " ".join(words[start : start + length])

    def turn(scale: float) -> list[dict[str, str]]:
        answer = {"role": "assistant", "reasoning_content": text(45 * scale), "content": text(25 * scale)}
        return [{"role": "user", "content": text(15 * scale)}, answer]

    with file.open("w") as lines:
        for _ in range(count):
            scale = draw.uniform(*scales)
            messages = [message for _ in range(NUM_TURNS) for message in turn(scale)]
            lines.write(json.dumps({"messages": messages}) + "\n")


def train_with_trl(folder: Path, micro_batch_size: int, run_dir: Path) -> None:
    """It does not pack, since without flash attention its packed samples would attend to each other."""
    import datasets
    import peft
    import transformers
    import trl

    from benchmarks.harness.trl_clock import StepClock
    from hyperlaunch.distributed.device import keep_freed_memory

    keep_freed_memory()  # as hyperlaunch's ranks do
    config = trl.SFTConfig(
        **trl_settings(run_dir, micro_batch_size, NUM_TURNS),
        train_sampling_strategy="group_by_length" if micro_batch_size > 1 else "random",
        max_length=SEQ_LEN,
        num_train_epochs=1,
        learning_rate=RATE,
    )
    chats = [json.loads(line)["messages"] for line in (folder / "chats.jsonl").read_text().splitlines()]
    turns = [{"prompt": x[:at], "completion": [x[at]]} for x in chats for at in range(1, len(x), 2)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template, clock = TEMPLATE, StepClock()
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        args=config,
        train_dataset=datasets.Dataset.from_list(turns),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[clock],
    )
    trainer.train()
    write_steps(run_dir, clock.seconds, trainer.state.log_history)


def trl_command(micro_batch_size: int, folder: Path, run_dir: Path) -> list[str]:
    return calling("benchmarks.throughput.trees.train_with_trl", folder, micro_batch_size, run_dir)


def hyperlaunch_command(more: str, folder: Path, run_dir: Path) -> list[str]:
    keys = f"model.pretrained={MODEL} lora.rank={RANK} optimizer.lr={RATE} train.epochs=1 launch.device=cpu"
    keys += f" train.seq_len={SEQ_LEN} launch.nproc_per_node=1 {more}"
    paths = [f"data.path={folder}/chats.jsonl", f"data.chat_template={folder}/chat.jinja"]
    return [sys.executable, "-m", "hyperlaunch", *keys.split(), *paths, f"run.dir={run_dir}"]


CONTENDERS = {
    "trl1": ("TRL, 1 sample at a time", partial(trl_command, 1)),
    "ours": ("hyperlaunch", partial(hyperlaunch_command, "train.global_batch_size=1")),
    "trl2": ("TRL, 2 samples of like lengths at a time", partial(trl_command, 2)),
    "apart": (
        "hyperlaunch, `data.share_prefixes=false`",
        partial(hyperlaunch_command, "train.global_batch_size=3 data.share_prefixes=false"),
    ),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("contenders", nargs="*", help=f"{', '.join(CONTENDERS)} (default: all but the last)")
    parser.add_argument("--chats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if unknown := set(given.contenders) - CONTENDERS.keys():
        parser.error(f"{unknown.pop()} is none of {', '.join(CONTENDERS)}")
    download(MODEL)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_chats(folder / "chats.jsonl", given.chats, given.seed)
        (folder / "chat.jinja").write_text(TEMPLATE)
        chosen = (CONTENDERS[each] for each in given.contenders or list(CONTENDERS)[:-1])
        return int(not race({title: partial(command, folder) for title, command in chosen}, folder, TARGET))


if __name__ == "__main__":
    sys.exit(main())
