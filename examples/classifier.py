"""A small image classifier. It tells bars that lie from bars that stand, and both from squares.

hyperlaunch +recipe=examples/classifier.yaml
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch import Term, takes

SIZE = 16
SHAPES = [(2, 8), (8, 2), (4, 4)]


def network() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))

    return nn.Sequential(block(1, 16), block(16, 32), nn.MaxPool2d(SIZE // 4), nn.Flatten(), nn.Linear(32, 3))


class Pictures:
    """Each is drawn anew whenever it is read. The numbers follow from run.seed, on any layout."""

    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> dict[str, Tensor | int]:
        label = index % len(SHAPES)
        (height, width), (top, left) = SHAPES[label], torch.randint(SIZE - 8, (2,))
        image = 0.2 * torch.randn(1, SIZE, SIZE)
        image[:, top : top + height, left : left + width] += 1
        return {"images": image, "labels": label}


@takes(images=(torch.float32, 1, SIZE, SIZE), labels=torch.int64)
def classify(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Term]:
    logits, labels = model(batch["images"]).float(), batch["labels"]
    return {
        "error": Term(F.cross_entropy(logits, labels, reduction="none")),
        "accuracy": Term(logits.argmax(1) == labels, weight=0),
    }
