"""What the user wrote is trained, or they are told."""

import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.data.load import load_data
from hyperlaunch.errors import InputError
from tests.data import templates
from tests.data.making import CHATML, chat, load, marked, write_records, write_tokenizer
from tests.data.templates import CALLS, call, said

ASKED = said("user", "a")
CALLED = '<start>user\na<end>\n<start>assistant\n[tide{"port": "Oban"}<end>]'


@pytest.fixture
def render(tmp_path):
    """The documents and the notes that some records give."""

    def render(template, *records, **keys):
        folder = write_tokenizer(tmp_path / "tokenizer", template=template)
        records = [{"messages": record} if isinstance(record, list) else record for record in records]
        data = load(write_records(tmp_path / "a.jsonl", records), tokenizer=folder, **keys)
        return marked(data.train, folder), "\n".join(data.notes)

    return render


@pytest.mark.parametrize(
    ("template", "record", "kind"),
    [
        (CHATML, [ASKED, said("assistant", "b", tool_calls=[call()])], "tool_calls"),
        (CHATML, [ASKED, said("assistant", "b", reasoning="b")], "reasoning"),
        (CHATML, {"messages": [ASKED, said("assistant", "b")], "tools": [{"name": "a"}]}, "tools"),
        (templates.only("user", "assistant"), [said("system", "a"), ASKED, said("assistant", "b")], "system"),
        (
            "{% for tool in tools or [] %}{{ tool.name }}{% endfor %}" + CHATML,
            {**chat("a", "b"), "tools": [{"name": "tide", "description": "When the water is high"}]},
            "tools",
        ),
        (templates.NO_SYSTEM, {"system": "Be brief.", **chat("a", "b")}, "system"),
        (templates.only("user", "assistant"), [ASKED, said("tool", "a"), said("assistant", "b")], "tool"),
        (CHATML.replace("m.content", "m.content[:20]"), chat("a question that is too long", "b"), "user"),
        (
            CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            [ASKED, said("assistant", "b", tool_calls=[call(), call()])],
            "tool_calls",
        ),
        (
            CALLS.replace("m.content or ''", "m.content if not m.tool_calls"),
            [ASKED, said("assistant", "tide", tool_calls=[call()])],
            "assistant",
        ),
    ],
)
def test_what_a_template_leaves_out_is_refused_until_the_key_accepts_it(render, template, record, kind):
    with pytest.raises(InputError, match=rf"a\.jsonl:2: .* leaves out .*data\.allow_dropped=\[{kind}\]"):
        render(template, chat("a", "b"), record)
    texts, notes = render(template, chat("a", "b"), record, record, allow_dropped=(kind,))
    assert len(texts) == 3 and re.search(r"a\.jsonl:2 and 1 more: the chat template leaves out", notes)


def test_an_accepted_loss_leaves_no_empty_answer_to_learn(render):
    messages = [
        ASKED,
        said("assistant", None, tool_calls=[call()]),
        said("tool", "3"),
        said("assistant", "b"),
    ]
    [text], notes = render(CHATML, messages, allow_dropped=("tool_calls",))
    assert re.findall(r"\[.*?\]", text) == ["[b<end>]"] and "is not counted" in notes


def test_text_that_a_template_trims_or_escapes_is_not_lost(render):
    text = ' "é"\n\tb\\ <i> & it\'s '
    for body in ("m.content | trim", "m.content | tojson(ensure_ascii=true)", "m.content | e", "[m.content]"):
        assert render(templates.chatml("{{ " + body + " }}"), chat(text, text))[1] == ""


def test_each_answer_follows_the_prompt_that_generation_gives(render):
    record = {"messages": [said("system", "Hush"), *chat("a", "b", "c", "d")["messages"]]}
    assert render(templates.SYSTEM_IN_LAST_QUESTION, record) == (
        ["Q Hush a A [b<end>]", "Q a A b<end>Q Hush c A [d<end>]"],
        "",
    )
    closed = CHATML.replace("assistant\n{% endif", "assistant\n<think></think>{% endif")
    assert render(closed, chat("a", "b"))[0] == [
        "<start>user\na<end>\n<start>assistant\n<think></think>[b<end>]"
    ]


def test_reasoning_that_the_template_cuts_from_the_last_answer_is_put_back(render):
    texts, notes = render(templates.CUTS_REASONING, chat("a", "<think>hm</think>b"))
    assert texts == ["<start>user\na<end>\n<start>assistant\n<think>[hm</think>b<end>]"] and not notes
    assert (
        "does not follow the template's generation prompt"
        in render(templates.CUTS_REASONING, chat("a", "b"))[1]
    )


def test_an_answer_with_no_end_of_its_own_is_counted_through_the_next_opening(render):
    messages = [ASKED, said("assistant", "", tool_calls=[call()]), said("tool", "3"), said("assistant", "b")]
    assert render(templates.NO_END_OF_TURN, messages)[0] == [
        '<start>user\na<start>assistant\n[tide{"port": "Oban"}<s>]tool\n3<start>assistant\n[b<start>]'
    ]


