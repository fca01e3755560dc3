"""Models that cannot be captured."""

import random
from collections import defaultdict

import torch
from torch import nn

VOCABULARY, WIDTH = 33, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.rare, self.never = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, is_rare):
        x = x + self.inner(x).tanh()
        if is_rare.any():
            x = x.clone()
            x[is_rare] = self.rare(x[is_rare])
        return x


class Branching(nn.Module):
    """Few rows have a token below 2. So in most steps some rank skips a block, and some weights of others."""

    def __init__(self, size=VOCABULARY):
        super().__init__()
        self.embed, self.head = nn.Embedding(size, WIDTH), nn.Linear(WIDTH, size, bias=False)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head.weight, self.gain = self.embed.weight, nn.Parameter(torch.tensor(0.3))

    def forward(self, tokens):
        x = self.blocks[0](self.embed(tokens), tokens == 0)
        chosen = tokens == 1
        if chosen.any():
            x = x.clone()
            x[chosen] = self.blocks[1](x[chosen], tokens[chosen] == 0)
        return self.gain * self.head(self.blocks[2](x, tokens == 0))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.num_calls, self.memory, self.sizes = 0, None, []
        self.register_buffer("level", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.num_calls += 1
        self.sizes.append(len(x))
        self.level = 0.9 * self.level + 0.1
        y = self.norm(self.linear(x).mT).mT * (1 + 1 / self.num_calls + self.level + 0.01 * len(self.sizes))
        y = y if self.memory is None else y + self.memory
        self.memory = y.detach().mean((0, 1))
        return x + y


class Stateful(nn.Module):
    def __init__(self, noise=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks, self.noise = nn.Sequential(Counting(), Counting()), noise

    def forward(self, tokens):
        x = self.embed(tokens)
        if self.noise and self.training:
            x = nn.functional.dropout(x, self.noise) * (1 + self.noise * random.random())
        return self.head(self.blocks(x))


class Hooked(Branching):
    def __init__(self):
        super().__init__()
        self.embed.weight.register_hook(lambda gradient: 0.1 * gradient)
        self.blocks[0].inner.weight.register_post_accumulate_grad_hook(_drop_first_row)


def _drop_first_row(weight):
    weight.grad[0] = 0


class WithPenalty(Branching):
    def forward(self, tokens):
        logits = super().forward(tokens)
        return logits, 0.5 * logits.square().mean()


class Schedule:
    num_calls = 0


class Noisy(nn.Module):
    """Its state lies in a generator, an object and a defaultdict."""

    def __init__(self):
        super().__init__()
        self.linear, self.schedule = nn.Linear(WIDTH, WIDTH), Schedule()
        self.generator, self.counts = torch.Generator(), defaultdict(int)

    def forward(self, x):
        self.schedule.num_calls += 1
        self.counts["calls"] += 1
        gain = 1 / self.schedule.num_calls + 1 / self.counts["calls"]
        return x + gain * self.linear(x) * torch.rand(x.shape, generator=self.generator)


class WithHelpers(Stateful):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Noisy(), Noisy())


class MovesItsWeight(Branching):
    def forward(self, tokens):
        weight = self.blocks[0].inner.weight
        weight.data = weight.data.clamp(-0.2, 0.2)
        return super().forward(tokens)


class ClampsLate(Branching):
    num_calls = 0

    def forward(self, tokens):
        self.num_calls += 1
        if self.num_calls > 4:
            self.blocks[0].inner.weight.data.clamp_(-0.01, 0.01)
        return super().forward(tokens)


class MergesInEval(Branching):
    def train(self, mode=True):
        if mode != self.training:
            self.blocks[0].inner.bias.data += -1.0 if mode else 1.0
        return super().train(mode)
