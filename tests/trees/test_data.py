"""Trees hold each sample once, with its own tokens and labels, and what samples have in common once."""

import io
import random
import tracemalloc

import numpy as np
import pytest
from rich.console import Console

from hyperlaunch.config.job import Job, Sharing
from hyperlaunch.data.corpus import packing, trees
from hyperlaunch.data.load import load_data
from hyperlaunch.data.show import show
from hyperlaunch.tasks.build import build_task
from tests.data.making import chat, documents, load, make_run, write_records, write_tokenizer
from tests.objectives.pair_files import run_of, save
from tests.trees.forests import DROPS_REASONING, random_samples, reasoning_chats


def predictions(samples):
    """Each counted label with all the tokens that it sees."""
    return sorted(
        (tokens[: at + 1], label)
        for tokens, labels in documents(samples)
        for at, label in enumerate(labels)
        if label >= 0
    )


@pytest.mark.parametrize(("seed", "seq_len"), [(0, 70), (1, 100), (2, 256), (3, 1024)])
def test_every_label_sees_what_it_would_see_alone(tmp_path, seed, seq_len):
    file = write_records(tmp_path / "a.jsonl", random_samples(seed, 60))
    together, apart = (load(file, seq_len=seq_len, share_prefixes=x) for x in (True, False))
    assert predictions(together.train) == predictions(apart.train)
    assert together.num_shared and not apart.num_shared and len(together.train) < len(apart.train)
    assert together.fingerprint != apart.fingerprint


@pytest.mark.parametrize("ends_otherwise", [False, True])
def test_a_chat_whose_tree_just_fits_lies_in_one_sequence(tmp_path, ends_otherwise):
    """gpt-oss's template keeps an answer, and ends it with another token once a turn follows."""
    other_end = DROPS_REASONING.replace(".split('|')[-1] }}<end>", " }}{{ '<end>' if loop.last else '<s>' }}")
    tokenizer = write_tokenizer(tmp_path, template=other_end if ends_otherwise else DROPS_REASONING)
    file = write_records(tmp_path / "a.jsonl", reasoning_chats(0, 1, num_turns=40))
    expected = predictions(load(file, tokenizer=tokenizer, seq_len=2048, share_prefixes=False).train)
    size = len({tuple(seen[: at + 1]) for seen, _ in expected[::-1] for at in range(len(seen))})
    data = load(file, tokenizer=tokenizer, seq_len=size)
    assert len(data.train) == 1 and data.num_places == size and predictions(data.train) == expected
    divided = load(file, tokenizer=tokenizer, seq_len=size - 1)
    assert len(divided.train) == 2 and predictions(divided.train) == expected


def test_the_past_of_a_chat_stands_in_one_stretch_where_there_is_room(tmp_path):
    tokenizer = write_tokenizer(tmp_path, template=DROPS_REASONING)
    file = write_records(tmp_path / "a.jsonl", reasoning_chats(0, 1, num_turns=5))
    together, apart = (load(file, tokenizer=tokenizer, share_prefixes=x).train for x in (None, False))
    lengths = [len(tokens) for tokens, _ in documents(together)]
    assert len(lengths) == 5 and lengths == sorted(lengths, reverse=True)
    assert predictions(together) == predictions(apart)


def test_questions_on_one_document_find_each_other_throughout_the_file(tmp_path):
    draw = random.Random(0)
    texts = ["The same system prompt, which is long enough. " + draw.randbytes(100).hex() for _ in range(20)]
    records = [{"prompt": f"{text} {x}?", "completion": " so"} for x in "abcde" for text in texts]
    data = load(write_records(tmp_path / "a.jsonl", records), seq_len=300)
    assert len(data.train) == 20 and data.num_shared == 20 * 4 * (len(texts[0]) + 1)


def test_data_that_would_gain_little_keeps_its_sequences(tmp_path):
    opening, draw = "A short opening that all of them have. ", random.Random(0)
    records = [{"prompt": opening, "completion": draw.randbytes(250).hex()} for _ in range(20)]
    file = write_records(tmp_path / "a.jsonl", records)
    default, apart, forced = (load(file, seq_len=2048, share_prefixes=x) for x in (None, False, True))
    assert default.fingerprint == apart.fingerprint and not default.has_trees
    assert forced.has_trees and forced.num_shared


def test_samples_on_two_sides_of_a_limit_of_the_model_share_nothing(tmp_path):
    records = [{"prompt": "p" * 40, "completion": "a" * size} for size in (5, 30, 11, 12)]
    job = Job(make_run(write_records(tmp_path / "a.jsonl", records)), sharing=Sharing(length_limits=(50,)))
    positions = load_data(job.data, None, None).train.batch(range(1)).positions[0]
    assert positions[np.flatnonzero(np.diff(positions) != 1)].tolist() == [43, 49, 68, 50]
    assert (positions == 0).sum() == 3  # with the padding


def test_pairs_share_a_system_prompt(tmp_path):
    system = "One system prompt for all of the pairs. "
    save(
        tmp_path / "pairs.jsonl",
        [{"prompt": f"{system}{x}?", "chosen": " y", "rejected": " no"} for x in "ab"],
    )
    job = Job(run_of(tmp_path, "run", "objective=dpo"))
    row = build_task(job.task).load_data(job.data, None, None).train.arrays(range(1))
    assert bytes(row["tokens"][0, :52].tolist()).decode() == f"{system}a? ? nb? ? n"
    assert row["ends"][0, :2].tolist() == [[43, 46], [49, 52]] and row["num_chosen_tokens"].tolist() == [4]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_records(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "WINDOW", 200)
    monkeypatch.setattr(packing, "WINDOW", 50)
    peaks = []
    for count in (3000, 9000):
        records = [{"prompt": "p" * 40 + str(number), "completion": " a"} for number in range(count)]
        file = write_records(tmp_path / f"{count}.jsonl", records)
        load(file, share_prefixes=False)  # It tokenizes.
        tracemalloc.start()
        assert load(file).num_shared > 35 * count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_subtrees_end_where_the_positions_come_back_to_their_own():
    draw, positions = random.Random(0), np.zeros((3, 200), np.int64)
    for row in positions:
        for at in range(1, 200):
            row[at] = row[at - 1] + 1 if draw.random() < 0.8 else draw.randint(0, row[at - 1])
    expected = [
        [next((end for end in range(at + 1, 200) if row[end] <= row[at]), 200) for at in range(200)]
        for row in positions
    ]
    assert trees.subtree_ends(positions).tolist() == expected


def test_data_show_marks_the_branches_and_says_what_they_save(tmp_path):
    file = write_records(tmp_path / "a.jsonl", [chat("a", "hm|b", "c", "oh|d")])
    job = Job(make_run(file, tokenizer=write_tokenizer(tmp_path, template=DROPS_REASONING)))
    task, out = build_task(job.task), io.StringIO()
    show(job.data, task.load_data(job.data, None, None), None, 1, Console(file=out), task.name_document)
    assert "Trees save 20 of 71 tokens (28%)" in out.getvalue()
    assert "document 2, a branch, positions 20 to 46\nb<end>\n" in out.getvalue()