def test_an_answer_is_counted_through_the_end_token_that_follows_each(render):
    assert render(CHATML.replace("<end>", "<s><end>"), chat("a", "b"))[0][0].endswith("[b<s><end>]")


def test_a_call_that_the_template_leaves_open_is_closed(render):
    template = CALLS.replace("<end>\n", "{{ '<end>\\n' if not m.tool_calls }}")
    assert render(template, [ASKED, said("assistant", "", tool_calls=[call()])])[0] == [CALLED]


def test_an_end_of_turn_that_is_no_token_is_reported(render):
    notes = render(CHATML.replace("<end>", "<|halt|>").replace("<start>", ""), chat("a", "b"))[1]
    assert "<|halt|>, which is no token of this tokenizer, so no stop token" in notes


@pytest.mark.parametrize("template", [CALLS, templates.CALLS_AS_TEXT])
@pytest.mark.parametrize(
    "answer",
    [
        said("assistant", None, tool_calls=[call()]),
        said("assistant", "", tool_calls=[call(arguments='{"port": "Oban"}')]),
        said("assistant", "", tool_calls=json.dumps([call()])),
        said("assistant", "", tool_calls=[call()["function"]]),
        said("assistant", None, function_call=call()["function"], tool_calls=[]),
        said("function_call", json.dumps(call()["function"])),
        said("assistant", [{"type": "tool_call", "value": json.dumps(call()["function"])}]),
    ],
)
def test_every_spelling_of_a_call_gives_the_same_text(render, template, answer):
    assert render(template, {"messages": [ASKED, answer], "tools": []}) == ([CALLED], "")


@pytest.mark.parametrize(
    "answer",
    [
        *(said("assistant", "b", **{name: "hm"}) for name in ("reasoning_content", "reasoning", "thinking")),
        said("gpt", [{"type": "reasoning", "value": "hm"}, {"type": "text", "value": "b"}]),
    ],
)
def test_every_spelling_of_reasoning_gives_the_same_text(render, answer):
    assert render(templates.REASONING, [ASKED, answer])[0][0].endswith("[(hm)b<end>]")


def test_a_role_or_a_result_that_the_template_cannot_read_is_respelled(render):
    messages = [said("developer", "Hush"), ASKED, said("observation", {"m": 3}), said("assistant", "b")]
    template = templates.only("system", "user", "assistant", "ipython").replace(
        "m.content or ''", "'' + m.content"
    )
    assert render(template, messages)[0] == [
        '<start>system\nHush<end>\n<start>user\na<end>\n<start>ipython\n{"m": 3}<end>\n'
        "<start>assistant\n[b<end>]"
    ]
    reads_objects = templates.chatml("{{ m.content.values() | join if m.content is mapping else m.content }}")
    assert (
        "<start>developer\nHush<end>\n<start>user\na<end>\n<start>tool\n3<end>"
        in render(reads_objects, messages)[0][0]
    )


def test_messages_in_json_text_are_read_wherever_they_stand(render):
    asked, answered = chat("a", "b")["messages"]
    records = [
        {"messages": [json.dumps(asked), json.dumps(answered)]},
        {"prompt": json.dumps([asked]), "completion": json.dumps([answered])},
        {"prompt": [asked], "completion": "b", "messages": []},
    ]
    assert render(CHATML, *records) == (render(CHATML, chat("a", "b"))[0] * 3, "")


