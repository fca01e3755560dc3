"""A reward model: it learns to give the chosen answer of a pair the higher score.

hyperlaunch +recipe=examples/reward_model.yaml
"""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch import Term, takes


class RewardModel(nn.Module):
    """Gives each token the score of the text up to it."""

    def __init__(self, length: int, dim: int = 64) -> None:
        super().__init__()
        self.embed, self.places = nn.Embedding(256, dim), nn.Embedding(length, dim)
        self.blocks = nn.ModuleList(Block(dim) for _ in range(2))
        self.score = nn.Linear(dim, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.places.weight
        for block in self.blocks:
            x = block(x)
        return self.score(x)[..., 0]


class Block(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(dim), nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (y.unflatten(-1, (4, -1)).transpose(1, 2) for y in self.qkv(self.norm(x)).chunk(3, -1))
        return x + self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


def pairs(length: int) -> list[dict[str, Tensor]]:
    """A sample has both texts, as bytes, and the place of each one's last byte."""
    samples = []
    for line in Path(__file__).with_name("pairs.jsonl").read_text(encoding="utf-8").splitlines():
        pair = json.loads(line)
        texts = [f"{pair['prompt']} {pair[answer]}".encode()[-length:] for answer in ("chosen", "rejected")]
        tokens = torch.tensor([list(text.ljust(length)) for text in texts])
        samples.append({"tokens": tokens, "last": torch.tensor([len(text) - 1 for text in texts])})
    return samples


@takes(tokens=(torch.int64, 2, "seq_len"), last=(torch.int64, 2))
def bradley_terry(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Term]:
    scores = model(batch["tokens"].flatten(0, 1)).view_as(batch["tokens"]).float()
    chosen, rejected = scores.gather(2, batch["last"][..., None])[..., 0].unbind(1)
    return {"ranking": Term(-F.logsigmoid(chosen - rejected)), "accuracy": Term(chosen > rejected, weight=0)}
