"""Whether a family of `transformers` trains by `model.pretrained` alone, and computes what the library does.

A tiny random checkpoint takes 3 steps of unclipped SGD on CPU ranks, and is exported. The losses and the
exported weights are compared with those of `transformers` in one process, which runs each document alone.
"""

import copy
import io
import json
import multiprocessing
import os
import re
import socket
import tempfile
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.distributed.world import World
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.export.command import export
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.trainer import train
from tests.tiny_families import VOCAB_SIZE, save_tiny

LAYOUTS = {
    "fsdp": "fsdp.enabled=true",
    "pp": "pp.stages=2",
    "packed": "data.pack=true",
    "tp": "tp.size=2",
    "cp": "cp.size=2",
}
# For mixtures of experts. ep.size=2 takes 2 ranks, and beside another axis 4.
EXPERT_LAYOUTS = {
    "ep": "ep.size=2 ep.mode=all_gather",
    "all_to_all": "ep.size=2 ep.mode=all_to_all",
    "ep_fsdp": "ep.size=2 fsdp.reshard_after_forward=true recompute.policy=full",
    "ep_pp": "ep.size=2 pp.stages=2",
    "ep_packed": "ep.size=2 data.pack=true",
    "ep_tp": "ep.size=2 tp.size=2",
    "ep_cp": "ep.size=2 cp.size=2",
}
MIXTURES = ("qwen2_moe", "qwen3_moe", "mixtral", "olmoe", "glm4_moe", "deepseek_v3", "gpt_oss")
STEPS, BATCH, LENGTH = 3, 4, 16
_RATES = (0.1, 0.01)  # The first is used at which rounding alone does not move the reference too far.
_DOCUMENT_LENGTHS = (
    12,
    4,
    10,
    6,
) * 2  # Packed, they are one batch. Half are longer than a tiny model's window.
_STREAM, _DOCUMENTS = "tokens.npy", "documents.jsonl"
_STATE = "Conv1d|Mixer|DeltaNet|ShortConv|Recurrent|Rwkv"  # in the names of modules that are no attention
_PATIENCE_S = 300
_PRELOADED = [
    "hyperlaunch.train.trainer",
    "hyperlaunch.export.command",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.modeling_auto",
]
Reference = dict[str, Any]  # the rate, the losses, and the weights at the start and the end
Outcome = tuple[str, str]  # a word for the table, and the reason


def write_data(folder: Path) -> dict[str, list[list[Tensor]]]:
    """For each file that it writes, the sequences of each step."""
    random = np.random.default_rng(0)
    tokens = random.integers(1, VOCAB_SIZE, STEPS * BATCH * LENGTH + 1)
    np.save(folder / _STREAM, tokens)
    documents = [random.integers(1, VOCAB_SIZE, length).tolist() for length in _DOCUMENT_LENGTHS]
    (folder / _DOCUMENTS).write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents))
    batches = torch.from_numpy(tokens).unfold(0, LENGTH + 1, LENGTH).split(BATCH)
    return {_STREAM: list(map(list, batches)), _DOCUMENTS: [list(map(torch.tensor, documents))] * STEPS}


def train_reference(family: str, folder: Path) -> Outcome:
    """Returns what carries values along the sequence: attention alone, or also state."""
    save_tiny(family, folder / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32).train()
    called: set[str] = set()
    with torch.no_grad(), register_module_forward_hook(lambda module, *_: called.add(type(module).__name__)):
        one, other = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]]), use_cache=False).logits[:, :-1]
    if not torch.allclose(one, other, atol=1e-5):
        return "none", "it is not causal"
    for name, steps in write_data(folder).items():
        alone = [[row[None] for row in rows] for rows in steps]
        reference = next(filter(None, (steady_reference(model, alone, rate) for rate in _RATES)), None)
        if reference is None:
            return "none", "its own weights are not reproducible when their last bit changes"
        torch.save(reference, folder / f"{name}.reference")
        if name == _STREAM:
            batches = [[torch.stack(rows)] for rows in steps]
            in_batches = train_plainly(copy.deepcopy(model), batches, reference["rate"])
            if not np.allclose(in_batches, reference["losses"], rtol=1e-5, atol=0):
                return "none", "its own losses change when it takes one sequence at a time"
    has_state = not any("Att" in name for name in called) or any(re.search(_STATE, name) for name in called)
    return "state" if has_state else "attention", ""


