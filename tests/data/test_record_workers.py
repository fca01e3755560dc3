"""Workers give the files, the notes and the errors of one process."""

import json
import os
import shutil
import signal

import pytest

from hyperlaunch.config.job import Job
from hyperlaunch.data.corpus import record_workers
from hyperlaunch.data.load import load_data
from hyperlaunch.data.parts import PairBuilder, PartBuilder
from hyperlaunch.errors import InputError
from tests.data.making import chat, make_run, write_records

pytestmark = pytest.mark.ranks


@pytest.fixture
def prepared(own_cache, monkeypatch, tokenizer):
    """The bytes and the notes of a corpus, or its error, with how many batches came from workers."""
    monkeypatch.setattr(record_workers, "BATCH_BYTES", 400)
    monkeypatch.setattr(record_workers, "_BYTES_ALONE", 1000)
    merge, merged = record_workers.Findings.merge, []
    monkeypatch.setattr(record_workers.Findings, "merge", lambda *x: merged.append(merge(*x)) or merged[-1])

    def prepare(path, num_cores, reader=PartBuilder):
        shutil.rmtree(own_cache, ignore_errors=True)
        monkeypatch.setattr(record_workers, "num_cores", lambda: num_cores)
        merged.clear()
        try:
            data = load_data(Job(make_run(path, tokenizer=tokenizer)).data, None, None, reader=reader)
        except InputError as error:
            return str(error), sum(merged)
        files = {file.name: file.read_bytes() for file in own_cache.glob("data/v*/tokens/*/*")}
        return (files, data.notes), sum(merged)

    return prepare


def chats(count):
    return [chat(f"the cat {number}", "sat" * (number % 7), "yes", "é" * number) for number in range(count)]


def test_two_files_of_mixed_records_give_the_same_bytes_and_notes(tmp_path, prepared):
    first, second = chats(80), [{"text": "the cat " * n, "input_ids": [1]} for n in range(1, 40)]
    for record in first[40:]:
        record["source"] = "a name" if record is first[40] else "three words here"
        record["messages"][0]["mood"] = "calm"
    first[60] = {"input_ids": [5, 6, 70000], "labels": [-100, 6, 70000]}
    write_records(tmp_path / "data" / "a.jsonl", first)
    write_records(tmp_path / "data" / "b.jsonl", second)
    (alone, none), (together, some) = (prepared(tmp_path / "data", count) for count in (1, 3))
    assert together == alone and none == 0 and some > 20
    _, notes = alone
    said = " ".join(notes)
    assert "a.jsonl:41: training does not use the field mood of messages. If" in said
    assert "b.jsonl:1: the text is tokenized again" in said and "a.jsonl:1 and 11 more: an answer is" in said


def test_pairs_in_a_table_give_the_same(tmp_path, prepared):
    rows = [f"the cat {n},sat,{'yes' if n % 9 else 'sat'}\n" for n in range(100)]
    (tmp_path / "a.csv").write_text("prompt,chosen,rejected\n" + "".join(rows))
    (alone, _), (together, some) = (prepared(tmp_path / "a.csv", count, PairBuilder) for count in (1, 2))
    assert together == alone and some > 5
    assert "a.csv:2 and 11 more: a pair is dropped" in " ".join(alone[1])


@pytest.mark.parametrize(
    "faults", [{50: '{"other": 1}', 52: '{"messages": 3}'}, {50: '{"messages": 3}', 53: "{no"}, {50: "{no"}]
)
def test_the_first_fault_is_the_one_that_is_named(tmp_path, prepared, faults):
    lines = [faults.get(line, json.dumps(record)) for line, record in enumerate(chats(70), start=1)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    (alone, _), (together, some) = (prepared(tmp_path / "a.jsonl", count) for count in (1, 2))
    assert together == alone and "a.jsonl:50: " in alone and some


def _die(batch):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_that_is_killed_costs_only_time(tmp_path, prepared, monkeypatch):
    file = write_records(tmp_path / "a.jsonl", chats(60))
    alone, _ = prepared(file, 1)
    monkeypatch.setattr(record_workers, "_work", _die)
    assert prepared(file, 2) == (alone, 0)


def test_a_small_file_starts_no_worker(tmp_path, prepared, monkeypatch):
    monkeypatch.setattr(record_workers, "start_workers", None)
    (files, _), _ = prepared(write_records(tmp_path / "a.jsonl", chats(5)), 8)
    assert files["tokens"]
