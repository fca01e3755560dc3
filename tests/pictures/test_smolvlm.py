"""The published SmolVLM-256M-Instruct, with its own tokenizer, template and processor."""

import copy
import json

import peft
import pytest
import transformers
from PIL import Image

from hyperlaunch.export.command import write_export
from hyperlaunch.hub.model_files import resolve_pretrained
from hyperlaunch.train.trainer import train
from tests.pictures.reference import (
    assert_same_updates,
    encoded,
    is_of_text,
    load_whole,
    picture_run,
    train_alone,
    write_chats,
)
from tests.test_manual import run_block
from tests.train.runs import column, run_here

pytestmark = pytest.mark.slow
NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize("train_vision", [False, True])
def test_two_steps_are_those_of_transformers(tmp_path, train_vision):
    """Tiles of 128 pixels take a 16th of the work. Each picture has several."""
    folder, data = resolve_pretrained(NAME), write_chats(tmp_path, (1, 0, 2))
    args = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4}
    keys = ["train.seq_len=160", "train.global_batch_size=1", "optimizer.lr=0.001"]
    keys += [
        f"model.train_vision={train_vision}",
        f"+data.processor_args={json.dumps(args).replace(chr(34), '')}",
    ]
    run_here(train, picture_run(folder, data, tmp_path / "run", *keys))
    write_export(tmp_path / "run", tmp_path / "out", check=False)

    processor, model = (
        transformers.AutoProcessor.from_pretrained(folder, backend="pil", **args),
        load_whole(folder),
    )
    records = map(json.loads, data.read_text().splitlines())
    chats = [
        encoded(processor, x["messages"], [Image.open(tmp_path / y) for y in x["images"]]) for x in records
    ]
    start = copy.deepcopy(model.state_dict())
    losses = train_alone(model, chats, lambda name: train_vision or is_of_text(name), rate=0.001)
    assert column(tmp_path / "run") == pytest.approx(losses, rel=1e-4)
    assert_same_updates(load_whole(tmp_path / "out").state_dict(), model.state_dict(), start)


@pytest.mark.ranks
def test_the_readmes_example_learns_to_name_shapes_that_it_has_not_seen(tmp_path):
    said = run_block("README.md", "python examples/draw_shapes.py", tmp_path)
    assert "circle, red" in map(str.strip, said.splitlines())
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "shapes-adapter")
    model = peft.PeftModel.from_pretrained(load_whole(NAME), tmp_path / "shapes-adapter")
    num_right = 0
    for record in map(json.loads, (tmp_path / "shapes/test.jsonl").read_text().splitlines()):
        (question, answer), image = record["messages"], Image.open(tmp_path / "shapes" / record["images"][0])
        prompt = processor.apply_chat_template([question], add_generation_prompt=True)
        inputs = processor(text=prompt, images=[image], return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        num_right += processor.decode(new, skip_special_tokens=True).strip() == answer["content"]
    print(f"{num_right} of 12 are right")
    assert num_right >= 11  # By chance it would be one.
