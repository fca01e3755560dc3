"""A long chat gives the tokens that writing each turn whole would, for work that grows as its turns do."""

import pytest

from hyperlaunch.data import tokenizer as tokenizer_module
from hyperlaunch.data.chat import render
from hyperlaunch.data.chat.template import Template
from hyperlaunch.data.tokenizer import JsonTokenizer
from hyperlaunch.errors import InputError
from tests.data import templates
from tests.data.making import CHATML, documents, load, write_records, write_tokenizer
from tests.data.templates import call, said


def long_chat(num_turns, calls=False):
    messages = [said("system", "Hush")]
    for turn in range(num_turns):
        messages.append(said("user", f"thé cat {turn}"))
        if calls and turn % 3 == 1:
            messages += [said("assistant", "", tool_calls=[call()]), said("tool", "3")]
        messages.append(said("assistant", f"yes {turn}", weight=int(turn % 7 != 3)))
    return {"messages": messages}


def prepared(folder, record, template, style="bytes", **keys):
    tokenizer = write_tokenizer(folder, style, template)
    return load(write_records(folder / "a.jsonl", [record]), tokenizer=tokenizer, seq_len=2**15, **keys)


@pytest.mark.parametrize(
    ("template", "style"),
    [
        (templates.CALLS, "bytes"),
        (templates.CALLS, "pieces"),
        (templates.NO_END_OF_TURN, "bytes"),
        (templates.SYSTEM_IN_LAST_QUESTION, "pieces"),
        (templates.chatml("{{ loop.index }}. {{ m.content }}"), "bytes"),
        (templates.chatml("{{ m.content if loop.revindex < 9 else m.content | upper }}"), "bytes"),
    ],
)
def test_the_tokens_are_those_of_turns_written_whole(tmp_path, monkeypatch, template, style):
    record = long_chat(24, calls="tool_calls" in template)
    joined = prepared(tmp_path, record, template, style)
    monkeypatch.setenv("HYPERLAUNCH_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(render, "_MOST_TURNS_WRITTEN_WHOLE", 1000)
    monkeypatch.setattr(tokenizer_module, "_FEW_SPANS", 1000)
    whole = prepared(tmp_path, record, template, style)
    assert (joined.fingerprint, joined.notes) == (whole.fingerprint, whole.notes)


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_the_work_grows_as_the_turns_do(tmp_path, monkeypatch, style):
    work, write, encode = [], Template.render, JsonTokenizer.encode

    def counted_write(*arguments, **keys):
        work.append(len(text := write(*arguments, **keys)))
        return text

    monkeypatch.setattr(Template, "render", counted_write)
    monkeypatch.setattr(JsonTokenizer, "encode", lambda *a: work.extend(map(len, a[1])) or encode(*a))
    characters = []
    for num_turns in (50, 200):
        prepared(tmp_path, long_chat(num_turns), CHATML, style)
        characters.append(sum(work))
        work.clear()
    assert characters[1] < 4.5 * characters[0]


def test_rewritten_turns_are_followed_as_far_as_a_sequence_reaches(tmp_path, monkeypatch):
    tokenizer = write_tokenizer(tmp_path, template=templates.SYSTEM_IN_LAST_QUESTION)
    file = write_records(tmp_path / "a.jsonl", [long_chat(60)])
    expected = [documents(load(file, tokenizer=tokenizer, seq_len=size).train) for size in (64, 256)]
    monkeypatch.setenv("HYPERLAUNCH_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(render, "_SAMPLES_BETWEEN_CHECKS", 4)
    for size, trained in zip((64, 256), expected, strict=True):
        data = load(file, tokenizer=tokenizer, seq_len=size)
        assert documents(data.train) == trained and data.num_documents <= len(trained) + 4
        assert "lie beyond train.seq_len" in data.notes[0]


def test_a_loss_late_in_a_long_chat_is_refused_with_its_number(tmp_path):
    record = long_chat(30)
    record["messages"][50]["tool_calls"] = [call()]
    record["messages"][50]["weight"] = 1
    with pytest.raises(InputError, match="leaves out the tool_calls of message 51"):
        prepared(tmp_path, record, CHATML)
