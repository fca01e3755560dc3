import json
import random
import shutil

import pytest

from hyperlaunch.config.job import Job
from hyperlaunch.data.corpus import passages
from hyperlaunch.data.corpus import prepare as corpus
from hyperlaunch.data.load import load_data
from hyperlaunch.data.tokenizer import JsonTokenizer, load_tokenizer
from hyperlaunch.data.tokenizer_files import TokenizerFiles
from hyperlaunch.errors import InputError
from tests.data import templates
from tests.data.making import (
    CHATML,
    chat,
    documents,
    library_ids,
    load,
    make_run,
    marked,
    write_records,
    write_tokenizer,
)

RECORDS = [{"text": "é the cat"}, {"prompt": "Q: ", "completion": "yes é"}, {"text": "<s>framed<end>"}]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"bos": True}, ["<s>[é the cat<end>]", "<s>Q:[ yes é<end>]", "<s>[framed<end>]"]),
        (
            {"config": {"add_bos_token": True, "bos_token": "<s>", "eos_token": "<end>"}},
            ["<s>[é the cat<end>]", "<s>Q:[ yes é<end>]", "<s>[framed<end>]"],
        ),
        (
            {"bos": True, "style": "pieces"},
            ["<s>[ é the cat<end>]", "<s> Q:[ yes é<end>]", "<s>[ framed<end>]"],
        ),
        (
            {"bos": True, "normalizer": {"type": "Lowercase"}},
            ["<s>[é the cat<end>]", "<s>q:[ yes é<end>]", "<s>[framed<end>]"],
        ),
    ],
)
def test_documents_are_framed_once_and_a_token_across_the_border_counts(tmp_path, options, expected):
    folder = write_tokenizer(tmp_path / "tokenizer", **options)
    assert (
        marked(load(write_records(tmp_path / "a.jsonl", RECORDS), tokenizer=folder).train, folder) == expected
    )


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_a_long_text_in_parts_gives_the_tokens_of_the_whole(tmp_path, monkeypatch, style):
    monkeypatch.setattr(passages, "PASSAGE_CHARS", 100)
    monkeypatch.setattr(corpus, "BATCH_CHARS", 400)
    words = [" the", " cat", " sat", " yes", "\n", "\n\n", "   ", ".", " é"]
    text = "".join(random.Random(0).choices(words, k=2000)) + "\n"
    (tmp_path / "a.txt").write_text(text, "utf-8")
    folder = write_tokenizer(tmp_path / "tokenizer", style, bos=True)
    expected = [2, *library_ids(folder, text), 0]
    data = load(tmp_path / "a.txt", tokenizer=folder, seq_len=len(expected) - 1)
    batch = data.train.batch(range(1))
    assert [batch.tokens[0, 0], *batch.labels[0]] == expected


def test_saved_truncation_and_padding_do_not_apply(tmp_path):
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    padding = {
        "strategy": {"Fixed": 9},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "<end>",
    }
    folder = write_tokenizer(tmp_path / "tokenizer", truncation=truncation, padding=padding)
    file = write_records(tmp_path / "a.jsonl", [{"text": "abcde"}])
    assert marked(load(file, tokenizer=folder / "tokenizer.json").train, folder) == ["a[bcde<end>]"]


def test_a_token_that_only_the_config_lists_is_one_token(tmp_path, tokenizer):
    index = len(json.loads((tokenizer / "tokenizer.json").read_text())["model"]["vocab"])
    config = {"eos_token": "<end>", "added_tokens_decoder": {index: {"content": "<think>"}}}
    folder = write_tokenizer(tmp_path / "tokenizer", config=config)
    data = load(write_records(tmp_path / "a.jsonl", [{"text": "a<think>"}]), tokenizer=folder, seq_len=2)
    assert data.train.batch(range(1)).labels.tolist() == [[index, 0]]


