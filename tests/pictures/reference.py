"""Chats with pictures, and training on them in `transformers` with each chat alone."""

import json
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from hyperlaunch.config.compose import compose
from hyperlaunch.data.pictures.processor import processor_class

SIZES = [(30, 20), (16, 40), (24, 24), (50, 17), (18, 21)]
RATE = 0.1


def noise(seed, size):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def text(words):
    return {"type": "text", "text": words}


def write_chats(folder, counts=(1, 0, 3, 2, 0, 1), name="chats"):
    """A chat with each of these numbers of pictures. A third picture stands in a second turn."""
    records, num_drawn = [], 0
    for number, count in enumerate(counts):
        files = [f"{name}-{num_drawn + index}.png" for index in range(count)]
        for file in files:
            noise(num_drawn, SIZES[num_drawn % len(SIZES)]).save(folder / file)
            num_drawn += 1
        first = [{"type": "image"}, text(f"Q{number}?"), {"type": "image"}]
        turns = [first[: count + 1] if count else first[1:2], [text(f"A{number}" + "!" * number)]]
        turns += [[text("And"), {"type": "image"}], [text("Too.")]] if count == 3 else []
        roles = ["user", "assistant"] * 2
        messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
        records.append({"messages": messages, "images": files})
    return write_records(folder / f"{name}.jsonl", records)


def write_records(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def picture_run(model, data, run_dir, *overrides):
    """Unclipped SGD, on a batch that holds a whole epoch of `write_chats`."""
    keys = [f"model.pretrained={model}", f"data.path={data}", f"run.dir={run_dir}", "launch.device=cpu"]
    keys += ["train.seq_len=320", "train.global_batch_size=4", "train.micro_batch_size=1", "train.epochs=2"]
    keys += ["optimizer=sgd", f"optimizer.lr={RATE}", "optimizer.momentum=0", "optimizer.weight_decay=0"]
    keys += ["train.max_grad_norm=null", "lr_schedule.kind=constant", "inductor.mode=none"]
    merged = dict(override.split("=", 1) for override in (*keys, *overrides))
    return compose([f"{key}={value}" for key, value in merged.items()])


def load_whole(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def own_processor(folder):
    """AutoProcessor would ask for torchvision, for the sake of videos."""
    kind = processor_class(folder, transformers.AutoConfig.from_pretrained(folder))
    settings = json.loads((folder / "processor_config.json").read_text())
    settings.pop("processor_class", None)
    parts = dict.fromkeys(kind.get_attributes())
    parts["image_processor"] = AutoImageProcessor.from_pretrained(folder, backend="pil")
    parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder)
    with patch.object(kind, "check_argument_for_proper_class"):
        return kind(**parts, **settings, chat_template=parts["tokenizer"].chat_template)


def encoded(processor, messages, images, **options):
    """The model's arguments for one chat. Each answer counts, through the token that ends it."""

    def up_to(count, prompt):
        written = processor.tokenizer.apply_chat_template(
            messages[:count], tokenize=False, add_generation_prompt=prompt
        )
        num_images = sum(part["type"] == "image" for each in messages[:count] for part in each["content"])
        given = {"images": [images[:num_images]], **options} if num_images else {}
        text = written if prompt else written.removesuffix("\n")
        return processor(text=[text], add_special_tokens=False, return_tensors="pt", **given)

    inputs = dict(up_to(len(messages), False))
    labels = torch.full_like(inputs["input_ids"], -100)
    for index in range(1, len(messages), 2):
        start, stop = (up_to(index + after, not after)["input_ids"].shape[1] for after in (0, 1))
        labels[0, start:stop] = inputs["input_ids"][0, start:stop]
    return inputs, labels


def encoded_chats(folder, file, **options):
    processor, records = own_processor(folder), map(json.loads, file.read_text().splitlines())
    return [
        encoded(processor, each["messages"], [Image.open(file.parent / x) for x in each["images"]], **options)
        for each in records
    ]


def log_probability(model, inputs, labels):
    logits = model(**inputs, use_cache=False).logits[0, :-1]
    return -torch.nn.functional.cross_entropy(logits, labels[0, 1:], reduction="sum")


def train_alone(model, chats, trains, num_steps=2, rate=RATE):
    """Returns each step's loss. `trains` says it of a parameter's name."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trains(name))
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], rate)
    count, losses = sum(int((labels >= 0).sum()) for _, labels in chats), []
    for _ in range(num_steps):
        losses.append(0.0)
        for chat in chats:
            loss = -log_probability(model, *chat) / count
            loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
        optimizer.zero_grad()
    return losses


def is_of_text(name):
    return any(part in name for part in ("language_model.", "text_model.", "lm_head."))


def assert_same_updates(found, expected, start):
    """Each tensor has moved as it should, to a thousandth of its largest move, or not at all."""
    for name, before in start.items():
        if found[name].equal(expected[name]):  # It may be infinite.
            continue
        move = expected[name] - before
        limit = 1e-3 * move.abs().max().item() + 3e-7 * (before.abs().max().item() + 0.1) * bool(move.any())
        error = (found[name] - expected[name]).abs().max().item()
        assert error <= limit or error < 1e-8, f"{name} is off by {error:.1e}, and may be by {limit:.1e}"
