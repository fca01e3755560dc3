"""A conversation's tokens are those that `transformers` writes for its messages."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from hyperlaunch.data.tokenizer import load_tokenizer
from hyperlaunch.data.tokenizer_files import TokenizerFiles
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.rollouts.metrics import rollout_metrics
from tests.data.making import CHATML, library_ids, write_records, write_tokenizer
from tests.data.templates import CALLS, CUTS_REASONING, NO_END_OF_TURN, chatml, only, said
from tests.rollouts.making import Scripted, collecting, load, make_job, write_module

pytestmark = pytest.mark.ranks

WITH_TOOLS = "{{ tools | tojson if tools }}" + CHATML.replace(
    "<end>", "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<end>"
)
GAME = """
    class Game:
        def __init__(self, hint=" the cat"):
            self.hint, self.heard = hint, []

        def reset(self, secret, **_):
            self.secret = secret

        async def reply(self, messages):
            self.heard.append(messages[-1]["content"])
            return None if self.heard[-1] == self.secret else self.hint

        def get_reward(self):
            return self.heard[-1:] == [self.secret]

    def turns(completions, environments, log_extra):
        log_extra("messages", completions)
        return [len(each.heard) for each in environments]
"""
CALCULATOR = '''
    class Game:
        def divide(self, a: int, b: int) -> float:
            """Divide two numbers.

            Args:
                a: The dividend.
                b: The divisor.
            """
            return a / b

    def turns(completions, log_extra):
        log_extra("messages", completions)
        return [len(each) for each in completions]
'''


def game(tmp_path, source, tokenizer, max_tokens=200, record=None, **objective):
    module = write_module(tmp_path, source)
    file = write_records(tmp_path / "p.jsonl", [record or {"prompt": "cat?", "secret": " yes"}])
    objective = {"environment": f"{module}.Game", "rewards": (f"{module}.turns",), **objective}
    return make_job(file, max_tokens, objective, tokenizer=tokenizer, seq_len=4096)


def play(job, *turns):
    """The one rollout in which the model says `turns`, and the sampler."""
    script = iter(turns)
    sampler = Scripted(lambda *_: next(script))
    with collecting(job, sampler) as collector:
        (rollout,) = collector.collect(1, [0], 0, num_answers=1)
    return rollout, sampler


def sampled(rollout):
    return [
        x for x, logprob in zip(rollout.completion_ids, rollout.logprobs, strict=True) if logprob is not None
    ]


def call(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'divide', 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_sampled_ids_are_kept_and_only_they_count(tmp_path, style):
    folder = write_tokenizer(tmp_path / "tokenizer", style)
    end, by_letters = [0], [3 + byte for byte in b" cat"]
    assert by_letters != library_ids(folder, " cat")
    right = [3 + byte for byte in b" " * (style == "pieces") + b" yes"]
    rollout, sampler = play(game(tmp_path, GAME, folder), by_letters + end, right + end)
    between = library_ids(folder, "<end>\n<start>user\n the cat<end>\n<start>assistant\n")[1:]
    assert rollout.completion_ids == by_letters + end + between + right + end
    assert sampled(rollout) == by_letters + end + right + end
    assert (rollout.rewards, rollout.reward, rollout.num_turns) == ({"turns": 2, "Game": 1}, 3, 2)
    second = sampler.requests[1]
    assert second.prompt_ids == rollout.prompt_ids + by_letters + end + between
    assert second.max_tokens == 200 - len(by_letters + end + between)


@pytest.mark.parametrize(
    ("max_tokens", "max_turns", "num_turns", "is_cut_off"),
    [(200, 3, 3, False), (10, 3, 1, True), (26, 3, 2, True)],
)
def test_a_conversation_ends_at_its_limits_with_a_sampled_token(
    tmp_path, tokenizer, max_tokens, max_turns, num_turns, is_cut_off
):
    job = game(tmp_path, GAME, tokenizer, max_tokens, max_turns=max_turns, environment_args={"hint": " sat"})
    rollout, _ = play(job, *[library_ids(tokenizer, " cat<end>")] * 9)
    assert (rollout.num_turns, rollout.is_cut_off) == (num_turns, is_cut_off)
    assert len(rollout.completion_ids) <= max_tokens
    assert rollout.logprobs[-1] is not None


@pytest.mark.long
def test_tools_answer_calls_and_the_model_hears_of_its_mistakes(tmp_path):
    folder = write_tokenizer(tmp_path / "tokenizer", template=WITH_TOOLS)
    job = game(tmp_path, CALCULATOR, folder, 2000)
    turns = [
        "So: " + call(a=6, b=4) + call(a="six", b=4) + call(a=1) + call(a=1, b=1, c=1),
        "<tool_call>{</tool_call>",
    ]
    rollout, _ = play(job, *(library_ids(folder, f"{text}<end>") for text in turns))
    first, *results, last = rollout.logged["messages"]
    assert '"name": "divide"' in rollout.prompt
    assert (first["content"], first["tool_calls"][0]["function"]["arguments"]) == ("So:", {"a": 6, "b": 4})
    assert [each["content"] for each in results] == [
        "1.5",
        '{"error": "The argument a of divide does not fit its type."}',
        '{"error": "divide needs the argument b."}',
        '{"error": "divide has no argument c."}',
    ]
    assert last == {"role": "assistant", "content": turns[1]}
    assert rollout.num_tool_errors == 3


@pytest.mark.long
@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_the_model_hears_what_a_tool_raises_and_the_user_is_told_once(tmp_path, caplog, keyword):
    folder = write_tokenizer(tmp_path / "tokenizer", template=WITH_TOOLS)
    source = CALCULATOR.replace("def divide", f"{keyword} divide")
    source = source.replace("return a / b", "return a / b if a else __import__('sys').exit('No server')")
    job = game(tmp_path, source, folder, 2000)
    turns = [call(a=1, b=0) + call(a=2, b=0) + call(a=6, b=4), "So."]
    rollout, _ = play(job, *(library_ids(folder, f"{text}<end>") for text in turns))
    error = '{"error": "ZeroDivisionError: division by zero"}'
    assert [each["content"] for each in rollout.logged["messages"][1:]] == [error, error, "1.5", "So."]
    assert rollout_metrics([rollout])["tool_errors"] == 2
    assert (
        len(re.findall(r"p.jsonl:1: the tool divide raised ZeroDivisionError at .*py:10", caplog.text)) == 1
    )

    with pytest.raises(HyperlaunchError, match=r"p.jsonl:1: the environment .*Game raised .*: No server"):
        play(job, library_ids(folder, call(a=0, b=1) + "<end>"))


@pytest.mark.parametrize(
    ("reply", "template", "message"),
    [
        ("7", CHATML, r"p.jsonl:1: the environment .*Game replied 7"),
        (
            "{'role': 'tool', 'content': 'a'}",
            only("user", "assistant"),
            "leaves out a message of the role tool",
        ),
        pytest.param("time.sleep(999)", CHATML, "Game has not returned within 2 s", marks=pytest.mark.slow),
    ],
)
def test_a_fault_of_the_environment_is_named(tmp_path, reply, template, message):
    source = f"import time\nclass Game:\n    def reply(self, messages): return {reply}\ndef turns(): ..."
    folder = write_tokenizer(tmp_path / "tokenizer", template=template)
    with pytest.raises(HyperlaunchError, match=message):
        play(game(tmp_path, source, folder, reward_timeout_s=2), [9, 0])


@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "template", "message"),
    [
        ("class Game: ...\ndef turns(): ...", CHATML, "cannot answer"),
        ("class Game:\n    def f(self, a): ...\ndef turns(): ...", CHATML, "the method f is a tool"),
        (GAME.replace("secret, **_", "word"), CHATML, "reset needs the column word"),
        (GAME.replace('=" the cat"', ""), CHATML, "cannot be made with objective.environment_args"),
        (CALCULATOR, chatml("{{ m.content }}"), "leaves out the record's tools"),
        (CALCULATOR, CALLS, "writes a call in a way that is not known"),
        (GAME, None, "ends a turn with no token"),
    ],
)
def test_an_environment_that_cannot_work_is_refused_with_the_data(tmp_path, source, template, message):
    folder = template and write_tokenizer(tmp_path / "tokenizer", template=template)
    with pytest.raises(InputError, match=message):
        load(game(tmp_path, source, folder))


def test_reasoning_that_the_template_has_opened_is_no_answer(tmp_path):
    folder = write_tokenizer(tmp_path / "tokenizer", template=CUTS_REASONING)
    file = write_records(tmp_path / "p.jsonl", [{"prompt": [said("user", "cat?")], "answer": "7"}])
    job = make_job(file, 64, {"rewards": ("hyperlaunch.rewards.exact_match",)}, tokenizer=folder, seq_len=256)
    turns = [library_ids(folder, text) for text in ("7", "8</think>7<end>")]
    with collecting(job, Scripted(lambda _, number: turns[number])) as collector:
        assert [rollout.reward for rollout in collector.collect(1, [0], 0)] == [0, 1]


def test_a_turn_that_ends_by_opening_the_next_is_not_opened_twice(tmp_path):
    folder = write_tokenizer(tmp_path / "tokenizer", template=NO_END_OF_TURN)
    chat = load_tokenizer(TokenizerFiles(folder / "tokenizer.json")).chat()
    after = chat.after_turn({"role": "assistant", "content": "a"}, [{"role": "user", "content": "b"}], {})
    assert not after.startswith(chat.writer.end_of_turn)
    assert "b" in after


@pytest.fixture(scope="module")
def smollm():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*token*.json"]))


@pytest.mark.slow
def test_smollm2(tmp_path, smollm):
    from transformers import AutoTokenizer

    library = AutoTokenizer.from_pretrained(smollm)
    turns = [library.encode(f"{text}<|im_end|>") for text in ("A dog?", "A bird?", "Yes")]
    job = game(
        tmp_path, GAME, smollm, record={"prompt": "Guess.", "secret": "Yes"}, environment_args={"hint": "No."}
    )
    rollout, _ = play(job, *turns)
    messages = [{"role": "user", "content": "Guess."}, *rollout.logged["messages"]]
    assert len(messages) == 6
    assert (
        rollout.prompt_ids + rollout.completion_ids
        == library.apply_chat_template(messages, return_dict=False)[:-1]
    )


def with_habits_of(name):
    """Results share one turn of the user, reasoning stands apart, and the newest form calls in tags."""
    reasoning = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
    written, opened = "{{ c.function | tojson }}", ""
    if name == "qwen3_5_think":
        opened = "<think>\n"
        written = (
            "<function={{ c.function.name }}>\n{% for key, value in c.function.arguments.items() %}"
            "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>"
        )
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}{% if m.role == 'tool' %}"
        "{{ '<|im_start|>user' if loop.previtem.role != 'tool' }}\n({{ m.content }})"
        "{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>\n{% endif %}"
        "{% else %}<|im_start|>{{ m.role }}\n{% if m.reasoning_content %}" + reasoning + "{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls %}{{ '\\n' if not loop.first }}"
        "<tool_call>\n" + written + "\n</tool_call>{% endfor %}<|im_end|>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opened + "{% endif %}"
    )


def as_published(name):
    trl = find_spec("trl") or pytest.skip("TRL, which ships the templates, is not installed.")
    return (Path(trl.origin).parent / f"chat_templates/{name}.jinja").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("template", [with_habits_of, as_published])
@pytest.mark.parametrize(
    ("name", "called"),
    [
        ("qwen2_5", call(a=6, b=4) + "\n" + call(a=1, b=2)),
        ("qwen3", "<think>\nHm.\n</think>\n\n" + call(a=6, b=4) + "\n" + call(a=1, b=2)),
        (
            "qwen3_5_think",
            "Hm.\n</think>\n\n<tool_call>\n<function=divide>\n<parameter=a>\n6\n</parameter>\n"
            "<parameter=b>\n4\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
    ids=["qwen2_5", "qwen3", "qwen3_5"],
)
def test_the_templates_of_qwen(tmp_path, smollm, template, name, called):
    """SmolLM2's tokenizer has the same tokens around a turn."""
    from transformers import AutoTokenizer

    library = AutoTokenizer.from_pretrained(smollm)
    library.chat_template = template(name)
    library.save_pretrained(tmp_path / "tokenizer")
    last = {"qwen2_5": "", "qwen3": "<think>\nSo.\n</think>\n\n", "qwen3_5_think": "So.\n</think>\n\n"}[
        name
    ] + "1.5"
    turns = [library.encode(f"{text}<|im_end|>") for text in (called, last)]
    job = game(tmp_path, CALCULATOR, tmp_path / "tokenizer", 1000)
    rollout, _ = play(job, *turns)
    messages = [{"role": "user", "content": "cat?"}, *rollout.logged["messages"]]
    assert [messages[2]["content"], messages[-1]["content"]] == ["1.5", "1.5"]
    tools = load(job).train.prompt(0).variables["tools"]
    expected = library.apply_chat_template(messages, tools, tokenize=False)
    assert library.decode(rollout.prompt_ids + rollout.completion_ids) + "\n" == expected
    assert sampled(rollout) == turns[0] + turns[1]
