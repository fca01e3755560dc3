"""Which families of `transformers` train by `model.pretrained` alone, and compute what the library does.

    python -m benchmarks.families                            every dense, decoder-only family
    python -m benchmarks.families gemma2 gpt2 --layouts fsdp

For each, a tiny random checkpoint takes 3 steps of unclipped SGD on 2 CPU ranks, and is exported. The losses
and the exported weights are compared with those of `transformers` in one process. It prints Markdown, and
fails if a family gives a wrong result or crashes.
"""

import argparse
import copy
import io
import json
import multiprocessing
import os
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from transformers.models.auto import modeling_auto

from benchmarks.tiny_families import VOCAB_SIZE, save_tiny
from hyperlaunch.config.compose import compose
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.export.command import export
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.runtime.world import World
from hyperlaunch.train.job import train
from hyperlaunch.train.preflight import preflight

LAYOUTS = {"fsdp": "fsdp.enabled=true", "pp": "pp.stages=2", "tp": "tp.size=2", "cp": "cp.size=2"}
STEPS, BATCH, LENGTH, RATE = 3, 2, 16, 0.1
_PATIENCE_S = 300
_PRELOADED = [
    "hyperlaunch.train.job",
    "hyperlaunch.export.command",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.modeling_auto",
]
Outcome = tuple[str, str]  # a word for the table, and the reason


def dense_families() -> list[str]:
    families = []
    for family in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        is_encoder = family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        try:
            config = transformers.AutoConfig.for_model(family)
            fields = config.get_text_config().to_dict()
        except Exception:  # It has no default config, or several text models.
            continue
        has_experts = any("expert" in name and value and value != 1 for name, value in fields.items())
        if not (is_encoder or has_experts or config.is_encoder_decoder):
            families.append(family)
    return families


def train_reference(family: str, folder: Path) -> None:
    save_tiny(family, folder / "base")
    tokens = np.random.default_rng(0).integers(1, VOCAB_SIZE, STEPS * BATCH * LENGTH + 1)
    np.save(folder / "tokens.npy", tokens)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32).train()
    with torch.no_grad():
        one, other = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]]), use_cache=False).logits[:, :-1]
    if not torch.allclose(one, other, atol=1e-5):
        raise ValueError("it is not causal")
    start, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    losses = train_plainly(model, tokens, BATCH)
    if not np.allclose(train_plainly(twin, tokens, 1), losses, rtol=1e-5, atol=0):
        raise ValueError("its own losses change when it takes one sequence at a time")
    torch.save((losses, start, model.state_dict()), folder / "reference.pt")


def train_plainly(model: Any, tokens: np.ndarray, micro_batch_size: int) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for batch in torch.from_numpy(tokens).unfold(0, LENGTH + 1, LENGTH).split(BATCH):
        losses.append(0.0)
        for part in batch.split(micro_batch_size):
            logits = model(part[:, :-1], use_cache=False).logits
            loss = F.cross_entropy(logits.flatten(0, 1), part[:, 1:].flatten()) * len(part) / BATCH
            loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
        optimizer.zero_grad()
    return losses


def train_rank(folder: Path, layout: str, rank: int, port: int) -> Outcome | None:
    """Rank 0 also exports and compares."""
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    listening = {"master_listen_fd": socket.create_server(("127.0.0.1", port)).detach()} if rank == 0 else {}
    store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, **listening)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    keys = [
        *(f"model.pretrained={folder / 'base'}", f"data.path={folder / 'tokens.npy'}", "data.shuffle=false"),
        *(f"train.steps={STEPS}", f"train.global_batch_size={BATCH}", f"train.seq_len={LENGTH}"),
        *("optimizer=sgd", f"optimizer.lr={RATE}", "train.max_grad_norm=null", "train.check_memory=false"),
        *("inductor.mode=none", "launch.device=cpu", f"run.dir={folder / layout}", LAYOUTS[layout]),
    ]
    world = World.join("cpu", _PATIENCE_S)
    run = preflight(compose(keys), 2)
    world.gather(None)
    train(run, world, Supervisor(io.StringIO()))
    world.gather(None)
    return compare(folder, folder / layout) if rank == 0 else None


def compare(folder: Path, run_dir: Path) -> Outcome | None:
    losses, start, end = torch.load(folder / "reference.pt")
    ours = [json.loads(line)["loss"] for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    if not np.allclose(ours, losses, rtol=1e-5, atol=0):
        return "wrong", f"the losses are {ours}, not {losses}"
    export(run_dir, run_dir / "export")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        run_dir / "export", output_loading_info=True
    )
    if report["missing_keys"]:
        return "wrong", f"the export lacks {min(report['missing_keys'])}"
    for name, parameter in model.named_parameters():
        # The second term is what fp32 loses in storing a weight.
        allowed = 1e-3 * (end[name] - start[name]).norm() + 2e-7 * end[name].norm()
        if not (parameter - end[name]).norm() <= allowed:
            return "wrong", f"{name} differs"
    return None


def in_processes(*calls: tuple[Any, ...]) -> Outcome:
    """Run each function and its arguments in a process of its own, until all are done or one has failed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    processes, pipes = [], []
    for call in calls:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=_report, args=(theirs, *call)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    try:
        while pipes:
            if not (ready := wait(pipes, _PATIENCE_S)):
                return "crashed", "it hangs"
            if outcome := ready[0].recv():
                return outcome
            pipes.remove(ready[0])
        return "yes", ""
    except EOFError:
        return "crashed", "a process died"
    finally:
        for process in processes:
            process.kill()
            process.join()


def _report(pipe: Connection, function: Callable[..., Outcome | None], *args: Any) -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with redirect_stdout(io.StringIO()):
            pipe.send(function(*args))
    except HyperlaunchError as error:
        pipe.send(("refused", str(error)))
    except Exception as error:
        pipe.send(("crashed", "".join(traceback.format_exception(error, limit=-2))))
    pipe.poll(None)  # A rank that left now could make the other one crash.


def try_family(family: str, layouts: list[str]) -> dict[str, Outcome]:
    """By layout. If `transformers` itself cannot train the tiny checkpoint, only `reference`."""
    with tempfile.TemporaryDirectory() as name:
        folder, outcomes = Path(name), {}
        word, reason = in_processes((train_reference, family, folder))
        if word != "yes":
            return {"reference": ("none", reason)}
        for layout in layouts:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            outcomes[layout] = in_processes(*((train_rank, folder, layout, rank, port) for rank in (0, 1)))
        return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("families", nargs="*", help="values of model_type")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    args = parser.parse_args()
    print(f"transformers {transformers.__version__}\n\n| family | {' | '.join(args.layouts)} |")
    print("|---" * (1 + len(args.layouts)) + "|")
    untried, failed = [], False
    for family in args.families or dense_families():
        outcomes = try_family(family, args.layouts)
        for layout, (word, reason) in outcomes.items():
            if reason:
                print(f"{family}, {layout}: {word}: {reason}", file=sys.stderr, flush=True)
            failed |= word in ("wrong", "crashed")
        if "reference" in outcomes:
            untried.append(family)
        else:
            print(f"| `{family}` | {' | '.join(word for word, _ in outcomes.values())} |", flush=True)
    if untried:
        print(f"\nThere is no causal tiny checkpoint that `transformers` trains for {', '.join(untried)}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
