"""A whole LoRA job on SmolVLM-256M beside TRL's `SFTTrainer`, on CPUs. It needs `pip install trl`.

    python -m benchmarks pictures [--pictures 96] [--epochs 1 3] [--batch 1]

Each job is a new process with all cores, and is timed from its start until it has saved its adapter. The
caches of data and of features begin empty. A chat has one picture, which becomes one tile of 512 pixels and
64 tokens, and about 50 tokens of text. Both trainers adapt the text model's linear layers at rank 8, in fp32,
and take about 8 chats in a step. TRL has no gradient checkpointing, and cannot pack chats with pictures.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from examples.draw_shapes import COLOURS, SHAPES, draw

MODEL, RANK, RATE, CHATS_IN_A_STEP = "HuggingFaceTB/SmolVLM-256M-Instruct", 8, 1e-4, 8
DETAILS = ("Its edges are sharp.", "It has no outline.", "Nothing else is in view.", "It casts no shadow.")


def write_chats(folder: Path, count: int) -> None:
    pick = random.Random(0)
    with (folder / "chats.jsonl").open("w") as file:
        for number in range(count):
            colour, shape = pick.choice(COLOURS), pick.choice(SHAPES)
            draw(pick, colour, shape).resize((640, 480)).save(folder / f"{number}.jpg")
            details = " ".join(pick.sample(DETAILS, pick.randint(2, 4)))
            answer = f"The picture shows a {colour} {shape} on a plain white background. {details}"
            question = [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]
            messages = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": [{"type": "text", "text": answer}]},
            ]
            print(json.dumps({"messages": messages, "images": [f"{number}.jpg"]}), file=file)


def hyperlaunch_command(folder: Path, out: Path, epochs: int, keys: list[str]) -> list[str]:
    own = f"model.pretrained={MODEL} data.path={folder}/chats.jsonl run.dir={out} launch.device=cpu"
    own += f" lora.rank={RANK} optimizer.lr={RATE} train.epochs={epochs} train.seq_len=464"
    own += " train.global_batch_size=2 +data.processor_args.do_image_splitting=false"
    return [sys.executable, "-m", "hyperlaunch", *own.split(), *keys]


def train_with_trl(folder: Path, out: Path, epochs: int, batch: int) -> None:
    import datasets
    import peft
    import transformers
    import trl

    from benchmarks.harness.trl_clock import StepClock
    from hyperlaunch.distributed.device import keep_freed_memory

    keep_freed_memory()  # as hyperlaunch's ranks do
    records = [json.loads(line) for line in (folder / "chats.jsonl").read_text().splitlines()]
    rows = [  # As a prompt and a completion, so that only the answer counts here too.
        {
            "prompt": x["messages"][:1],
            "completion": x["messages"][1:],
            "images": [str(folder / x["images"][0])],
        }
        for x in records
    ]
    chats = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    config = trl.SFTConfig(
        output_dir=str(out),
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=CHATS_IN_A_STEP // batch,
        gradient_checkpointing=False,
        num_train_epochs=epochs,
        learning_rate=RATE,
        max_length=None,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
    )
    trainer = trl.SFTTrainer(
        transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32"),
        args=config,
        train_dataset=chats,
        processing_class=transformers.AutoProcessor.from_pretrained(MODEL, do_image_splitting=False),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=r".*text_model.*_proj"),
    )
    trainer.add_callback(clock := StepClock())
    trainer.train()
    trainer.save_model()
    ends = [clock.began, *clock.ends]
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    with (out / "metrics.jsonl").open("w") as file:
        for start, end, loss in zip(ends, ends[1:], losses, strict=False):
            print(json.dumps({"step_s": end - start, "loss": float(loss)}), file=file)


def measure(title: str, command: list[str], out: Path, epochs: int) -> None:
    started = time.perf_counter()
    done = subprocess.run(
        command, env=os.environ | {"HYPERLAUNCH_CACHE": f"{out}-cache"}, capture_output=True, text=True
    )
    seconds = time.perf_counter() - started
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    steps, count = [row["step_s"] for row in rows], len(rows) // epochs
    each = ", ".join(f"{sum(steps[first : first + count]):.1f}" for first in range(0, len(steps), count))
    losses = f"{rows[0]['loss']:.2f} to {rows[-1]['loss']:.2f}"
    print(
        f"| {title} | {epochs} | {seconds:.1f} | {seconds - sum(steps):.1f} | {each} | {losses} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--pictures", type=int, default=96)
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 3])
    parser.add_argument(
        "--batch", type=int, nargs="*", default=[1], help="TRL's chats at a time, for each job"
    )
    parser.add_argument("--keys", default="", help="for hyperlaunch; `skip` leaves it out")
    parser.add_argument("--trl", nargs=2, type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trl:
        return train_with_trl(*args.trl, args.epochs[0], args.batch[0])

    from hyperlaunch.hub.model_files import resolve_pretrained

    resolve_pretrained(MODEL)  # Neither waits for the download.
    print(
        "| trainer | epochs | whole job, s | outside of steps, s | each epoch, s | loss |\n"
        + "|---" * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as name:
        write_chats(folder := Path(name), args.pictures)
        for epochs in args.epochs:
            if args.keys != "skip":
                out = folder / f"hyperlaunch-{epochs}"
                measure(
                    "hyperlaunch", hyperlaunch_command(folder, out, epochs, args.keys.split()), out, epochs
                )
            for batch in args.batch:
                out = folder / f"trl-{batch}-{epochs}"
                flags = f"--trl {folder} {out} --epochs {epochs} --batch {batch}"
                command = [sys.executable, "-m", "benchmarks", "pictures", *flags.split()]
                measure(f"TRL, {batch} at a time", command, out, epochs)


if __name__ == "__main__":
    main()
