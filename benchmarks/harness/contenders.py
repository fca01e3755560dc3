"""hyperlaunch and its rivals, each as a function that trains one step of the same model on the same batches.

All of them use fused AdamW and clip the gradients' norm. The rivals get PyTorch's recommended settings.
"""

import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.config.schema.run import Run
from hyperlaunch.distributed.transport.nccl import NcclTransport
from hyperlaunch.distributed.world import World
from hyperlaunch.models import llama
from hyperlaunch.tasks.build import model_of

Train = Callable[[int], Tensor]


@dataclass(frozen=True)
class Contender:
    name: str
    kind: str  # a key of BUILDERS
    overrides: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    def build(self, world: World) -> Train:
        return BUILDERS[self.kind](compose(self.overrides), world, **self.options)


def batch_of(run: Run, world: World, index: int) -> tuple[Tensor, Tensor]:
    shape = (run.train.global_batch_size, run.train.seq_len + 1)
    tokens = torch.randint(run.model.vocab_size, shape, generator=torch.Generator().manual_seed(index))
    rows = run.batch_shape(False).rows(Mesh.of(run.pass_config, world.size), world.rank)
    return tokens[rows.start : rows.stop, :-1], tokens[rows.start : rows.stop, 1:]


def lone_rank(device: torch.device, backend: str, size: int) -> Any:
    """The first rank of a world whose other ranks do not exist."""
    transport = NcclTransport(0, device, backend, 600)
    sizes = {"rank": 0, "size": size, "local_size": min(size, 8)}
    return SimpleNamespace(device=device, transport=transport, gather=lambda x: [x] * size, **sizes)


def document_ends(run: Run, index: int) -> list[int]:
    """Where a packed row's documents end. Their lengths are log-normal, with a median of 1,100 tokens."""
    pick, ends = random.Random(index), [0]
    while ends[-1] < run.train.seq_len:
        ends.append(min(ends[-1] + int(pick.lognormvariate(7.0, 1.2)) + 16, run.train.seq_len))
    return ends


def ours(
    run: Run,
    world: World,
    silent: bool = False,
    always_update: bool = False,
    gloo: bool = False,
    packed: bool = False,
) -> Train:
    from hyperlaunch.engine.build import build_engine
    from hyperlaunch.optim.optimizer import Optimizer

    if gloo:  # the transport that GPUs get, over the collectives that the rivals use
        world._transport = NcclTransport(world.rank, world.device, "gloo", world.timeout_s)
    if silent:
        world.transport.collective = _silent_collective
    job = Job(run)
    engine = build_engine(job.engine, model_of(job), run.batch_shape(packed), world)
    optimizer = Optimizer(engine, job.optimizer)

    def train(index: int) -> Tensor:
        tokens, labels = batch_of(run, world, index)
        batch = {"tokens": tokens, "labels": labels}
        if packed:
            row = [torch.arange(stop - start) for start, stop in pairwise(document_ends(run, index))]
            batch["positions"] = torch.cat(row).expand(tokens.shape)
        result = engine.step(batch, index)
        if always_update:  # the optimizer would skip its work on a loss that is not finite
            result = replace(
                result, loss=result.loss.nan_to_num(0, 0, 0), grad_norm=result.grad_norm.nan_to_num(1, 1, 1)
            )
        optimizer.update(result, run.optimizer.lr)
        return result.loss

    return train


