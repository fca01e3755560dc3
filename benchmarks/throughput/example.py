"""The README's fine-tuning example beside TRL, from empty caches to the adapter, on CPUs in fp32.

    python -m benchmarks example [--batch 8 4]

It needs `pip install trl`. hyperlaunch runs the README's two commands, so its time has the export with its
checks. TRL gets the same model, rank, rate and epochs, and 8 chats in a step, which is about what ours has.
It too evaluates on a tenth and saves after each epoch, and ends with the best adapter. The model is
downloaded ahead. It exits with 1 on a missed target.
"""

import argparse
import shlex
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness.whole_job import calling, download, race, trl_settings, write_steps

RECIPE = Path(__file__).parents[2] / "examples/adapter.yaml"
MODEL, CHATS_IN_A_STEP, TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 1.5


def train_with_trl(micro_batch_size: int, run_dir: Path) -> None:
    import csv

    import datasets
    import peft
    import transformers
    import trl

    from benchmarks.harness.trl_clock import StepClock
    from hyperlaunch.distributed.device import keep_freed_memory

    keep_freed_memory()  # as hyperlaunch's ranks do
    with RECIPE.with_name("pirate.csv").open(encoding="utf-8", newline="") as file:
        roles = {"prompt": "user", "completion": "assistant"}
        rows = [{x: [{"role": roles[x], "content": row[x]}] for x in roles} for row in csv.DictReader(file)]
    data = datasets.Dataset.from_list(rows).train_test_split(0.1, seed=0)
    config = trl.SFTConfig(
        **trl_settings(run_dir, micro_batch_size, CHATS_IN_A_STEP),
        train_sampling_strategy="group_by_length",
        num_train_epochs=2,
        learning_rate=1e-3,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
    )
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        args=config,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[clock := StepClock()],
    )
    trainer.train()
    trainer.save_model()
    write_steps(run_dir, clock.seconds, trainer.state.log_history)


def readme_commands(run_dir: Path) -> list[str]:
    program = [sys.executable, "-m", "hyperlaunch"]
    train = [*program, f"+recipe={RECIPE}", f"run.dir={run_dir}", "launch.device=cpu"]
    export = [*program, "export", str(run_dir), f"{run_dir}-adapter", "--adapter", "--step", "best"]
    return ["sh", "-c", f"{shlex.join(train)} && {shlex.join(export)}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--batch", type=int, nargs="*", default=[8], help="TRL's chats at a time, in each job"
    )
    sizes = parser.parse_args().batch
    download(MODEL)
    with_trl = partial(calling, "benchmarks.throughput.example.train_with_trl")
    rivals = {f"TRL, {size} chats of like lengths at a time": partial(with_trl, size) for size in sizes}
    with tempfile.TemporaryDirectory() as name:
        return int(not race({"hyperlaunch": readme_commands, **rivals}, Path(name), TARGET))


if __name__ == "__main__":
    sys.exit(main())
