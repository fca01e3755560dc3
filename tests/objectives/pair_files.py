"""Small files of pairs, and runs on them."""

import json
import random

from hyperlaunch.config.compose import compose

KEYS = "train.seq_len=64 train.global_batch_size=4 train.steps=3 inductor.mode=none launch.device=cpu"
SMALL = "model.dim=32 model.num_layers=2 model.ffn_dim=44 model.vocab_size=257"


def random_pairs(count, seed=0):
    """Of many lengths, so that rows hold different numbers of them."""
    draw = random.Random(seed)

    def text(letters, most):
        return "".join(draw.choices(letters, k=draw.randint(1, most)))

    return [
        {"prompt": text("abcdef", 16), "chosen": " " + text("ghij", 12), "rejected": " " + text("klmn", 12)}
        for _ in range(count)
    ]


def save(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def run_of(folder, name, *overrides):
    """The data is `folder`/pairs.jsonl, and the model a small Llama, unless the overrides name others."""
    if not (folder / "pairs.jsonl").exists():
        save(folder / "pairs.jsonl", random_pairs(40))
    given = " ".join(overrides).split()
    has_model = any(key.startswith(("model.pretrained", "model._target_")) for key in given)
    data = [] if any("data._target_" in key for key in given) else [f"data.path={folder / 'pairs.jsonl'}"]
    keys = dict(
        key.split("=", 1) for key in (*KEYS.split(), *[*SMALL.split()] * (not has_model), *data, *given)
    )
    return compose([f"run.dir={folder / name}", *(f"{key}={value}" for key, value in keys.items())])
