"""A whole LoRA job on a Qwen3.5 shape beside TRL's `SFTTrainer` with PEFT, on CPUs in fp32.

    python -m benchmarks hybrid [--chats 48] [CONTENDER...]

It needs `pip install trl`. The model has four layers of Qwen3.5-0.8B, with random weights. Its vocabulary,
SmolLM2's, is cut in about the same proportion. Each contender has all cores to itself, and trains one epoch
of the same chats, on the answers alone. A job lasts from the start of its process until it has ended.
Memory is the peak of all its processes together. Caches begin empty. It exits with 1 on a missed target.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.harness.whole_job import calling, race, trl_settings, write_steps

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
RANK, RATE, SEQ_LEN, CHATS_IN_A_STEP = 16, 1e-4, 1024, 4
TARGET = 2


def prepare(folder: Path, num_chats: int) -> None:
    """Lengths are log-normal, with a median of 180 words. A third of a chat is its question."""
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **SHAPE, eos_token_id=tokenizer.eos_token_id)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    draw, words, chats = random.Random(0), re.findall("[a-z]+", " ".join(topics.values())), []
    for _ in range(num_chats):
        length = min(max(int(draw.lognormvariate(5.2, 0.8)), 12), 750)
        start = draw.randrange(len(words) - length)
        question, answer = words[start : start + length // 3], words[start + length // 3 : start + length]
        parts = {"user": question, "assistant": answer}
        chats.append([{"role": role, "content": " ".join(part)} for role, part in parts.items()])
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    lengths = [len(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in chats]
    (folder / "lengths.json").write_text(json.dumps(lengths))


def train_with_trl(folder: Path, run_dir: Path, micro_batch_size: int) -> None:
    """It does not pack, since on CPUs both its attention and its recurrence would join the packed chats."""
    import datasets
    import peft
    import transformers
    import trl

    from benchmarks.harness.trl_clock import StepClock
    from hyperlaunch.distributed.device import keep_freed_memory

    keep_freed_memory()  # as hyperlaunch's ranks do
    config = trl.SFTConfig(
        **trl_settings(run_dir, micro_batch_size, CHATS_IN_A_STEP),
        train_sampling_strategy="group_by_length" if micro_batch_size > 1 else "random",
        num_train_epochs=1,
        learning_rate=RATE,
    )
    chats = [json.loads(line)["messages"] for line in (folder / "chats.jsonl").read_text().splitlines()]
    data = datasets.Dataset.from_list([{"prompt": chat[:1], "completion": chat[1:]} for chat in chats])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype="float32")
    lora, clock = peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM"), StepClock()
    trainer = trl.SFTTrainer(model, args=config, train_dataset=data, peft_config=lora, callbacks=[clock])
    trainer.train()
    write_steps(run_dir, clock.seconds, trainer.state.log_history)


def trl_command(micro_batch_size: int, folder: Path, run_dir: Path) -> list[str]:
    return calling("benchmarks.throughput.hybrid.train_with_trl", folder, run_dir, micro_batch_size)


def hyperlaunch_command(more: str, folder: Path, run_dir: Path) -> list[str]:
    keys = f"lora.rank={RANK} optimizer.lr={RATE} train.epochs=1 train.seq_len={SEQ_LEN}"
    keys += f" train.global_batch_size=1 launch.device=cpu launch.nproc_per_node=1 {more}"
    paths = [f"model.pretrained={folder}/model", f"data.path={folder}/chats.jsonl", f"run.dir={run_dir}"]
    return [sys.executable, "-m", "hyperlaunch", *keys.split(), *paths]


CONTENDERS = {
    "trl1": ("TRL, 1 chat at a time", partial(trl_command, 1)),
    "ours": ("hyperlaunch", partial(hyperlaunch_command, "")),
    "trl4": ("TRL, 4 chats of like lengths at a time", partial(trl_command, 4)),
    "compiled": ("hyperlaunch, compiled", partial(hyperlaunch_command, "inductor.mode=regional")),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("contenders", nargs="*", help=", ".join(CONTENDERS))
    parser.add_argument("--chats", type=int, default=48)
    given = parser.parse_args()
    if unknown := set(given.contenders) - CONTENDERS.keys():
        parser.error(f"{unknown.pop()} is none of {', '.join(CONTENDERS)}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(calling("benchmarks.throughput.hybrid.prepare", folder, given.chats), check=True)
        lengths = json.loads((folder / "lengths.json").read_text())
        print(f"{sum(lengths):,} tokens in chats of {min(lengths)} to {max(lengths)}", end=", ")
        print(f"with a median of {statistics.median(lengths):.0f}.\n")
        chosen = (CONTENDERS[each] for each in given.contenders or CONTENDERS)
        return int(not race({title: partial(command, folder) for title, command in chosen}, folder, TARGET))


if __name__ == "__main__":
    sys.exit(main())