def steady_reference(model: Any, steps: list[list[Tensor]], rate: float) -> Reference | None:
    """None if weights that differ in their last bit end up a third as far off as a layout may."""
    trained, jittered = copy.deepcopy(model), copy.deepcopy(model)
    with torch.no_grad():
        for parameter in jittered.parameters():
            parameter.copy_(parameter.nextafter(1e9 * torch.randn_like(parameter)))
    losses = train_plainly(trained, steps, rate)
    reference = {"rate": rate, "losses": losses, "start": model.state_dict(), "end": trained.state_dict()}
    train_plainly(jittered, steps, rate)
    return None if first_weight_off(jittered, reference, 1e-3 / 3) else reference


def first_weight_off(model: Any, reference: Reference, share_of_update: float) -> str | None:
    for name, parameter in model.named_parameters():
        start, end = reference["start"][name], reference["end"][name]
        # The second term is what fp32 loses in storing a weight.
        if not (parameter - end).norm() <= share_of_update * (end - start).norm() + 2e-7 * end.norm():
            return name
    return None


def train_plainly(model: Any, steps: list[list[Tensor]], rate: float) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), rate), []
    for parts in steps:
        losses.append(0.0)
        count = sum(part[:, 1:].numel() for part in parts)
        for part in parts:
            logits = model(part[:, :-1], use_cache=False).logits
            loss = F.cross_entropy(logits.flatten(0, 1), part[:, 1:].flatten(), reduction="sum") / count
            loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
        optimizer.zero_grad()
    return losses


def num_ranks(layout: str) -> int:
    return 4 if layout in ("ep_fsdp", "ep_pp", "ep_tp", "ep_cp") else 2


def train_rank(folder: Path, layout: str, data: str, rank: int, port: int) -> Outcome | None:
    """Rank 0 also exports and compares."""
    size = num_ranks(layout)
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    listening = {"master_listen_fd": socket.create_server(("127.0.0.1", port)).detach()} if rank == 0 else {}
    store = dist.TCPStore("127.0.0.1", port, size, rank == 0, **listening)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    reference = torch.load(folder / f"{data}.reference")
    keys = [
        *(f"model.pretrained={folder / 'base'}", f"data.path={folder / data}", "data.shuffle=false"),
        *(f"train.steps={STEPS}", f"train.global_batch_size={BATCH}", f"train.seq_len={LENGTH}"),
        *("optimizer=sgd", f"optimizer.lr={reference['rate']}", "train.max_grad_norm=null"),
        "train.check_memory=false",
        *("inductor.mode=none", "launch.device=cpu", f"run.dir={folder / layout}"),
        *(LAYOUTS | EXPERT_LAYOUTS)[layout].split(),
    ]
    world = World.join("cpu", _PATIENCE_S)
    with redirect_stderr(io.StringIO()) as said:
        job = preflight(Job(compose(keys)), size)
    if data == _DOCUMENTS and not job.recipe.data.pack:
        return "off", said.getvalue().strip()
    world.gather(None)
    train(job, world, Supervisor(io.StringIO()))
    world.gather(None)
    return compare(reference, folder / layout) if rank == 0 else None


def compare(reference: Reference, run_dir: Path) -> Outcome | None:
    losses = reference["losses"]
    ours = [json.loads(line)["loss"] for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    if not np.allclose(ours, losses, rtol=1e-5, atol=0):
        return "wrong", f"the losses are {ours}, not {losses}"
    export(run_dir, run_dir / "export")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        run_dir / "export", output_loading_info=True
    )
    if report["missing_keys"]:
        return "wrong", f"the export lacks {min(report['missing_keys'])}"
    name = first_weight_off(model, reference, 1e-3)
    return ("wrong", f"{name} differs") if name else None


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
    """By layout, after the `reference`. If `transformers` cannot train the tiny checkpoint, only that."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        word, reason = in_processes((train_reference, family, folder))
        if reason:
            return {"reference": ("none", reason)}
        outcomes = {"reference": (word, "")}
        for layout in layouts:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            is_packed = layout.endswith("packed") or ("yes", "") in map(outcomes.get, ("packed", "ep_packed"))
            job = train_rank, folder, layout, _DOCUMENTS if is_packed else _STREAM
            outcomes[layout] = in_processes(*((*job, rank, port) for rank in range(num_ranks(layout))))
        return outcomes
