"""Seeded samples that form trees, and training on each of them alone in plain PyTorch."""

import copy
import random

import torch
import torch.nn.functional as F

from hyperlaunch.data.corpus.trees import BLOCK
from tests.data.making import chat, write_records
from tests.objectives.pair_files import run_of

RATE = 0.1
# As Qwen3's does, it keeps the reasoning of the last answer only.
DROPS_REASONING = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content if loop.last else m.content.split('|')[-1] }}"
    "<end>\n{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


class MasksItsShift(torch.nn.Module):
    """It keeps documents apart, but would give a branch's first token the last one of the branch before."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(257, 8), torch.nn.Linear(8, 257)

    def forward(self, tokens, positions=None):
        x = self.embed(tokens)
        before = F.pad(x, (0, 0, 1, 0))[:, :-1]
        return self.head(x + (before if positions is None else before * (positions > 0)[..., None]))


def random_samples(seed, count, longest=100, vocab_size=200):
    """Records of ids and labels. Most go on from some point of an earlier one, even within its answer."""
    draw, records = random.Random(seed), []

    def words(least, most):
        return [draw.randrange(3, vocab_size) for _ in range(draw.randint(least, most))]

    for number in range(count):
        earlier = draw.choice(records)["input_ids"] if number % 5 else words(BLOCK + 2, BLOCK + 8)
        prompt = (earlier[: draw.randint(BLOCK + 1, len(earlier))] + words(0, longest // 3))[: longest - 20]
        answer, question, second = words(1, 8), words(0, 4), words(0, 8)
        labels = [-100] * len(prompt) + answer + [-100] * len(question) + second
        records.append({"input_ids": prompt + answer + question + second, "labels": labels})
    return records


def reasoning_chats(seed, count, num_turns):
    draw = random.Random(seed)

    def text():
        return "".join(draw.choices("abcdefgh", k=draw.randint(1, 5)))

    return [
        chat(*(x for _ in range(num_turns) for x in (text(), f"{text()}|{text()}"))) for _ in range(count)
    ]


def tree_run(folder, name, records, *keys):
    """One unclipped step of SGD over all of the records."""
    file = write_records(folder / "samples.jsonl", records)
    plain = f"optimizer=sgd optimizer.lr={RATE} train.max_grad_norm=null lr_schedule.kind=constant"
    size = "train.seq_len=160 train.global_batch_size=12 train.micro_batch_size=1 train.epochs=1"
    return run_of(folder, name, f"model.pretrained={folder / 'base'} data.path={file}", plain, size, *keys)


def step_alone(model, records):
    """The loss, and the model after the same step."""
    labels = [torch.tensor(record["labels"][1:]) for record in records]
    count, total = sum(int((each >= 0).sum()) for each in labels), 0.0
    trained = copy.deepcopy(model)
    gradients = [torch.zeros_like(weight) for weight in trained.parameters()]
    for record, own in zip(records, labels, strict=True):
        alone = copy.deepcopy(model)  # The library keeps the frequencies of the longest sequence so far.
        logits = alone(input_ids=torch.tensor([record["input_ids"][:-1]]), use_cache=False).logits[0]
        loss = F.cross_entropy(logits.double(), own, reduction="sum") / count
        loss.backward()
        total += loss.item()
        for gradient, used in zip(gradients, alone.parameters(), strict=True):
            if used.grad is not None:
                gradient += used.grad
    for weight, gradient in zip(trained.parameters(), gradients, strict=True):
        weight.data -= RATE * gradient  # Once, since each update rounds the weight.
    return total, trained
