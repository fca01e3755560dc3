"""Questions about ages, and their reward. This writes the questions: python examples/ages.py FOLDER"""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

NAMES = ("Anna", "Ben", "Carla", "David", "Emma", "Frank", "Grace", "Henry", "Julia", "Leo", "Mia", "Tom")


def first_number(completions: list[Any], answer: list[int], **_: Any) -> list[float]:
    """1 if the first number in the reply is the right one."""
    found = [re.search(r"\d+", messages[-1]["content"]) for messages in completions]
    return [
        float(match is not None and int(match[0]) == age) for match, age in zip(found, answer, strict=True)
    ]


def write_split(folder: Path, name: str, count: int) -> None:
    pick = random.Random(name)
    with (folder / f"{name}.jsonl").open("w") as file:
        for _ in range(count):
            ages = dict(zip(pick.sample(NAMES, 3), pick.sample(range(10, 100), 3), strict=True))
            facts = " ".join(f"{who} is {age}." for who, age in ages.items())
            asked = pick.choice(list(ages)[1:])  # Were it ever the first, repeating the facts would pay.
            prompt = [{"role": "user", "content": f"How old is {asked}? {facts}"}]
            print(json.dumps({"prompt": prompt, "answer": ages[asked]}), file=file)


if __name__ == "__main__":
    out = Path(sys.argv[1] if len(sys.argv) > 1 else "ages")
    out.mkdir(parents=True, exist_ok=True)
    write_split(out, "train", 1000)
    write_split(out, "test", 48)
    print(f"Wrote train.jsonl and test.jsonl to {out}.")
