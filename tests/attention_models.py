"""Small transformers whose attention is written in each of the ways that people write it."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

HEADS, WINDOW, CAP = 4, 5, 2.0


def distances(q):
    places = torch.arange(q.shape[2], device=q.device)
    return places[:, None] - places


def repeated(x):
    return x[:, :, None].expand(-1, -1, HEADS // x.shape[1], -1, -1).flatten(1, 2)


def scores_of(q, k):
    return q @ repeated(k).transpose(-1, -2) / math.sqrt(q.shape[-1])


def masked(visible):
    def attend(block, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, visible(distances(q)), enable_gqa=True)

    return attend


def chunks(block, q, k, v):
    places = torch.arange(q.shape[2], device=q.device)
    visible = (places[:, None] // 6 == places // 6) & (places <= places[:, None])
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)


def by_hand(block, q, k, v):
    lower = torch.ones(q.shape[2], q.shape[2], device=q.device).tril()
    return scores_of(q, k).masked_fill(lower == 0, -1e9).softmax(-1) @ repeated(v)


def from_a_buffer(block, q, k, v):
    hidden = block.lower[:, :, : q.shape[2], : q.shape[2]] == 0
    return scores_of(q, k).masked_fill(hidden, -math.inf).softmax(-1) @ repeated(v)


def soft_cap(block, q, k, v):
    visible = (distances(q) >= 0) & (distances(q) < WINDOW)
    scores = CAP * (scores_of(q, k) / CAP).tanh() + torch.where(visible, 0.0, torch.finfo(q.dtype).min)
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ repeated(v)


def learned_slopes(block, q, k, v):
    """As BLOOM has it: with the heads merged into the batch."""
    batch, length = len(q), q.shape[2]
    bias = (block.by_head[:, None, None] * torch.arange(length, device=q.device) / 8).repeat(batch, 1, 1)
    q, k, v = (x.flatten(0, 1) for x in (q, repeated(k), repeated(v)))
    scores = bias.to(q.dtype).baddbmm(q, k.mT, alpha=0.4).view(batch, HEADS, length, length)
    weights = scores.masked_fill(distances(scores) < 0, -math.inf).softmax(-1)
    return torch.bmm(weights.view(-1, length, length), v).view(batch, HEADS, length, -1)


def sinks(block, q, k, v):
    scores = scores_of(q, k).masked_fill(distances(q) < 0, -math.inf)
    joined = torch.cat([scores, block.by_head.view(1, -1, 1, 1).expand(len(q), -1, q.shape[2], -1)], -1)
    joined = joined - joined.max(-1, keepdim=True).values
    return joined.softmax(-1)[..., :-1] @ repeated(v)


def narrow_values(block, q, k, v):
    mixed = F.scaled_dot_product_attention(q, k, v[..., : v.shape[-1] // 2], is_causal=True, enable_gqa=True)
    return torch.cat([mixed, -mixed], -1)


def dropped(block, q, k, v):
    share = 0.3 if block.training else 0.0
    return F.scaled_dot_product_attention(q, k, v, dropout_p=share, is_causal=True, enable_gqa=True)


def in_window(b, h, q, k):
    return (q >= k) & (q - k < WINDOW)


def capped(score, b, h, q, k):
    return CAP * torch.tanh(score / CAP)


def flex(block, q, k, v):
    mask = create_block_mask(in_window, None, None, q.shape[2], q.shape[2], q.device)
    return flex_attention(q, k, v, capped, mask, enable_gqa=True)


def flex_with_a_table(block, q, k, v):
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, q.shape[2], q.shape[2], q.device)

    def relative(score, b, h, q, k):
        return score + block.by_distance[h][(q - k).clamp(0, 7)]

    return torch.compile(flex_attention)(q, k, v, relative, mask, enable_gqa=True)


def flex_from_the_batch(block, q, k, v):
    def of_one_kind(b, h, q, k):
        return (q >= k) & (block.tokens[b, q] % 3 == block.tokens[b, k] % 3)

    mask = create_block_mask(of_one_kind, len(q), None, q.shape[2], q.shape[2], q.device)
    return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)


def flex_with_listed_blocks(block, q, k, v):
    """Each block of 4 queries lists itself and the one before, which hides more than the mask_mod does."""
    own = torch.arange(-(-q.shape[2] // 4), device=q.device, dtype=torch.int32)
    indices = (own[:, None] - own).clamp(min=0)[None, None]
    counts = (own + 1).clamp(max=2)[None, None]
    mask = BlockMask.from_kv_blocks(
        counts, indices, BLOCK_SIZE=4, mask_mod=lambda b, h, q, k: q >= k, seq_lengths=(q.shape[2],) * 2
    )
    return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)


def flex_with_sums(block, q, k, v):
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, q.shape[2], q.shape[2], q.device)
    mixed, aux = flex_attention(q, k, v, block_mask=mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
    return mixed * (aux.lse - block.by_head[:, None]).sigmoid()[..., None].to(q.dtype)


WAYS = {
    "causal": lambda block, q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
    "full": lambda block, q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
    "window": masked(lambda distance: (distance >= 0) & (distance < WINDOW)),
    "both sides": masked(lambda distance: distance.abs() <= 3),
    "dilated": masked(lambda distance: (distance >= 0) & (distance % 2 == 0)),
    "chunks": chunks,
    "by hand": by_hand,
    "from a buffer": from_a_buffer,
    "soft cap": soft_cap,
    "learned slopes": learned_slopes,
    "sinks": sinks,
    "narrow values": narrow_values,
    "flex": flex,
    "flex_table": flex_with_a_table,
    "flex from the batch": flex_from_the_batch,
    "flex with listed blocks": flex_with_listed_blocks,
    "flex with sums": flex_with_sums,
}


class Block(nn.Module):
    """Queries, keys and values come from one matrix, and so do gate and up."""

    def __init__(self, attend, width, key_heads):
        super().__init__()
        dim, self.attend, self.width = HEADS * width, attend, width
        self.sections = [dim, key_heads * width, key_heads * width]
        self.norm = nn.LayerNorm(dim)
        self.qkv, self.out = nn.Linear(dim, sum(self.sections)), nn.Linear(dim, dim)
        self.gate_up, self.down = nn.Linear(dim, 2 * dim), nn.Linear(dim, dim)
        self.by_head, self.by_distance = nn.Parameter(torch.ones(HEADS)), nn.Parameter(torch.zeros(HEADS, 8))
        self.register_buffer("lower", torch.ones(1, 1, 32, 32).tril())

    def forward(self, x, tokens):
        self.tokens = tokens
        parts = self.qkv(self.norm(x)).split(self.sections, -1)
        q, k, v = (part.unflatten(-1, (-1, self.width)).transpose(1, 2) for part in parts)
        x = x + self.out(self.attend(self, q, k, v).transpose(1, 2).flatten(2))
        gate, up = self.gate_up(x.tanh()).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Transformer(nn.Module):
    """It takes no positions, and has no parallel plan."""

    def __init__(self, way, width=8, key_heads=2, num_layers=2, max_len=32):
        super().__init__()
        dim, attend = HEADS * width, {**WAYS, "dropout": dropped}.get(way, way)
        self.embed, self.places = nn.Embedding(257, dim), nn.Embedding(max_len, dim)
        self.blocks = nn.ModuleList(Block(attend, width, key_heads) for _ in range(num_layers))
        self.head = nn.Linear(dim, 257)

    def forward(self, tokens):
        x = self.embed(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = block(x, tokens)
        return 8 * (self.head(x) / 8).tanh()