def test_the_end_token_is_the_models_where_the_tokenizer_names_none(tmp_path):
    folder = write_tokenizer(tmp_path / "tokenizer", config={})
    file = write_records(tmp_path / "a.jsonl", [{"text": "ab"}])
    data = load(file, tokenizer=folder)
    assert marked(data.train, folder) == ["a[b]"] and "names no end token" in data.notes[0]
    (folder / "config.json").write_text(json.dumps({"eos_token_id": [1, 0]}))
    data = load(file, tokenizer=folder)
    assert marked(data.train, folder) == ["a[b<start>]"] and not data.notes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("qwen.tiktoken", {}, r"only as qwen\.tiktoken"),
        ("config.json", {"text_config": {"vocab_size": 49152}}, "49,152 tokens, and no tokenizer"),
    ],
)
def test_a_model_that_learned_other_tokens_gets_no_bytes(tmp_path, name, content, message):
    (tmp_path / name).write_text(json.dumps(content))
    file = write_records(tmp_path / "a.jsonl", [{"text": "ab"}])
    with pytest.raises(InputError, match=rf"{message}.* Set data\.tokenizer"):
        load_data(Job(make_run(file)).data, tmp_path, None)
    assert marked(load_data(Job(make_run(file, tokenizer="bytes")).data, tmp_path, None).train) == ["a[b]"]
    tokens = write_records(tmp_path / "b.jsonl", [{"input_ids": [97, 98]}])
    assert marked(load_data(Job(make_run(tokens)).data, tmp_path, None).train) == ["a[b]"]


