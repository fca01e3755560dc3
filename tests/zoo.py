"""Models as users might write them."""

import torch
import torch.nn.functional as F
from torch import nn

from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.models import shift


class Doing(nn.Module):
    def __init__(self, what):
        super().__init__()
        self.embed, self.head, self.what = nn.Embedding(257, 8), nn.Linear(8, 257), what
        self.register_buffer("count", torch.zeros(()))

    def forward(self, tokens):
        return self.head(self.what(self, self.embed(tokens) * 2))


class Mixing(nn.Module):
    """Mixes positions in the named way, in each of its blocks."""

    def __init__(self, way, dim=8, num_layers=2):
        super().__init__()
        self.embed = nn.Embedding(257, dim)
        self.layers = nn.ModuleList(MixingBlock(way, dim) for _ in range(num_layers))
        self.head = nn.Linear(dim, 257)

    def forward(self, tokens, positions=None):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class MixingBlock(nn.Module):
    def __init__(self, way, dim):
        super().__init__()
        self.way = way
        self.linear = nn.Linear(dim, dim)
        self.kernel = nn.Parameter(torch.empty(dim, dim, 3))

    def forward(self, x):
        return x + torch.tanh(self.linear(WAYS[self.way](x, self.kernel)))


def _padded(mode, x):
    return F.pad(x.transpose(1, 2), (2, 0), mode=mode)[..., :-2].transpose(1, 2)


def _assigned(x):
    shifted = torch.zeros_like(x)
    shifted[:, 1:] = x[:, :-1]
    shifted[:, 0] = 1.0
    return shifted


SHIFTS = {
    "rotate": lambda x, _: torch.roll(x, 2, 1),
    "rotate back": lambda x, _: torch.roll(x, -2, dims=1),
    "wrap": lambda x, _: _padded("circular", x),
    "extend": lambda x, _: _padded("replicate", x),
    "zeros": lambda x, _: _padded("constant", x),
    "cat": lambda x, _: torch.cat([x[:, -2:], x[:, :-2]], 1),
    "cat of zeros": lambda x, _: torch.cat([x.new_zeros(len(x), 2, x.shape[2]), x[:, :-2]], 1),
    "cat of zeros_like": lambda x, _: torch.cat([torch.zeros_like(x[:, :1])] * 2 + [x[:, :-2]], 1),
    "conv": lambda x, w: F.conv1d(F.pad(x.transpose(1, 2), (2, 0)), w).transpose(1, 2),
    "conv then cut": lambda x, w: F.conv1d(x.transpose(1, 2), w, padding=2)[..., :-2].transpose(1, 2),
}
WAYS = {
    **SHIFTS,
    "long rotate": lambda x, _: torch.roll(x, 11, 1),
    "dilated": lambda x, w: F.conv1d(F.pad(x.transpose(1, 2), (10, 0)), w, dilation=5).transpose(1, 2),
    "assigned": lambda x, _: _assigned(x),
    "difference": lambda x, _: F.pad(x[:, 1:] - x[:, :-1], (0, 0, 1, 0)),
    "cumsum": lambda x, _: x.cumsum(1),
    "mean": lambda x, _: x - x.mean(1, keepdim=True),
    "scores": lambda x, _: (x @ x.transpose(1, 2)).softmax(-1) @ x,
    "flat roll": lambda x, _: torch.roll(x, 1),
    "first": lambda x, _: x * x[:, :1],
    "noise": lambda x, _: x + torch.randn_like(x),
    "counts": lambda x, _: x + torch.poisson(torch.ones_like(x)),
}


