"""A mixture of experts on 2 ranks: hyperlaunch beside `transformers`, and with 8 times the experts.

    python -m benchmarks experts

All train one random Qwen3-MoE checkpoint on the same batches, with fused AdamW and clipping. `transformers`
uses its grouped matmuls, with its FSDP2 or its expert parallelism, eager or with compiled blocks. A set-up of
it that does not run here is named and left out. It prints Markdown, and exits with 1 on a missed target.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from benchmarks.harness import contenders
from benchmarks.harness.arena import race, ready
from benchmarks.harness.contenders import Contender, Train
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.distributed.world import World
from hyperlaunch.tasks.build import model_of
from hyperlaunch.train.custom_loop import Step

SHAPE = (
    *(
        "model.dim=512",
        "model.num_layers=4",
        "model.num_heads=8",
        "model.vocab_size=4096",
        "model.qk_norm=true",
    ),
    *("model.num_experts=32", "model.experts_per_token=4", "model.expert_dim=256"),
    *("train.seq_len=512", "train.global_batch_size=4", "train.micro_batch_size=2"),
)
LEAST_SPEEDUP, MOST_SLOWDOWN = 1.5, 1.5


@dataclass(frozen=True)
class Library(Contender):
    """`kind` is the checkpoint's folder."""

    def build(self, world: World) -> Train:
        transformers.logging.disable_progress_bar()
        layout = transformers.distributed.DistributedConfig(fsdp_size=2, ep_size=self.options["ep_size"])
        model = transformers.AutoModelForCausalLM.from_pretrained(
            self.kind, dtype=torch.float32, distributed_config=layout, experts_implementation="grouped_mm"
        ).train()
        for layer in model.model.layers if self.options["compiled"] else ():
            for part in layer.children():
                if not hasattr(part, "experts"):  # torch cannot trace a grouped matmul in fp32
                    part.compile()
        forward = model.forward
        model.forward = lambda tokens: forward(tokens, use_cache=False).logits
        return contenders.data_parallel(
            compose(self.overrides), world, model, self.options["compiled"], lambda _: nullcontext()
        )


class WithoutUpdate(Contender):
    def build(self, world: World) -> Train:
        run = compose(self.overrides)
        model = model_of(Job(run))
        step = Step.build(model.module, run.pass_config, run.batch_shape(False), world, fill=model.fill)
        return lambda index: step(*contenders.batch_of(run, world, index)).loss


def save_checkpoint(folder: Path) -> None:
    """With the weights that hyperlaunch draws for SHAPE."""
    built = model_of(Job(compose(SHAPE)))
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**built.hub_config)
    )
    for name, parameter in model.named_parameters():
        built.fill(name, (0,) * parameter.dim(), parameter)
    model.save_pretrained(folder)


def against_transformers(rounds: int) -> bool:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        save_checkpoint(Path(folder))
        own = [
            Contender(f"hyperlaunch, ep.size={size}", "ours", (*SHAPE, f"ep.size={size}")) for size in (2, 1)
        ]
        teams = list(stack.enter_context(ready(own)))
        for name, ep_size in (("FSDP2", 1), ("expert parallelism", 2)):
            for compiled in (False, True):
                options = {"ep_size": ep_size, "compiled": compiled}
                rival = Library(f"transformers, {name}{', compiled' * compiled}", folder, SHAPE, options)
                try:
                    teams += stack.enter_context(ready([rival]))
                except EOFError:
                    print(f"{rival.name} does not run here.\n")
        race(teams, rounds, 2)
    print("| set-up | step, ms | tokens/s | peak MiB | last loss |\n|---|---|---|---|---|")
    for team in teams:
        figures = f"{4 * 512 / team.median:,.0f} | {team.peak_bytes / 2**20:,.0f} | {team.losses[-1]:.4f}"
        print(f"| {team.contender.name} | {team.timing} | {figures} |")
    speedup = min(team.median for team in teams[len(own) :]) / teams[0].median
    print(f"\nhyperlaunch does {speedup:.2f} times the tokens a second of the fastest of those.\n")
    return speedup >= LEAST_SPEEDUP


def with_more_experts(rounds: int) -> bool:
    keys = (*(key for key in SHAPE if "num_experts" not in key and "batch" not in key), "ep.size=2")
    keys += ("train.global_batch_size=8", "train.micro_batch_size=4")
    with ready(
        [WithoutUpdate(f"{n} experts", "", (*keys, f"model.num_experts={n}")) for n in (8, 64)]
    ) as teams:
        race(teams, rounds, 2)
    print("| experts | forward and backward, ms |\n|---|---|")
    for team in teams:
        print(f"| {team.contender.name} | {team.timing} |")
    slowdown = teams[1].median / teams[0].median
    print(f"\nWith 8 times the experts they take {slowdown:.2f} times as long.")
    return slowdown <= MOST_SLOWDOWN


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=4, help="turns of two steps for each set-up")
    rounds = parser.parse_args().rounds
    return int(not all([against_transformers(rounds), with_more_experts(rounds)]))


if __name__ == "__main__":
    sys.exit(main())
