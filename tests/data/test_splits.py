"""Held-out data is never trained on, whether a name, a key or a slice holds it out."""

import numpy as np
import pytest

from hyperlaunch.errors import InputError
from tests.data.making import load, marked, write_records


def write(folder, *names):
    for name in names:
        write_records(folder / name, [{"text": f"-{name}"}])


def names_in(samples):
    return [text[2:-1] for text in marked(samples)]


@pytest.mark.parametrize(
    ("train", "held_out", "split"),
    [
        (["train.jsonl"], "test.jsonl", "test"),
        (["Train.JSONL"], "Dev.json", "validation"),
        (["data/train-00000-of-00002.json", "data/train-00001-of-00002.json"], "data/val-0.json", "val"),
        (["TrainData.jsonl"], "testset.jsonl", "test"),
        (["chats_train.jsonl"], "chats.valid.jsonl", "val"),
        (["training/a.jsonl", "training/test_b.jsonl"], "eval/c.jsonl", "eval"),
    ],
)
@pytest.mark.parametrize("entry", ["", "**/*.*"])
def test_names_divide_a_folder_into_splits(tmp_path, train, held_out, split, entry):
    write(tmp_path, *train, held_out)
    data = load(tmp_path / entry)
    assert names_in(data.train) == train and "not training on" in data.notes[0]
    assert data.corrections == [f"{tmp_path / held_out} was trained on"]
    for keys in ({"eval_split": (split,)}, {"eval_path": [tmp_path / held_out]}):
        data = load(tmp_path / entry, **keys)
        assert (names_in(data.train), names_in(data.eval), data.notes) == (train, [held_out], [])
    for everything in ("all", f"train+{split}"):
        assert sorted(names_in(load(tmp_path / entry, split=(everything,)).train)) == sorted(
            [*train, held_out]
        )


def test_nanogpts_folder(tmp_path):
    np.full(9, 1, "<u2").tofile(tmp_path / "train.bin")
    np.full(9, 2, "<u2").tofile(tmp_path / "val.bin")
    data = load(tmp_path, seq_len=4, eval_split=("val",))
    assert [set(each.batch(range(len(each))).tokens.flat) for each in (data.train, data.eval)] == [{1}, {2}]
    (tmp_path / "input.txt").write_text("The text from which both were cut.")
    with pytest.raises(InputError, match=r"input\.txt, whose name tells no split"):
        load(tmp_path, seq_len=4)


@pytest.mark.parametrize(
    ("names", "keys", "message"),
    [
        ("all.jsonl train.jsonl test.jsonl", {}, r"all\.jsonl, whose name tells no split.*data\.split=all"),
        ("chat.jsonl chat_eval.jsonl", {}, r"chat_eval\.jsonl, which looks like held-out data"),
        ("train.jsonl test.jsonl", {"eval_split": ("val",)}, "has no split val. .* one of test, train"),
        ("train.jsonl test.jsonl", {"eval_split": ("train",)}, "is in data.split and in data.eval_split"),
    ],
)
def test_what_is_unclear_or_on_both_sides_is_refused(tmp_path, names, keys, message):
    write(tmp_path, *names.split())
    with pytest.raises(InputError, match=message):
        load(tmp_path, **keys)


def test_a_folder_to_evaluate_on_holds_no_training_data(tmp_path):
    write(tmp_path, "train.jsonl", "test.jsonl")
    with pytest.raises(InputError, match=r"train\.jsonl, which looks like training data"):
        load(tmp_path / "train.jsonl", eval_path=[tmp_path])


@pytest.mark.parametrize(
    "names", ["driving_test.jsonl harbour.jsonl train_times.jsonl", "test.json val.json"]
)
def test_other_names_divide_nothing(tmp_path, names):
    write(tmp_path, *names.split())
    assert names_in(load(tmp_path).train) == names.split()


def test_a_file_to_evaluate_on_leaves_its_folder(tmp_path):
    write(tmp_path, "a.jsonl", "b.jsonl")
    assert names_in(load(tmp_path, eval_path=[tmp_path / "b.jsonl"]).train) == ["a.jsonl"]
    assert "so it is not held out" in load(tmp_path / "a.jsonl", eval_path=[tmp_path / "a.jsonl"]).notes[0]
