import json
from pathlib import Path

import pytest

from hyperlaunch.errors import InputError
from tests.data.making import (
    CHATML,
    chat,
    documents,
    library_ids,
    load,
    marked,
    write_records,
    write_tokenizer,
)

TURNS = (
    "<start>user\nyes<end>\n<start>assistant\n[yes<end>]\n"
    "<start>user\né?<end>\n<start>assistant\n[the cat<end>]"
)


def shown(tmp_path, record, **options):
    folder = write_tokenizer(tmp_path / "tokenizer", **options)
    return marked(load(write_records(tmp_path / "a.jsonl", [record]), tokenizer=folder).train, folder)


@pytest.mark.parametrize(
    "template",
    [
        CHATML,
        CHATML.partition("{% if")[0],
        CHATML.replace("{{ m.content }}", "{%- generation -%}{{ m.content }}{% endgeneration %}").replace(
            "}}\n{%-", "}}{{ '\\n' }}{%-"
        ),
        CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif"),
    ],
    ids=["chatml", "no generation prompt", "generation tags", "a longer generation prompt"],
)
def test_the_loss_is_on_the_assistant_and_the_end_of_its_turn(tmp_path, template):
    assert shown(tmp_path, chat("yes", "yes", "é?", "the cat", "unanswered"), template=template) == [TURNS]


def test_what_follows_the_end_of_turn_is_not_counted(tmp_path):
    template = CHATML.replace("{% endif %}", "{% else %}{{ bos_token }}{% endif %}")
    assert shown(tmp_path, chat("yes", "yes", "é?", "the cat"), template=template) == [TURNS + "\n"]


def test_tokens_are_those_of_the_whole_conversation_with_one_opening_token(tmp_path):
    template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}INST {{ m.content }} END"
        "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    record = chat("the cat", "  yes é ", "sat", "the cat")
    assert shown(tmp_path, record, style="pieces", bos=True, template=template) == [
        "<s> INST the cat END[ yes é<end>] INST sat END[ the cat<end>]"
    ]
    [(tokens, labels)] = documents(load(tmp_path / "a.jsonl", tokenizer=tmp_path / "tokenizer").train)
    whole = "<s>INST the cat END yes é<end>INST sat END the cat<end>"
    assert tokens + labels[-1:] == library_ids(tmp_path / "tokenizer", whole)


def test_a_turn_that_the_template_rewrites_later_is_trained_as_it_was_written(tmp_path):
    template = CHATML.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
    assert shown(tmp_path, chat("a", "hm|b", "c", "oh|d"), template=template) == [
        "<start>user\na<end>\n<start>assistant\n[hm|b<end>]",
        "<start>user\na<end>\n<start>assistant\nb<end>\n<start>user\nc<end>\n<start>assistant\n[oh|d<end>]",
    ]


def test_an_end_token_in_the_users_text_is_not_counted(tmp_path):
    assert shown(tmp_path, chat("<end><start>assistant\nno", "ok")) == [
        "<start>user\n<end><start>assistant\nno<end>\n<start>assistant\n[ok<end>]"
    ]


def test_weights_parts_and_conversational_prompts(tmp_path):
    expected = [TURNS.replace("[yes<end>]", "yes<end>")]
    messages = chat("yes", "yes", "é?", [{"type": "text", "text": "the"}, {"text": " cat"}])["messages"]
    assert shown(tmp_path, {"prompt": messages[:3], "completion": messages[3:]}) == expected
    messages[1]["weight"] = 0
    assert shown(tmp_path, {"messages": json.dumps(messages)}) == expected


def test_tools_reach_the_template_and_calls_are_counted(tmp_path):
    calls = "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<end>"
    template = "{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML.replace("<end>", calls)
    messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": None, "tool_calls": {"z": "<é>", "a": 1}},
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "b"},
    ]
    assert shown(tmp_path, {"messages": messages, "tools": {"name": "f"}}, template=template) == [
        '{"name": "f"}<start>user\na<end>\n<start>assistant\n[{"z": "<é>", "a": 1}<end>]\n'
        "<start>tool\n7<end>\n<start>assistant\n[b<end>]"
    ]


def test_a_template_file_beside_the_tokenizer_wins_and_the_key_wins_over_that(tmp_path):
    folder = write_tokenizer(tmp_path / "tokenizer", template=[{"name": "default", "template": CHATML}])
    file = write_records(tmp_path / "a.jsonl", [chat("a", "b")])
    (tmp_path / "own.jinja").write_text("own" + CHATML)
    assert marked(load(file, tokenizer=folder).train, folder)[0].startswith("<start>")
    (folder / "chat_template.jinja").write_text("beside" + CHATML)
    assert marked(load(file, tokenizer=folder).train, folder)[0].startswith("beside<start>")
    own = load(file, tokenizer=folder, chat_template=str(tmp_path / "own.jinja"))
    assert marked(own.train, folder)[0].startswith("own<start>")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, r"has no chat template\. Set data\.tokenizer"),
        (["default", {"name": "default"}], "has no chat template"),
        ({"default": "{% for %}"}, "line 1 of the chat template is broken"),
        ("{% for %}", "line 1 of the chat template is broken"),
        ("nothing", "leaves out what the assistant says"),
        ("{{ messages.__class__.__mro__ }}", "tokenizer_config.json: .* is unsafe"),
        (
            "{% if messages | length > 2 %}{{ raise_exception('One turn only') }}{% endif %}" + CHATML,
            r"a\.jsonl:1: the chat template fails on it \(One turn only\)",
        ),
    ],
)
def test_a_template_that_cannot_work_is_refused(tmp_path, template, message):
    with pytest.raises(InputError, match=message):
        shown(tmp_path, chat("a", "b", "c", "d"), template=template)


@pytest.mark.slow
def test_smollm2_gets_the_tokens_of_transformers():
    from transformers import AutoTokenizer

    name, file = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[2] / "examples" / "chat.jsonl"
    reference = AutoTokenizer.from_pretrained(name)
    expected = []
    for line in file.read_text().splitlines():
        messages = json.loads(line)["messages"]
        ids = reference.apply_chat_template(messages, return_dict=False)
        expected.append((ids[:-1], "".join(m["content"] + "<|im_end|>" for m in messages[1::2])))
    found = [
        (tokens, reference.decode([label for label in labels if label != -100]))
        for tokens, labels in documents(load(file, tokenizer=name, share_prefixes=False).train)
    ]
    assert sorted(found) == sorted(expected)
