"""Questions on one picture share it. Two pictures of one size have the same tokens, and share nothing."""

import pytest

from hyperlaunch.config.job import Job
from hyperlaunch.train.resolve import after_trial
from hyperlaunch.train.trainer import train
from tests.pictures.families import save_family
from tests.pictures.reference import noise, picture_run, text, write_records
from tests.pictures.test_families import assert_as_alone
from tests.train.runs import run_here

PICTURE = {"type": "image"}


def write_questions(folder):
    """Some have a second picture in their own branch, after which the positions of M-RoPE differ."""
    for number, size in enumerate([(30, 20), (30, 20), (16, 40)]):
        noise(number, size).save(folder / f"{number}.png")
    records = []
    for number, pictures in enumerate([(0, 2), (1,), (0,), (1, 0), (0, 1), (0, 2), (1,)]):
        opening = [text("Look at all of this with care. "), PICTURE, text(" It is a drawing. ")]
        question = [*opening, *[PICTURE] * (len(pictures) - 1), text(f"Q{number}?")]
        turns = {"user": question, "assistant": [text(f"A{number}" + "!" * number)]}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        records.append({"messages": messages, "images": [f"{x}.png" for x in pictures]})
    return write_records(folder / "questions.jsonl", records)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [("qwen3_vl", []), ("gemma3", []), ("qwen3_5", []), ("smolvlm", []), ("qwen3_vl", ["engine=eager"])],
)
def test_it_trains_as_transformers_does_on_each_chat_alone(tmp_path, family, keys):
    folder, data = tmp_path / "base", write_questions(tmp_path)
    save_family(family, folder)
    run = picture_run(folder, data, tmp_path / "run", "model.train_vision=true", *keys)
    assert "\nTrees " in run_here(train, after_trial(Job(run)))
    assert_as_alone(folder, data, tmp_path / "run", train_vision=True)