def test_the_default_is_the_pretrained_models_tokenizer_else_bytes(tmp_path, tokenizer):
    file = write_records(tmp_path / "a.jsonl", [{"text": "ab"}])
    assert marked(load_data(Job(make_run(file)).data, tokenizer, None).train, tokenizer) == ["a[b<end>]"]
    assert marked(load_data(Job(make_run(file, tokenizer="bytes")).data, tokenizer, None).train) == ["a[b]"]
    without = load_data(Job(make_run(file)).data, tmp_path, None)
    assert marked(without.train) == ["a[b]"] and "has no tokenizer" in without.notes[0]
    (tmp_path / "tokenizer.model").touch()
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        load_data(Job(make_run(file)).data, tmp_path, None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", '{"model":\n', r"tokenizer\.json:2: not valid JSON"),
        ("tokenizer.json", "{}", r"tokenizer\.json is not a tokenizer"),
        ("tokenizer_config.json", '{"eos_token": "</s>"}', "lacks the token '</s>'"),
    ],
)
def test_a_broken_tokenizer_is_refused(tmp_path, name, content, message):
    folder = write_tokenizer(tmp_path / "tokenizer")
    (folder / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load(write_records(tmp_path / "a.jsonl", RECORDS), tokenizer=folder)


def test_a_token_beyond_the_vocabulary_is_refused_with_its_line(tmp_path, tokenizer):
    file = write_records(tmp_path / "a.jsonl", [{"text": "ab"}, {"text": "a cat"}, {"text": "cd"}])
    [cat] = library_ids(tokenizer, " cat")
    assert len(load(file, tokenizer=tokenizer, vocab_size=cat + 1).train) == 1
    with pytest.raises(
        InputError, match=rf"a\.jsonl:2: token {cat} is beyond the model's vocabulary of {cat}"
    ):
        load(file, tokenizer=tokenizer, vocab_size=cat)


def test_a_text_that_ends_in_the_end_token_and_a_line_break_gets_no_second(tmp_path, tokenizer):
    file = write_records(
        tmp_path / "a.jsonl", [{"text": "ab<end>\n"}, {"prompt": "a", "completion": "b<end> "}]
    )
    assert marked(load(file, tokenizer=tokenizer).train, tokenizer) == ["a[b<end>\n]", "a[b<end> ]"]


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_long_examples_in_parts_give_the_tokens_and_labels_of_the_whole(
    tmp_path, monkeypatch, own_cache, style
):
    texts = ["".join(random.Random(seed).choices([" the", " cat", " é", ".\n"], k=300)) for seed in range(4)]
    file = write_records(tmp_path / "a.jsonl", [chat(*texts), {"prompt": texts[0], "completion": texts[1]}])
    folder = write_tokenizer(tmp_path / "tokenizer", style, bos=True)
    whole = load(file, tokenizer=folder, seq_len=8192)
    expected = marked(whole.train, folder)
    shutil.rmtree(own_cache)
    for module, name, size in [
        (passages, "EXAMPLE_CHARS", 100),
        (passages, "PASSAGE_CHARS", 50),
        (corpus, "BATCH_CHARS", 300),
    ]:
        monkeypatch.setattr(module, name, size)
    parts = load(file, tokenizer=folder, seq_len=8192)
    assert marked(parts.train, folder) == expected and parts.fingerprint == whole.fingerprint


def test_the_tokenizer_never_gets_a_long_completion_whole(tmp_path, tokenizer, monkeypatch):
    lengths, real = [], JsonTokenizer.encode
    monkeypatch.setattr(
        JsonTokenizer, "encode", lambda self, texts: lengths.extend(map(len, texts)) or real(self, texts)
    )
    file = write_records(tmp_path / "a.jsonl", [{"prompt": "a", "completion": " cat" * 150_000}])
    assert "train.seq_len=150001 holds them all" in load(file, tokenizer=tokenizer).notes[0]
    assert max(lengths) < 50_000


def test_the_data_names_its_tokenizer_its_size_and_the_special_tokens_that_count(tmp_path, tokenizer):
    file = write_records(tmp_path / "a.jsonl", [chat("a", "b"), {"text": "<s>ab"}])
    data = load(file, tokenizer=tokenizer)
    size = len(json.loads((tokenizer / "tokenizer.json").read_text())["model"]["vocab"])
    assert (data.tokenizer_name, data.tokenizer_size) == (str(tokenizer), size)
    assert (data.num_documents, data.num_tokens, data.counted_specials) == (2, 27, {0: "<end>"})


def test_training_ends_only_in_tokens_at_which_the_export_stops(tmp_path):
    for template, stops in [
        (templates.OWN_END_OF_CALL, [0, 2]),
        (templates.NO_END_OF_TURN, [0, 1, 2]),
        (None, [0]),
    ]:
        folder = write_tokenizer(tmp_path / "tokenizer", template=template)
        assert load_tokenizer(TokenizerFiles(folder / "tokenizer.json")).stop_tokens() == stops


MAP = {"special_tokens_map.json": {"eos_token": "<s>", "additional_special_tokens": ["<b>"]}}


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"additional_special_tokens": ["<b>", "<a>"], "pad_token": "<pad>"}, {}),
        ({"extra_special_tokens": {"image_token": "<a>"}}, {}),
        ({}, MAP),
        ({"added_tokens_decoder": {}}, MAP),
        ({}, {"chat_template.json": {"chat_template": "other" + CHATML}}),
        (
            {},
            {
                "chat_template.jinja": CHATML,
                "additional_chat_templates/tool_use.jinja": "own" + templates.CALLS,
            },
        ),
    ],
)
def test_the_files_beside_a_tokenizer_rank_as_in_transformers(tmp_path, config, files):
    from transformers import PreTrainedTokenizerFast

    template = "{{ eos_token }}" + templates.CALLS
    folder = write_tokenizer(
        tmp_path / "tokenizer", template=template, config={"eos_token": "<end>", **config}
    )
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    record = {**chat("<a><b><pad>", "yes"), "tools": [{"name": "tide"}]}
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    expected = reference.apply_chat_template(record["messages"], record["tools"], return_dict=False)
    [(tokens, _)] = documents(load(write_records(tmp_path / "a.jsonl", [record]), tokenizer=folder).train)
    assert tokens == expected[:-1]


def test_added_tokens_follow_the_last_id_and_are_never_split(tmp_path, tokenizer):
    file = write_records(tmp_path / "a.jsonl", [{"text": "a<PORT>b"}])
    plain = load(file, tokenizer=tokenizer)
    data = load(file, tokenizer=tokenizer, add_tokens=("<end>", "<PORT>", "<TIDE>", "<PORT>"))
    size = plain.tokenizer_size
    assert data.tokenizer_size == size + 2
    assert documents(data.train)[0][1] == [size, *library_ids(tokenizer, "b"), 0]
    assert data.counted_specials == {0: "<end>", size: "<PORT>"}
    with pytest.raises(InputError, match=r"data\.add_tokens needs a tokenizer"):
        load(file, add_tokens=("<PORT>",))
