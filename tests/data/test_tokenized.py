"""Data that comes as tokens: records with `input_ids`, and the files of nanoGPT and Megatron."""

import struct

import numpy as np
import pytest

from hyperlaunch.errors import InputError
from tests.data.making import documents, load, write_records

TOKENS = np.arange(40_000, 40_033)


def test_records_give_their_tokens_with_no_frame_and_no_padding(tmp_path, tokenizer):
    records = [
        {"input_ids": [5, 6, 70_000]},
        {"input_ids": [1, 2, 3, 4, 5], "labels": [-100, -100, 3, -100, 5]},
        {"input_ids": [0, 7, 8, 9, 0], "labels": [0, 7, 8, 9, 0], "attention_mask": [0, 1, 1, 1, 0]},
        {"input_ids": "[1, 2, 3]", "completion_mask": [0, 0, 1], "prompt": "a remark"},
    ]
    data = load(write_records(tmp_path / "a.jsonl", records), tokenizer=tokenizer)
    assert documents(data.train) == [
        ([5, 6], [6, 70_000]),
        ([1, 2, 3, 4], [-100, 3, -100, 5]),
        ([7, 8], [8, 9]),
        ([1, 2], [-100, 3]),
    ]
    assert data.tokenizer_name is None
    with pytest.raises(InputError, match=r"a\.jsonl:1: token 70000 is beyond .* Tokenize with the model's"):
        load(tmp_path / "a.jsonl", vocab_size=100)


def test_text_beside_tokens_is_trained_until_the_key_names_the_tokens(tmp_path):
    file = write_records(tmp_path / "a.jsonl", [{"text": "ab", "input_ids": [1, 2]}])
    data = load(file)
    assert documents(data.train) == [([97], [98])] and "data.fields.input_ids=input_ids" in data.notes[0]
    assert documents(load(file, fields={"input_ids": "input_ids"}).train) == [([1], [2])]
    with pytest.raises(InputError, match=r"no field lables\. Check data\.fields\.labels"):
        load(file, fields={"input_ids": "input_ids", "labels": "lables"})


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, r"labels\[0\] is 2, .* not shifted"),
        ({"input_ids": [1, 2, 3], "labels": [1, 2]}, "labels has 2 entries, and input_ids has 3"),
        ({"input_ids": [1, -100]}, "a number that is no token"),
        ({"input_ids": [[1, 2]]}, "a list of whole numbers"),
        ({"input_ids": [1, 2.5]}, "a list of whole numbers"),
        ({"input_ids": [1, 10**30]}, "a list of whole numbers"),
        ({"input_ids": "[1 2 3]"}, "a list of whole numbers"),
    ],
)
def test_bad_tokens_are_refused_with_their_line(tmp_path, record, message):
    with pytest.raises(InputError, match=rf"a\.jsonl:2: .*{message}"):
        load(write_records(tmp_path / "a.jsonl", [{"input_ids": [1, 2]}, record]))


def write_shard(file, mark=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = mark, version, len(TOKENS)
    file.write_bytes(header.tobytes() + TOKENS.astype(dtype).tobytes())
    return file


def write_megatron(prefix, code=4, dtype="<i4"):
    lengths = np.array([20, 4, 9], "<i4")
    starts = (lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 3, 4)
    index = header + lengths.tobytes() + starts.tobytes() + np.arange(4, dtype="<i8").tobytes()
    prefix.with_suffix(".idx").write_bytes(index)
    TOKENS.astype(dtype).tofile(prefix.with_suffix(".bin"))
    return prefix


def test_every_kind_of_token_file_gives_the_same_samples_and_is_not_copied(tmp_path, own_cache):
    np.save(tmp_path / "a.npy", TOKENS)
    TOKENS.astype("<u2").tofile(tmp_path / "plain.bin")
    (tmp_path / "folder").mkdir()
    entries = [
        tmp_path / "plain.bin",
        write_shard(tmp_path / "shard.bin"),
        write_shard(tmp_path / "wide.bin", 20240801, 7, "<u4"),
        write_megatron(tmp_path / "prefix"),
        write_megatron(tmp_path / "narrow", 8, "<u2").with_suffix(".idx"),
        write_megatron(tmp_path / "folder/part").parent,
    ]
    fingerprint = load(tmp_path / "a.npy", seq_len=16).fingerprint
    for entry in entries:
        data = load(entry, seq_len=16)
        assert data.train.batch(range(2)).labels.ravel().tolist() == TOKENS[1:].tolist()
        assert data.fingerprint == fingerprint and not data.notes
    assert {file.name for file in own_cache.glob("data/*/*/*/*")} == {"entry.json"}


def test_a_token_file_that_is_cut_or_has_lost_its_index_is_refused(tmp_path):
    def refused(file, message, cut=0):
        file.write_bytes(file.read_bytes()[: -cut or None])
        with pytest.raises(InputError, match=message):
            load(file.with_suffix(".bin"), seq_len=4)

    refused(write_shard(tmp_path / "a.bin"), "has 1,088 bytes, and its header says 1,090", cut=2)
    refused(write_megatron(tmp_path / "b").with_suffix(".bin"), r"has 128 bytes, and b\.idx says 132", cut=4)
    refused(write_megatron(tmp_path / "c").with_suffix(".idx"), r"c\.idx is not a whole index", cut=40)
    (tmp_path / "c.idx").unlink()
    refused(tmp_path / "c.bin", "does not hold 16-bit tokens")
