"""Objectives, models and data sets as a user would write them."""

import torch
import torch.nn.functional as F
from torch import nn

from hyperlaunch import Term, takes, token_logprobs
from tests.layouts import small_llama


def focal(model, batch, gamma=2.0):
    logprobs = token_logprobs(model(batch["tokens"]), batch["labels"])
    losses = -logprobs * (1 - logprobs.exp()) ** gamma
    return {
        "focal": Term(losses, "labels"),
        "likely": Term((logprobs > -5) & (logprobs < 0), "labels", weight=0),
    }


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.score = small_llama().model, nn.Linear(32, 1)

    def forward(self, tokens):
        return self.score(self.model(tokens, None))[..., 0]


@takes(tokens=(torch.int64, 2, "seq_len"), is_read=(torch.bool, 2, "seq_len"), counts=torch.bool)
def ranking(model, batch):
    scores = model(batch["tokens"].flatten(0, 1)).view_as(batch["tokens"]).where(batch["is_read"], 0).sum(2)
    losses = -F.logsigmoid(0.1 * (scores[:, 0] - scores[:, 1])) * batch["counts"]
    return {"ranking": Term(losses, "counts"), "size": Term(scores.square().mean(), weight=0.001)}


@takes(tokens=(torch.int64, 2, "seq_len"))
def lengths(model, batch):
    return {"length": Term(model(batch["tokens"][:, 0]).square())}


class Rankings:
    """It draws anew whenever a sample is read."""

    def __init__(self, size=22):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        tokens = torch.randint(257, (2, 64))
        return {"tokens": tokens, "is_read": tokens < 9 * (index + 1), "counts": index % 3 != 1}


class WithPenalty(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = small_llama()

    def forward(self, tokens):
        hidden = self.inner.model(tokens, None)
        return self.inner.lm_head(hidden), hidden[..., :4].square().mean(-1)


def with_remarks():
    return [{"tokens": torch.arange(4), "remark": {"by": object()}}]