def _silent_collective(mesh: Mesh, collective: Any, likes: Any, donated: Any) -> Any:
    """No exchange and no copy: a gather gives the same plausible weights each time."""
    size, made = len(collective.members(mesh, 0)), []

    def launch(tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        if collective.kind == "reduce_scatter":
            return lambda: [x[: len(x) // size] for x in tensors]
        if collective.kind == "all_gather" and not made:
            made.extend(torch.cat([x] * size).to(collective.dtype) for x in tensors)
        return lambda: made or tensors

    return launch


def _plain(run: Run, world: World, compiled: bool) -> tuple[Any, Callable[[nn.Module], None]]:
    """The model on the meta device, and a function that gives (its shards of) it the run's weights."""
    built = model_of(Job(run))
    model: Any = built.module
    if run.pass_config.recompute.policy != "none":
        kept = [torch.ops.aten.mm.default, torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default]
        kept += [
            torch.ops.aten._scaled_dot_product_flash_attention.default,
            torch.ops.aten._scaled_dot_product_cudnn_attention.default,
        ]
        kept += [torch.ops.torch_attn._varlen_attn.default]
        selective = {"context_fn": partial(create_selective_checkpoint_contexts, kept)}
        for layer in model.model.layers:
            options = selective if run.pass_config.recompute.policy == "selective" else {}
            layer.forward = _checkpointed(layer.forward, options)
    for layer in model.model.layers if compiled else ():
        layer.compile(fullgraph=True)

    def materialize(module: Any) -> None:
        module.to_empty(device=world.device)
        if run.model.tie_embeddings and not hasattr(module.lm_head.weight, "to_local"):
            module.lm_head.weight = module.model.embed_tokens.weight
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            local = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()
            first = -(-len(tensor) // world.size) * world.rank if local.shape != tensor.shape else 0
            built.fill(name, (first, *[0] * (tensor.dim() - 1)), local)

    return model, materialize


def _checkpointed(forward: Callable[..., Tensor], options: dict[str, Any]) -> Callable[..., Tensor]:
    """A function of our own, since torch.compile does not start on one of torch's."""
    return lambda *args: checkpoint(forward, *args, use_reentrant=False, **options)


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def _adamw(run: Run, parameters: Any) -> torch.optim.Optimizer:
    config = run.optimizer
    by_mesh = defaultdict(list)  # Experts may lie on a mesh of their own, and no kernel takes two.
    for parameter in parameters:
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    groups = [{"params": own} for own in by_mesh.values()]
    return torch.optim.AdamW(groups, config.lr, config.betas, config.eps, config.weight_decay, fused=True)


def _clip(optimizer: torch.optim.Optimizer, limit: float) -> None:
    groups = [group["params"] for group in optimizer.param_groups]
    norms = [torch.nn.utils.get_total_norm([x.grad for x in own], foreach=True) for own in groups]
    norm = torch.stack([x.full_tensor() if hasattr(x, "full_tensor") else x for x in norms]).norm()
    for own in groups:
        torch.nn.utils.clip_grads_with_norm_(own, limit, norm, foreach=True)


def data_parallel(run: Run, world: World, model: nn.Module, compiled: bool, context: Any) -> Train:
    optimizer, loss_of = _adamw(run, model.parameters()), torch.compile(_loss) if compiled else _loss

    def train(index: int) -> Tensor:
        tokens, labels = (
            x.to(world.device).split(run.train.micro_batch_size) for x in batch_of(run, world, index)
        )
        total = torch.zeros((), device=world.device)
        for number, (x, y) in enumerate(zip(tokens, labels, strict=True), start=1):
            with context(number == len(tokens)):
                loss = loss_of(model(x), y) / len(tokens)
                loss.backward()
            total += loss.detach()
        _clip(optimizer, run.train.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        return total  # this rank's mean; `arena` averages the ranks

    return train


def fsdp2(run: Run, world: World, compiled: bool, prefetch: bool = False, packed: bool = False) -> Train:
    train = _fully_sharded(run, world, *_plain(run, world, compiled), compiled, prefetch)
    return _with_documents(run, world, train) if packed else train


def _with_documents(run: Run, world: World, train: Train) -> Train:
    """Attention becomes torch's kernel for variable lengths, as in torchtitan. A micro-batch has one row."""
    length, batch = run.train.seq_len, SimpleNamespace(ends=None)

    def attend(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
        rows = [x[0].transpose(0, 1) for x in (q, k, v)]
        mixed = varlen_attn(
            *rows, batch.ends, batch.ends, length, length, window_size=(-1, 0), enable_gqa=True
        )
        return mixed[None].transpose(1, 2)

    def train_on_documents(index: int) -> Tensor:
        ends = document_ends(run, index)
        ends += [length] * (64 - len(ends))  # One shape, so that nothing is compiled again.
        batch.ends = torch.tensor(ends, dtype=torch.int32).to(world.device)
        return train(index)

    llama.F = SimpleNamespace(**vars(F) | {"scaled_dot_product_attention": attend})
    return train_on_documents


def library(run: Run, world: World, compiled: bool) -> Train:
    """The same shape in `transformers`, with its grouped matmuls, on FSDP2. It draws no weights."""
    import transformers

    config = transformers.AutoConfig.for_model(**model_of(Job(run)).hub_config | {"use_cache": False})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, experts_implementation="grouped_mm"
        )
    for layer in model.model.layers if compiled else ():
        layer.compile(fullgraph=True)
    forward = model.forward
    model.forward = lambda tokens: forward(tokens).logits
    return _fully_sharded(run, world, model, lambda x: x.to_empty(device=world.device), compiled, True)


def _fully_sharded(
    run: Run,
    world: World,
    model: Any,
    materialize: Callable[[nn.Module], Any],
    compiled: bool,
    prefetch: bool,
) -> Train:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    reshard, on_gpu = bool(run.pass_config.fsdp.reshard_after_forward), world.device.type == "cuda"
    options: dict[str, Any] = {"mesh": init_device_mesh(world.device.type, (world.size,))}
    options["mp_policy"] = MixedPrecisionPolicy(
        torch.bfloat16 if on_gpu else None, torch.float32, cast_forward_inputs=False
    )
    layers = list(model.model.layers)
    for layer in layers:
        fully_shard(layer, reshard_after_forward=reshard, **options)
    fully_shard(model, reshard_after_forward=False, **options)
    for module, following in zip([model, *layers], layers, strict=False) if prefetch or on_gpu else ():
        module.set_modules_to_forward_prefetch([following])
    materialize(model)
    if run.model.tie_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight

    def context(is_last: bool) -> Any:
        """Without resharding, gather and reduce once a step, as hyperlaunch does."""
        model.set_is_last_backward(is_last)
        if not reshard:
            model.set_reshard_after_backward(is_last)
            model.set_requires_gradient_sync(is_last)
        return nullcontext()

    return data_parallel(run, world, model, compiled, context)


def ddp(run: Run, world: World, compiled: bool) -> Train:
    model, materialize = _plain(run, world, compiled)
    materialize(model)
    if world.device.type == "cuda":
        model.forward = torch.autocast("cuda", torch.bfloat16)(model.forward)
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return data_parallel(
        run, world, wrapped, compiled, lambda is_last: nullcontext() if is_last else wrapped.no_sync()
    )


class _Stage(nn.Module):
    def __init__(self, model: Any, layers: list[nn.Module], is_first: bool, is_last: bool) -> None:
        super().__init__()
        self.frequencies = model.model.frequencies
        self.embed = model.model.embed_tokens if is_first else nn.Identity()
        self.layers = nn.ModuleList(layers)
        self.head = nn.Sequential(*([model.model.norm, model.lm_head] if is_last else []))

    def forward(self, x: Tensor) -> Tensor:
        angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * self.frequencies
        x, cos, sin = self.embed(x), angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.head(x)


def pipelining(run: Run, world: World, compiled: bool) -> Train:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    model, materialize = _plain(run, world, compiled)
    materialize(model)
    share, is_first, is_last = (
        run.model.num_layers // world.size,
        world.rank == 0,
        world.rank == world.size - 1,
    )
    part = _Stage(model, list(model.model.layers[world.rank * share :][:share]), is_first, is_last)
    if world.device.type == "cuda":
        part.forward = torch.autocast("cuda", torch.bfloat16)(part.forward)
    count = run.train.global_batch_size // run.train.micro_batch_size
    kind = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}[run.pass_config.pp.schedule]
    schedule = kind(
        PipelineStage(part, world.rank, world.size, world.device),
        count,
        torch.compile(_loss) if compiled else _loss,
    )
    optimizer = _adamw(run, part.parameters())

    def train(index: int) -> Tensor:
        tokens, labels = (x.to(world.device).contiguous() for x in batch_of(run, world, index))
        losses: list[Tensor] = []
        schedule.step(
            *([tokens] if is_first else []),
            target=labels if is_last else None,
            losses=losses,
            return_outputs=False,
        )
        squares = torch.nn.utils.get_total_norm([p.grad for p in part.parameters()], foreach=True).square()
        dist.all_reduce(squares)
        torch.nn.utils.clip_grads_with_norm_(
            part.parameters(), run.train.max_grad_norm, squares.sqrt(), foreach=True
        )
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).mean().detach() * world.size if is_last else squares * 0

    return train


BUILDERS: dict[str, Callable[..., Train]] = {
    "ours": ours,
    "fsdp2": fsdp2,
    "transformers": library,
    "ddp": ddp,
    "pipelining": pipelining,
}
