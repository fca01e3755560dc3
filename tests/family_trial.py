"""Whether a family of `transformers` trains by `model.pretrained` alone, and computes what the library does.

A tiny random checkpoint takes 3 steps of unclipped SGD on CPU ranks, and is exported. The losses and the
exported weights are compared with those of `transformers` in one process, which runs each document alone.
A family is a name in `tests/published.py`, or a `model_type`, which stands for its default config.
"""

import copy
import io
import json
import math
import multiprocessing
import os
import re
import socket
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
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
from tests.published import PUBLISHED, load_as_named, save_published
from tests.tiny_families import VOCAB_SIZE, save_tiny
from tests.train.runs import column

# On one rank. With adapters there is no reference: the exports must have the loss that the run logged.
ALONE = {
    "compiled": "",  # as a long job is. No other layout is.
    "whole": "",
    "lora": "lora.rank=4 optimizer=adamw optimizer.lr=0.01 checkpoint.every=2",
}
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
STEPS, BATCH, LENGTH = 3, 4, 320
_RATES = (0.1, 0.01)  # The first is used at which rounding alone does not move the reference too far.


class Sizes(NamedTuple):
    seq_len: int
    documents: tuple[int, ...]  # Packed, they are one batch.
    num_tokens: int


# Some documents end at the end of a chunk or of RoPE's context, or one past it. Tokens from 240 on stand for
# pictures and sound.
LONG = Sizes(LENGTH, (300, 21, 131, 65, 66, 5, 40, 200, 97, 22, 129, 130, 40), 240)
# For default configs, some of which loop over the tokens. Half of the documents are longer than a window.
SHORT = Sizes(16, (12, 4, 10, 6) * 2, VOCAB_SIZE)
_STREAM, _DOCUMENTS = "tokens.npy", "documents.jsonl"
_STATE = (
    "Conv1d|Mamba|Mixer|DeltaNet|ShortConv|Recurrent|Rwkv"  # in the names of modules that are no attention
)
_PATIENCE_S = 300
_PRELOADED = [
    "hyperlaunch.train.trainer",
    "hyperlaunch.export.command",
    "peft",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.modeling_auto",
]
Reference = dict[str, Any]  # the rate, the losses, and the weights at the start and the end
Outcome = tuple[str, str]  # a word for the table, and the reason


def write_data(folder: Path, sizes: Sizes = LONG) -> dict[str, list[list[Tensor]]]:
    """For each file that it writes, the sequences of each step."""
    random = np.random.default_rng(0)
    tokens = random.integers(1, sizes.num_tokens, STEPS * BATCH * sizes.seq_len + 1)
    np.save(folder / _STREAM, tokens)
    documents = [random.integers(1, sizes.num_tokens, length).tolist() for length in sizes.documents]
    (folder / _DOCUMENTS).write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents))
    batches = torch.from_numpy(tokens).unfold(0, sizes.seq_len + 1, sizes.seq_len).split(BATCH)
    return {_STREAM: list(map(list, batches)), _DOCUMENTS: [list(map(torch.tensor, documents))] * STEPS}


def train_reference(family: str, folder: Path) -> Outcome:
    """Returns what carries values along the sequence: attention alone, or also state."""
    (save_published if family in PUBLISHED else save_tiny)(family, folder / "base")
    model = load_as_named(folder / "base").train()
    called: set[str] = set()
    with torch.no_grad(), register_module_forward_hook(lambda module, *_: called.add(type(module).__name__)):
        one, other = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]]), use_cache=False).logits[:, :-1]
    if not torch.allclose(one, other, atol=1e-5):
        return "none", "it is not causal"
    sizes = LONG if family in PUBLISHED else SHORT
    for name, steps in write_data(folder, sizes).items():
        if name == _STREAM and family in PUBLISHED:
            continue
        alone = [[row[None] for row in rows] for rows in steps]
        reference = next(filter(None, (steady_reference(model, alone, rate) for rate in _RATES)), None)
        if reference is None:
            return "none", "its own weights are not reproducible when their last bit changes"
        torch.save(reference | {"seq_len": sizes.seq_len}, folder / f"{name}.reference")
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
    reference["steps"] = steps
    train_plainly(jittered, steps, rate)
    return None if first_weight_off(jittered, reference, 1e-3 / 3) else reference


def first_weight_off(model: Any, reference: Reference, share_of_update: float) -> str | None:
    for name, parameter in model.named_parameters():
        start, end = reference["start"][name], reference["end"][name]
        # The second term is what fp32 loses in storing a weight.
        if not (parameter - end).norm() <= share_of_update * (end - start).norm() + 2e-7 * end.norm():
            return name
    return None


