import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hyperlaunch.data import cache
from hyperlaunch.data.corpus import packing, passages, record_workers
from hyperlaunch.data.corpus import prepare as corpus
from hyperlaunch.data.sources import text
from hyperlaunch.errors import InputError
from tests.data.making import chat, load, marked, write_records, write_tokenizer


@pytest.fixture
def reads(monkeypatch):
    """The files that were tokenized."""
    seen, real = [], passages.read_records
    monkeypatch.setattr(passages, "read_records", lambda file, *rest: seen.append(file) or real(file, *rest))
    return seen


def test_a_file_is_tokenized_once_whatever_its_name_or_the_sequence_length(tmp_path, tokenizer, reads):
    file = write_records(tmp_path / "a.jsonl", [{"text": "the cat sat"}])
    with ThreadPoolExecutor(4) as ranks:
        fingerprints = set(ranks.map(lambda _: load(file, tokenizer=tokenizer).fingerprint, range(4)))
    moved = shutil.copytree(tokenizer, tmp_path / "moved")
    assert fingerprints == {load(file.rename(tmp_path / "b.jsonl"), tokenizer=moved).fingerprint}
    load(tmp_path / "b.jsonl", tokenizer=tokenizer, seq_len=2)
    assert reads == [file]


def test_a_change_is_noticed_although_size_and_time_are_the_same(tmp_path):
    file = write_records(tmp_path / "a.jsonl", [{"text": "ab"}])
    before, stat = load(file), file.stat()
    write_records(file, [{"text": "cd"}])
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = load(file)
    assert marked(after.train) == ["c[d]"] and after.fingerprint != before.fingerprint


def test_a_changed_token_file_is_checked_again(tmp_path):
    np.save(tmp_path / "a.npy", [1, 2, 3])
    load(tmp_path / "a.npy", seq_len=1, vocab_size=5)
    np.save(tmp_path / "a.npy", [1, 9, 3])
    with pytest.raises(InputError, match="token 9"):
        load(tmp_path / "a.npy", seq_len=1, vocab_size=5)


def test_a_changed_tokenizer_is_noticed(tmp_path):
    file = write_records(tmp_path / "a.jsonl", [{"text": "ab"}])
    folder = write_tokenizer(tmp_path / "tokenizer")
    assert marked(load(file, tokenizer=folder).train, folder) == ["a[b<end>]"]
    write_tokenizer(folder, bos=True)
    assert marked(load(file, tokenizer=folder).train, folder) == ["<s>[ab<end>]"]
    write_tokenizer(folder, bos=True, config={"eos_token": "<start>"})
    assert marked(load(file, tokenizer=folder).train, folder) == ["<s>[ab<start>]"]


def test_the_fingerprint_follows_labels_and_order(tmp_path):
    a = write_records(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "bc"}])
    b = write_records(tmp_path / "b.jsonl", [{"prompt": "ab", "completion": "c"}])
    changes = [{}, {"shuffle": True}, {"shuffle": True, "seed": 1}, {"pack": False}, {"weights": (1.0, 2.0)}]
    fingerprints = [load(a, b, **keys).fingerprint for keys in changes] + [load(b, a).fingerprint]
    assert len(set(fingerprints)) == len(fingerprints)


def test_the_fingerprint_does_not_depend_on_the_number_of_cores(tmp_path, monkeypatch, own_cache):
    file = write_records(tmp_path / "a.jsonl", [{"text": "abc"}, chat("a", "b"), {"text": "de"}] * 3)
    first = load(file)
    shutil.rmtree(own_cache)
    monkeypatch.setattr(corpus, "BATCH_CHARS", 1)
    second = load(file)
    assert second.fingerprint == first.fingerprint and marked(second.train) == marked(first.train)


def test_a_damaged_entry_or_another_version_is_built_again(tmp_path, own_cache, monkeypatch, reads):
    file = write_records(tmp_path / "a.jsonl", [{"text": "abc"}])
    load(file)
    [tokens] = own_cache.glob("data/v*/tokens/*/tokens")
    tokens.write_bytes(b"a")
    assert marked(load(file).train) == ["a[bc]"]
    monkeypatch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)
    load(file)
    assert len(reads) == 3


def test_a_file_that_grows_while_it_is_read_is_refused(tmp_path, monkeypatch):
    file, real = write_records(tmp_path / "a.jsonl", [{"text": "abc"}]), passages.read_records
    monkeypatch.setattr(
        passages, "read_records", lambda f, *rest: real(write_records(f, [{"text": "x"}] * 2), *rest)
    )
    with pytest.raises(InputError, match=r"a\.jsonl changed while it was read"):
        load(file)


def test_a_cache_that_cannot_be_written_names_the_way_out(tmp_path, monkeypatch):
    file = write_records(tmp_path / "a.jsonl", [{"text": "abc"}])
    monkeypatch.setenv("HYPERLAUNCH_CACHE", str(file))
    with pytest.raises(InputError, match="set HYPERLAUNCH_CACHE to another folder"):
        load(file)


@pytest.mark.parametrize("name", ["a.txt", "a.json"])
@pytest.mark.long
def test_four_times_the_data_on_one_line_takes_no_more_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1 << 14)
    monkeypatch.setattr(corpus, "BATCH_CHARS", 1 << 14)
    monkeypatch.setattr(record_workers, "BATCH_BYTES", 1 << 14)
    monkeypatch.setattr(packing, "WINDOW", 128)
    peaks = []
    for count in (1000, 4000):
        (tmp_path / name).write_text("[" + ",".join(['{"text": "%s"}' % ("the cat " * 250)] * count) + "]")
        tracemalloc.start()
        load(tmp_path / name, seq_len=1024)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("tokens", [[1, 2, 9, 4, 5], [1], None], ids=["rewritten", "shorter", "removed"])
def test_a_token_file_that_changes_during_a_run_stops_it(tmp_path, tokens):
    file = tmp_path / "a.npy"
    np.save(file, [1, 2, 3, 4, 5])
    samples, stat = load(file, seq_len=2).train, file.stat()
    assert samples.batch(range(1)).labels.tolist() == [[2, 3]]
    if tokens is None:
        file.unlink()
    else:
        np.save(file, tokens)
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(InputError, match=r"a\.npy was changed or removed during the run"):
        samples.batch(range(1, 2))


def test_a_token_file_that_is_saved_again_with_the_same_tokens_does_not(tmp_path):
    np.save(tmp_path / "a.npy", [1, 2, 3, 4, 5])
    samples = load(tmp_path / "a.npy", seq_len=2).train
    np.save(tmp_path / "a.npy", np.array([1, 2, 3, 4, 5], np.uint16))
    assert samples.batch(range(2)).labels.tolist() == [[2, 3], [4, 5]]
