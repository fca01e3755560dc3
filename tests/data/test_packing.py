import random
from collections import Counter

import numpy as np
import pytest

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.layout import max_documents
from hyperlaunch.data.corpus import packing
from hyperlaunch.data.corpus import prepare as corpus
from hyperlaunch.data.load import is_packed
from tests.data.making import documents, load, make_run, marked, write_records


def test_positions_restart_and_padding_is_a_document_without_labels(tmp_path):
    records = [{"text": "abc"}, {"prompt": "de", "completion": "fg"}]
    batch = load(write_records(tmp_path / "a.jsonl", records), seq_len=8).train.batch(range(1))
    assert batch.tokens.tolist() == [[*b"abdef", 0, 0, 0]]
    assert batch.labels.tolist() == [[*b"bc", -100, *b"fg", -100, -100, -100]]
    assert batch.positions.tolist() == [[0, 1, 0, 1, 2, 0, 1, 2]]
    assert {array.dtype for array in batch} == {np.dtype("int64")}


@pytest.mark.parametrize(("seq_len", "longest"), [(1, 5), (2, 5), (16, 60), (64, 3), (128, 100)])
def test_every_label_of_every_text_comes_once_within_the_bound(tmp_path, monkeypatch, seq_len, longest):
    monkeypatch.setattr(packing, "WINDOW", 70)
    monkeypatch.setattr(corpus, "BATCH_CHARS", 1000)
    draw = random.Random(seq_len)
    texts = [bytes(draw.choices(range(33, 127), k=draw.randint(2, longest))) for _ in range(200)]
    file = write_records(tmp_path / "a.jsonl", [{"text": text.decode()} for text in texts])
    samples = load(file, seq_len=seq_len, shuffle=True).train
    expected = [text[at : at + seq_len + 1] for text in texts for at in range(0, len(text) - 1, seq_len)]
    found = documents(samples)
    assert Counter(bytes(tokens + labels[-1:]) for tokens, labels in found) == Counter(expected)
    assert all(tokens[1:] == labels[:-1] for tokens, labels in found)
    positions = samples.batch(range(len(samples))).positions
    assert (positions == 0).sum(axis=1).max() <= max_documents(seq_len)
    assert ((positions[:, 1:] == 0) | (np.diff(positions) == 1)).all() and not positions[:, 0].any()


def test_little_is_left_to_padding():
    draw = random.Random(0)
    pieces = [(0, draw.randint(20, 1000)) for _ in range(packing.WINDOW)]
    assert sum(size for _, size in pieces) / (len(packing.fit(pieces, 2048, 31)) * 2048) > 0.98


def test_cut_and_dropped_samples_are_counted_and_reported(tmp_path):
    records = [
        {"prompt": "ab", "completion": "cde"},
        {"prompt": "abcd", "completion": "ef"},
        {"prompt": "abcde", "completion": "fghi"},
        {"text": ""},
        {"prompt": "ab", "completion": ""},
        {"messages": [{"role": "user", "content": "Anyone?"}]},
    ]
    file = write_records(tmp_path / "a.jsonl", records)
    data = load(file, seq_len=4)
    assert marked(data.train) == ["ab[cde]", "abcd[e]"]
    fix = "train.seq_len=8 holds them all."
    assert data.notes == [
        f"3 of 6 samples dropped for having no counted token, the first at {file}:4.",
        f"1 of 6 samples dropped for having no counted token within train.seq_len=4, "
        f"the first at {file}:3. {fix}",
        f"1 of 6 samples cut short at train.seq_len=4, the first at {file}:2. {fix}",
    ]
    assert load(file, seq_len=4).notes == data.notes
    assert load(file, seq_len=8).notes == data.notes[:1]


def test_without_packing_each_document_has_a_sequence(tmp_path):
    data = load(write_records(tmp_path / "a.jsonl", [{"text": "ab"}, {"text": "cde"}]), seq_len=3, pack=False)
    batch = data.train.batch(range(2))
    assert batch.labels.tolist() == [[*b"b", -100, -100], [*b"de", -100]]
    assert batch.positions is None and not data.packed


def test_text_files_are_documents_through_a_tokenizer_and_a_stream_as_bytes(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("ab")
    (tmp_path / "b.txt").write_text("cd\n")
    assert marked(load(tmp_path, tokenizer=tokenizer).train, tokenizer) == ["a[b\n<end>]", "c[d\n<end>]"]
    assert load(tmp_path, seq_len=5).train.batch(range(1)).labels.tolist() == [[*b"b\ncd\n"]]
    cases = [({}, False), ({"tokenizer": tokenizer}, True), ({"tokenizer": tokenizer, "pack": False}, False)]
    for keys, packed in cases:
        assert (
            is_packed(Job(make_run(tmp_path, **keys)).data)
            == load(tmp_path, seq_len=2, **keys).packed
            == packed
        )


def test_packed_evaluation_gives_a_stream_positions_and_leaves_its_fingerprint(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(9))
    held_out = write_records(tmp_path / "b.jsonl", [{"text": "ab"}])
    data = load(tmp_path / "a.npy", eval_path=[held_out], seq_len=4)
    assert data.train.batch(range(1)).positions.tolist() == [[0, 1, 2, 3]]
    assert data.fingerprint == load(tmp_path / "a.npy", seq_len=4).fingerprint
