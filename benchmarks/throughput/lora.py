"""LoRA on packed chats beside TRL's `SFTTrainer` with PEFT, on SmolLM2-135M in fp32.

    python -m benchmarks lora [--steps 5] [--rounds 1] [--seed 0]

It needs `pip install trl`. The variable MODEL may name another chat model, or a folder.
Each contender has a process and all cores to itself, and they take turns. All train one epoch of the same
chats, on the answers alone. The rate is the median over the steps after the first, and counts no padding.
"""

import argparse
import io
import json
import multiprocessing
import os
import random
import re
import resource
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
RANK, RATE = 16, 1e-4
SEQ_LEN, CHATS_IN_A_STEP = 1024, 6


def write_chats(file: Path, count: int, seed: int = 0) -> None:
    """A question and its answer each have 20 to 100 words of Python's language reference."""
    draw, words = random.Random(seed), re.findall("[a-z]+", " ".join(topics.values()))

    def message(role: str) -> dict[str, str]:
        start = draw.randrange(len(words) - 100)
        return {"role": role, "content": " ".join(words[start : start + draw.randint(20, 100)])}

    chats = ({"messages": [message("user"), message("assistant")]} for _ in range(count))
    file.write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def read_chats(file: Path) -> list[list[dict[str, str]]]:
    return [json.loads(line)["messages"] for line in file.read_text().splitlines()]


def with_hyperlaunch(mode: str, file: Path) -> list[float]:
    """Each step's tokens a second."""
    from hyperlaunch.config.compose import compose
    from hyperlaunch.config.job import Job
    from hyperlaunch.distributed.world import World
    from hyperlaunch.launch.ranks.supervisor import Supervisor
    from hyperlaunch.train.trainer import train

    keys = f"model.pretrained={MODEL} lora.rank={RANK} optimizer.lr={RATE} launch.device=cpu train.epochs=1"
    keys += f" train.seq_len={SEQ_LEN} train.global_batch_size=1 checkpoint.async=false inductor.mode={mode}"
    run_dir = Path(tempfile.mkdtemp(dir=file.parent))
    run = compose([*keys.split(), f"data.path={file}", f"run.dir={run_dir}"])
    with redirect_stdout(io.StringIO()):
        train(Job(run), World.join("cpu", 600), Supervisor(io.StringIO()))
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [row["real_tokens_per_s"] for row in rows]


def with_trl(micro_batch_size: int, file: Path) -> list[float]:
    """It does not pack, since without flash attention its packed chats would attend to each other."""
    import datasets
    import peft
    import transformers
    import trl

    from benchmarks.harness.trl_clock import StepClock
    from hyperlaunch.distributed.device import keep_freed_memory

    keep_freed_memory()  # as hyperlaunch's ranks do
    config = trl.SFTConfig(
        output_dir=tempfile.mkdtemp(dir=file.parent),
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=CHATS_IN_A_STEP // micro_batch_size,
        gradient_checkpointing=False,
        num_train_epochs=1,
        learning_rate=RATE,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        disable_tqdm=True,
        logging_steps=1,
    )
    chats = datasets.Dataset.from_list([{"prompt": x[:1], "completion": x[1:]} for x in read_chats(file)])
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    lora, clock = peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM"), StepClock()
    with redirect_stdout(io.StringIO()):
        trainer = trl.SFTTrainer(model, args=config, train_dataset=chats, peft_config=lora, callbacks=[clock])
        trainer.train()
    so_far = [0, *(row["num_tokens"] for row in trainer.state.log_history if "loss" in row)]
    return [(b - a) / seconds for (a, b), seconds in zip(pairwise(so_far), clock.seconds, strict=True)]


def measure(contender: Callable[[Path], list[float]], file: Path) -> tuple[float, float]:
    """The tokens a second, and the peak of resident memory in MiB."""
    rates = contender(file)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return statistics.median(rates[1:]), peak_mib


CONTENDERS: dict[str, Callable[[Path], list[float]]] = {
    "TRL, 1 chat at a time": partial(with_trl, 1),
    "hyperlaunch, compiled": partial(with_hyperlaunch, "regional"),
    "hyperlaunch, not compiled": partial(with_hyperlaunch, "none"),
    "TRL, 6 chats at a time": partial(with_trl, 6),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="of the chats")
    args = parser.parse_args()

    def apart(function: Callable[..., Any], *arguments: Any) -> Any:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(function, *arguments).result()

    print("| trainer | tokens/s | peak MiB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        file = Path(name) / "chats.jsonl"
        write_chats(file, args.steps * CHATS_IN_A_STEP, args.seed)
        for title, contender in list(CONTENDERS.items()) * args.rounds:
            rate, peak_mib = apart(measure, contender, file)
            print(f"| {title} | {rate:,.0f} | {peak_mib:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