def test_parquet_pads_no_call_with_the_arguments_of_others(tmp_path):
    calls = [call(), call("moon", {"day": "Friday"})]
    records = [
        {"messages": [ASKED, said("assistant", "", tool_calls=[one])], "label": False} for one in calls
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    folder = write_tokenizer(tmp_path / "tokenizer", template=CALLS)
    data = load(tmp_path / "a.parquet", tokenizer=folder)
    assert marked(data.train, folder)[0] == CALLED
    assert (
        data.fingerprint == load(write_records(tmp_path / "a.jsonl", records), tokenizer=folder).fingerprint
    )
    assert "a.parquet, row 1: training does not use the field label" in data.notes[0]


def test_a_null_that_the_user_wrote_stays(render):
    messages = [ASKED, said("assistant", "", tool_calls=[call(arguments={"port": None})])]
    assert render(CALLS, messages)[0][0].endswith('[tide{"port": null}<end>]')


def test_the_template_for_tools_serves_the_records_that_have_some(render):
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": CALLS}]
    record = {"messages": [ASKED, said("assistant", "", tool_calls=[call()])], "tools": ['{"name": "tide"}']}
    assert render(named, record, chat("a", "b"))[0] == [
        '[{"name": "tide"}]' + CALLED,
        "<start>user\na<end>\n<start>assistant\n[b<end>]",
    ]


def test_a_record_sets_the_templates_switches(render):
    record = {**chat("a", "b"), "chat_template_kwargs": {"mood": "Calm"}}
    assert render("{{ mood }}" + CHATML, record)[0][0].startswith("Calm<start>")


@pytest.mark.parametrize("flag", [{"loss_weight": 0.0}, {"train": False}, {"loss": False}, {"masked": True}])
def test_a_loss_flag_keeps_an_answer_out_of_the_loss(render, flag):
    [text], notes = render(CHATML, [ASKED, said("assistant", "b", **flag), ASKED, said("assistant", "c")])
    assert re.findall(r"\[.*?\]", text) == ["[c<end>]"] and not notes


@pytest.mark.parametrize(
    ("record", "note"),
    [
        ({**chat("a", "b"), "label": False, "id": 7, "rejected": ""}, "does not use the field label. "),
        ({"prompt": "a ", "completion": "b", "system": "Hush"}, "does not use the field system"),
        (
            {"system": "Other", "messages": [said("system", "Hush"), ASKED, said("gpt", "b")]},
            "the field system",
        ),
        ([ASKED, said("assistant", "b", reward=-1)], "the field reward of messages"),
        ([said("user", "a", train=True), said("assistant", "b")], "train asks to count"),
        (chat("a", "b", "c"), "after the last counted answer are not used"),
        (chat("a", ""), "an answer is empty"),
        (chat("a", " \n"), "an answer is empty"),
        (chat("a", "b<end>c"), "holds <end>, which is trained as the end of a turn"),
        ({**chat("a", "b"), "chat_template_kwargs": {"effort": 1}}, "effort of chat_template_kwargs"),
        ({**chat("a", "b"), "source": "Bonjour tout le monde"}, "the field source"),
        ([ASKED, said("assistant", [{"type": "text", "text": "b", "score": 1}])], "the field score of a"),
        ([ASKED, said("assistant", "b", prompt="hidden")], "the field prompt of messages"),
        ({"prompt": "Name a port", "completion": "Oban"}, "data.fields.as_chat=true"),
        ({"prompt": "Why?", "completion": "So."}, "data.fields.as_chat=true"),
    ],
)
def test_what_is_not_used_is_reported_with_its_line(render, record, note):
    for _ in range(2):  # the second time from the cache
        notes = render(CHATML, {"text": "ab", "url": "x"}, record)[1]
        assert "a.jsonl:2: " in notes and note in notes and "\n" not in notes


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            CHATML,
            "<start>system\nHush<end>\n<start>user\nHi<end>\n<start>assistant\nHo<end>\n"
            "<start>user\nAdd.\n\n1 2<end>\n<start>assistant\n[3<end>]",
        ),
        (
            None,
            "<s>Hush\n\n### Instruction:\nHi\n\n### Response:\nHo<end>\n\n"
            "### Instruction:\nAdd.\n\n1 2\n\n### Response:\n[3<end>]",
        ),
    ],
)
def test_alpaca_counts_the_output_alone_apart_from_its_question(tmp_path, template, expected):
    record = {
        "system": "Hush",
        "history": [["Hi", "Ho"]],
        "instruction": "Add.",
        "input": "1 2",
        "output": "3",
    }
    file = write_records(tmp_path / "a.jsonl", [record])
    folder = write_tokenizer(tmp_path / "tokenizer", template=template, bos=True)
    data = load_data(
        Job(compose(["data=alpaca", f"data.path={file}", f"data.tokenizer={folder}"])).data, None, None
    )
    assert [text.rstrip() for text in marked(data.train, folder)] == [expected] and not data.notes


def test_bytes_write_tools_calls_results_and_reasoning(tmp_path):
    messages = [ASKED, said("assistant", "", tool_calls=[{"name": "f"}]), said("tool", {"m": 3})]
    record = {"messages": [*messages, said("assistant", "b", thinking="hm")], "tools": [{"name": "f"}]}
    assert marked(load(write_records(tmp_path / "a.jsonl", [record])).train) == [
        'tools: [{"name": "f"}]\n\nuser: a\n\nassistant: [[{"name": "f"}]\n\n]'
        'tool: {"m": 3}\n\nassistant: [<think>hm</think>b\n\n]'
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            [said("user", [{"type": "image", "text": "cat.png"}]), said("assistant", "b")],
            "a part of a message holds a picture",
        ),
        ([ASKED, said("assistant", "b", reasoning={"steps": 2})], "the reasoning of message 2"),
        ({"instruction": "a", "output": "b"}, "Did you mean data=alpaca"),
        ({"conversations": [{"from": "human", "value": "a"}]}, "Did you mean data=sharegpt"),
    ],
)
def test_what_is_no_text_or_has_other_fields_is_refused(render, record, message):
    with pytest.raises(InputError, match=rf"a\.jsonl:1: .*{message}"):
        render(CHATML, record)
