"""Short runs on tiny pretrained models, each with its export."""

import json

from hyperlaunch.export.command import write_export
from tests.data.making import write_tokenizer
from tests.tiny_families import save_tiny
from tests.train.tuning import load_model, tune

LORA, QLORA = ["lora.rank=4"], ["lora.rank=4", "model.quantize=nf4"]
TRAINED = {
    "whole": ("llama", []),
    "qlora": ("llama", QLORA),
    "frozen": ("qwen3", ["model.freeze=[model.layers.0]"]),
    "conv1d": ("gpt2", LORA),
    "experts": ("qwen3_moe", QLORA),
    "fused": ("phi3", []),
    "added tokens": ("llama", [*LORA, "data.add_tokens=['<think>','</think>']"]),
}


def trained(folder, case):
    """Train and export. Returns the keys of the run."""
    family, keys = TRAINED[case]
    save_tiny(family, folder / "base")
    if case == "added tokens":
        write_tokenizer(folder / "base")
        size = len(json.loads((folder / "base/tokenizer.json").read_text())["model"]["vocab"])
        base = load_model(folder / "base")
        base.resize_token_embeddings(size, mean_resizing=False)
        base.save_pretrained(folder / "base")
        (folder / "text.txt").write_text("<think> the cat sat </think> yes " * 40)
        keys = [*keys, f"data.path={folder / 'text.txt'}"]
    keys = [*keys, "train.seq_len=24", "train.micro_batch_size=1"]
    tune(folder, "run", *keys, "engine=eager")
    write_export(folder / "run", folder / "export", "fp32", check=False)
    return keys
