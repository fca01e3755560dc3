"""Qwen3.5 in `transformers` with PEFT, on one GPU, packed, and on the kernels that hyperlaunch uses.

Its convolution is flash-linear-attention's too, and its attention torch's kernel for variable lengths.
"""

from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from benchmarks.harness.contenders import Train, _adamw, _clip, _loss, batch_of, document_ends
from hyperlaunch.config.schema.run import Run
from hyperlaunch.distributed.world import World


def with_peft(run: Run, world: World, compiled: bool, packed: bool) -> Train:
    """A micro-batch has one row. It draws no weights, and recomputes nothing."""
    import peft
    import transformers

    length, documents = run.train.seq_len, SimpleNamespace()
    _use_kernels(documents, length)
    config = transformers.AutoConfig.for_model(**run.model.args, use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="documents"
        )
    model.to_empty(device=world.device).tie_weights()
    layers = list(model.model.layers)
    model = peft.get_peft_model(model, peft.LoraConfig(r=run.lora.rank, target_modules="all-linear"))
    for module in model.modules():
        if hasattr(module, "layer_idx"):  # It serves only the cache, and each number would be compiled apart.
            module.layer_idx = 0
    for layer in layers if compiled else ():
        layer.compile()
    optimizer = _adamw(run, [x for x in model.parameters() if x.requires_grad])
    loss_of = torch.compile(_loss) if compiled else _loss

    def train(index: int) -> Tensor:
        tokens, labels = (x.to(world.device) for x in batch_of(run, world, index))
        ends = document_ends(run, index) if packed else [0, length]
        positions = torch.cat([torch.arange(stop - start) for start, stop in pairwise(ends)])
        documents.on_host = torch.tensor(ends)
        documents.ends = documents.on_host.to(world.device)
        # One shape, so that nothing is compiled again.
        documents.padded = torch.tensor(ends + [length] * (64 - len(ends))).int().to(world.device)
        masks = {"full_attention": None, "linear_attention": None}
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(tokens, attention_mask=masks, position_ids=positions[None].to(world.device)).logits
        loss = loss_of(logits, labels)
        del logits
        loss.backward()
        _clip(optimizer, run.train.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train


def _use_kernels(documents: Any, length: int) -> None:
    import transformers
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from transformers.models.qwen3_5 import modeling_qwen3_5

    def boundaries() -> dict[str, Tensor]:
        return {"cu_seqlens": documents.ends, "cu_seqlens_cpu": documents.on_host}

    @torch.compiler.disable
    def convolve(layer: Any, x: Tensor, *_: Any, activation: str, **more: Any) -> Tensor:
        return causal_conv1d(x.mT, layer.weight[:, 0], layer.bias, activation=activation, **boundaries())[
            0
        ].mT

    @torch.compiler.disable
    def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: Any) -> Any:
        return chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True, **boundaries())

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **more: Any) -> Any:
        rows, ends = [x[0].transpose(0, 1) for x in (q, k, v)], documents.padded
        return varlen_attn(*rows, ends, ends, length, length, window_size=(-1, 0), enable_gqa=True)[
            None
        ], None

    modeling_qwen3_5.causal_conv1d_forward = convolve
    modeling_qwen3_5.torch_chunk_gated_delta_rule = delta_rule
    transformers.AttentionInterface.register("documents", attend)
