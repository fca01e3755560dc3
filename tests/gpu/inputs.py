"""Real text, a real tokenizer, and a pretrained model of true size that takes no disk."""

import json
import math
import random
import shutil
from pydoc_data.topics import topics

from huggingface_hub import hf_hub_download

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.tasks.build import model_of

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "\n\n".join(topics.values())  # Python's language reference


def write_text(file):
    file.write_text(TEXT * 2, encoding="utf-8")
    return file


def mixed_lengths(pick, longest):
    """Log-normal, as chats are: most have a few hundred tokens, and a few have thousands."""
    while True:
        yield min(max(int(pick.lognormvariate(5.8, 1.0)), 16), longest)


def write_chats(file, count=1000):
    pick, words = random.Random(0), TEXT.split()
    with file.open("w") as lines:
        for _, length in zip(range(count), mixed_lengths(pick, 2000), strict=False):
            start = pick.randrange(len(words) - length)
            parts = {
                "user": words[start : start + length // 3],
                "assistant": words[start + length // 3 : start + length],
            }
            messages = [{"role": role, "content": " ".join(part)} for role, part in parts.items()]
            lines.write(json.dumps({"messages": messages}) + "\n")
    return file


def write_pretrained(folder, shape, *keys):
    """A Hugging Face folder of one of our shapes. Its weights are a hole in the file, and read as zeros."""
    model = model_of(Job(compose([f"model={shape}", "train.seq_len=8192", *keys])), weights=False)
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, name), folder / name)
    (folder / "config.json").write_text(json.dumps(model.hub_config))
    return _with_hollow_weights(folder, model.module)


def write_gemma3_4b(folder):
    """With the published sizes, and the tests' small tokenizer."""
    import torch
    import transformers

    from tests.pictures.families import FAMILIES, save_processor

    text = {"vocab_size": 262208, "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    tower = {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
    }
    tower |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
    tiny = FAMILIES["gemma3"]
    sizes = {"text_config": text, "vision_config": tower, "mm_tokens_per_image": 256}
    config = transformers.Gemma3Config(**tiny.config | sizes)
    config.save_pretrained(folder)
    images = tiny.images | {"size": {"height": 896, "width": 896}}
    save_processor(tiny._replace(images=images, processor={"image_seq_length": 256}), folder)
    with torch.device("meta"):
        return _with_hollow_weights(folder, transformers.Gemma3ForConditionalGeneration(config))


def _with_hollow_weights(folder, module):
    entries, size = {}, 0
    stored = module.state_dict().keys()
    for name, parameter in (*module.named_parameters(), *module.named_buffers()):
        if name not in stored:
            continue
        start, size = size, size + 2 * math.prod(parameter.shape)
        entries[name] = {"dtype": "BF16", "shape": list(parameter.shape), "data_offsets": [start, size]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + size)
    return folder