class Offset(nn.Module):
    """Ends in a sum whose gradient is the parameter's own."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.empty(1, 16, 8))

    def forward(self, x):
        return x.tanh() + self.offset


def offsets():
    return nn.Sequential(nn.Embedding(257, 8), Offset(), Offset(), nn.Linear(8, 257))


def shift_model():
    return shift.ShiftModel(ModelConfig(kind="shift", vocab_size=257, dim=16, num_layers=2, ffn_dim=24))


class HalfGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class GptBlock(nn.Module):
    def __init__(self, dim, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)
        self.mlp = nn.Sequential(nn.Linear(dim, 2 * dim), nn.ReLU(inplace=True), nn.Linear(2 * dim, dim))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        q, k, v = (
            part.unflatten(-1, (2, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.0)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).contiguous().view(x.shape)))
        x = x.clone()
        x += self.mlp(x.tanh())
        return x


class Gpt(nn.Module):
    """Learned positions, biases, a value that skips all blocks, and parameters of every awkward kind."""

    PLAN = (
        ("embed", "vocabulary"),
        ("blocks.*.mlp.0", "column"),
        ("blocks.*.mlp.2", "row"),
        ("blocks.*.qkv", "column"),
    )

    def __init__(self, dim=16, num_layers=4, dropout=0.0, custom=False):
        super().__init__()
        self.embed = nn.Embedding(257, dim, padding_idx=3)
        self.places = nn.Embedding(64, dim)
        self.frozen = nn.Linear(dim, dim).requires_grad_(False)
        self.unused = nn.Parameter(torch.ones(5))
        self.scalar = nn.Parameter(torch.tensor(1.0))
        self.single = nn.Parameter(torch.ones(1))
        self.register_buffer("gain", torch.linspace(0.5, 1.5, dim))
        self.blocks = nn.ModuleList(GptBlock(dim, dropout) for _ in range(num_layers))
        self.head = nn.Linear(dim, 257)
        self.custom = custom

    def forward(self, tokens):
        first = self.embed(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        x = self.frozen(first) * self.gain * torch.tensor(0.5)
        for block in self.blocks:
            x = block(x)
        if self.custom:
            with torch.no_grad():
                size = x.abs().mean((1, 2), keepdim=True)
            x = HalfGradient.apply(x) / size.clamp(max=0.01) / 100
        return self.head((x + first) * self.scalar * self.single)


class ScaledBlock(nn.Module):
    def __init__(self, dim, scale):
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.mlp = nn.Sequential(nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))
        self.scale = nn.Parameter(torch.full((dim,), scale))

    def forward(self, x):
        return x + self.scale * self.mlp(self.norm(x))


class LayerScaled(nn.Module):
    def __init__(self, dim=16, scale=1e-6):
        super().__init__()
        self.embed = nn.Embedding(257, dim)
        self.blocks = nn.Sequential(ScaledBlock(dim, scale), ScaledBlock(dim, scale))
        self.head = nn.Linear(dim, 257)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def zero_initialized():
    """The head and the end of each block start at zero."""
    model = LayerScaled(scale=1.0)
    for linear in (model.head, *(block.mlp[2] for block in model.blocks)):
        nn.init.zeros_(linear.weight)
        nn.init.zeros_(linear.bias)
    return model


class NoisyBlock(nn.Module):
    """Draws for each element, for each row, for the whole batch, and with the batch in second place."""

    def __init__(self, dim, attention_dropout):
        super().__init__()
        self.up, self.down = nn.Linear(dim, 2 * dim), nn.Linear(2 * dim, dim)
        self.channels = nn.Dropout1d(0.2)
        self.attention_dropout = attention_dropout

    def forward(self, x):
        if not self.training:
            return x + self.down(self.up(x).tanh())
        hidden = self.up(x + 0.1 * torch.randn_like(x)).tanh() * (1 + torch.rand(()))
        hidden = self.channels(hidden.transpose(1, 2)).transpose(1, 2)
        branch = F.dropout(self.down(hidden).transpose(0, 1), 0.2).transpose(0, 1)
        heads = [branch.unflatten(-1, (2, -1)).transpose(1, 2)] * 3
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=self.attention_dropout, is_causal=True)
        branch = mixed.transpose(1, 2).flatten(2) + torch.randn(x.shape[-1])
        return x + branch * x.new_empty(len(x), 1, 1).bernoulli_(0.7).div_(0.7)


class Noisy(nn.Module):
    PLAN = (("embed", "vocabulary"), ("blocks.*.up", "column"), ("blocks.*.down", "row"))

    def __init__(self, dim=8, attention_dropout=0.1):
        super().__init__()
        self.embed, self.head = nn.Embedding(257, dim), nn.Linear(dim, 257)
        self.blocks = nn.Sequential(*(NoisyBlock(dim, attention_dropout) for _ in range(2)))

    def forward(self, tokens, positions=None):
        return self.head(self.blocks(self.embed(tokens)))