def losses_of(model: Any, parts: list[Tensor]) -> Iterator[Tensor]:
    """Each part's share of the step's loss."""
    count = sum(part[:, 1:].numel() for part in parts)
    for part in parts:
        logits = model(input_ids=part[:, :-1], use_cache=False).logits
        yield F.cross_entropy(logits.flatten(0, 1), part[:, 1:].flatten(), reduction="sum") / count


def train_plainly(model: Any, steps: list[list[Tensor]], rate: float) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), rate), []
    for parts in steps:
        losses.append(0.0)
        for loss in losses_of(model, parts):
            loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
        optimizer.zero_grad()
    return losses


def num_ranks(layout: str) -> int:
    if layout in ALONE:
        return 1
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
        *(
            f"train.steps={STEPS}",
            f"train.global_batch_size={BATCH}",
            f"train.seq_len={reference['seq_len']}",
        ),
        *("optimizer=sgd", f"optimizer.lr={reference['rate']}", "train.max_grad_norm=null"),
        "train.check_memory=false",
        *("launch.device=cpu", f"run.dir={folder / layout}", "engine=graph"),
        f"inductor.mode={'regional' if layout == 'compiled' else 'none'}",
        *(ALONE | LAYOUTS | EXPERT_LAYOUTS)[layout].split(),
    ]
    keys = list({key.partition("=")[0]: key for key in keys}.values())
    world = World.join("cpu", _PATIENCE_S)
    with redirect_stderr(io.StringIO()) as said:
        job = preflight(Job(compose(keys)), size)
    if data == _DOCUMENTS and not job.recipe.data.pack:
        return "off", said.getvalue().strip()
    world.gather(None)
    train(job, world, Supervisor(io.StringIO()))
    world.gather(None)
    if layout == "lora":
        return compare_adapter(reference, folder / layout)
    return compare(reference, folder / layout) if rank == 0 else None


def compare(reference: Reference, run_dir: Path) -> Outcome | None:
    losses, ours = reference["losses"], column(run_dir)
    if not np.allclose(ours, losses, rtol=1e-5, atol=0):
        return "wrong", f"the losses are {ours}, not {losses}"
    export(run_dir, run_dir / "export")
    if name := first_weight_off(load_as_named(run_dir / "export"), reference, 1e-3):
        return "wrong", f"{name} differs"
    return compare_files(run_dir.parent / "base", run_dir / "export")


def compare_files(base: Path, exported: Path) -> Outcome | None:
    before, after = (load_file(folder / "model.safetensors") for folder in (base, exported))
    shapes = [{(name, x.shape) for name, x in tensors.items()} for tensors in (before, after)]
    if different := shapes[0] ^ shapes[1]:
        return "wrong", f"the export and its base differ in the name or shape of {min(different)[0]}"
    return None


def compare_adapter(reference: Reference, run_dir: Path) -> Outcome | None:
    """The weights of the second step are those that the third step's loss was computed with."""
    (first, _, third), base = column(run_dir), run_dir.parent / "base"
    has_moved = third < (1 - 1e-4) * first  # Else an export without the adapter could pass.
    if not math.isclose(first, reference["losses"][0], rel_tol=1e-5) or not has_moved:
        return "wrong", f"the loss goes from {first} to {third}, and starts at {reference['losses'][0]}"
    second = min(run_dir.glob("checkpoints/step*"))
    export(second, run_dir / "merged")
    export(second, run_dir / "adapter", adapter=True)
    models = {
        "merged": load_as_named(run_dir / "merged"),
        "adapter": peft.PeftModel.from_pretrained(load_as_named(base), run_dir / "adapter"),
    }
    for name, model in models.items():
        with torch.no_grad():
            loss = sum(losses_of(model, reference["steps"][2])).item()
        if not math.isclose(loss, third, rel_tol=1e-5):
            return "wrong", f"the {name} export has the loss {loss}, not {third}"
    return compare_files(base, run_dir / "merged")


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
            packs = family in PUBLISHED or ("yes", "") in map(outcomes.get, ("packed", "ep_packed"))
            data = _DOCUMENTS if packs or layout.endswith("packed") else _STREAM
            job = train_rank, folder, layout, data
            outcomes[layout] = in_processes(*((*job, rank, port) for rank in range(num_ranks(layout))))
        return outcomes
