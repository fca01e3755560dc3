"""Over generated chats and templates: every text is trained in its place, or the record is reported."""

import random
import re

import pytest

from hyperlaunch.config.schema.data import DROPPABLE
from hyperlaunch.errors import InputError
from tests.data.making import load, marked, write_records, write_tokenizer
from tests.data.templates import call, said

ROLES = ("system", "user", "assistant", "tool")


def draw_template(draw):
    """Each choice is whole in its first form, and in the others has a habit of real templates."""

    def one_of(whole, *habits):
        return whole if draw.random() < 0.75 else draw.choice(habits)

    roles = one_of(ROLES, ROLES[1:], ROLES[:3])
    shown = one_of("true", "m.role != 'system' or messages[-1].role == 'user'", "loop.revindex <= 4")
    content = one_of("m.content", "m.content if not m.tool_calls", "m.content | trim", "m.content | tojson")
    reasons = one_of("true", "false", "loop.last")
    calls = one_of("m.tool_calls or []", "[]", "(m.tool_calls or [])[:1]")
    arguments = one_of("c.function.arguments | tojson", "'' + c.function.arguments", "''")
    tools = one_of("tools or []", "[]", "(tools or [])[:1]")
    end = one_of("<end>", "", "<end>\n")
    prompt = one_of("{% if add_generation_prompt %}<start>assistant:{% endif %}", "")
    return (
        f"{{% for t in {tools} %}}{{{{ t.name }}}} {{% endfor %}}"
        f"{{% for m in messages %}}{{% if m.role in {list(roles)} and ({shown}) %}}<start>{{{{ m.role }}}}:"
        f"{{{{ m.reasoning_content if {reasons} }}}} {{{{ {content} }}}}"
        f"{{% for c in {calls} %}} {{{{ c.function.name }}}} {{{{ {arguments} }}}}{{% endfor %}}"
        f"{end}{{% endif %}}{{% endfor %}}{prompt}"
    )


def draw_record(draw, word):
    def answer(num_calls):
        message = said("assistant", word() if not num_calls or draw.random() < 0.3 else "")
        if draw.random() < 0.25:
            message[draw.choice(("reasoning", "reasoning_content", "thinking"))] = word()
        return message | {"tool_calls": [call(word(), {"key": word()}) for _ in range(num_calls)]}

    messages = [said("system", word())] * (draw.random() < 0.4)
    for _ in range(draw.randint(1, 3)):
        messages.append(said("user", word()))
        if num_calls := draw.choice((0, 0, 0, 1, 2)):
            messages += [answer(num_calls), *(said("tool", word()) for _ in range(num_calls))]
        messages.append(answer(0))
    return {"messages": messages, "tools": [{"name": word()} for _ in range(draw.choice((0, 0, 1, 2)))]}


def words_in(value):
    return set(re.findall(r"W\d+W", str(value)))


def outcome(folder, record, **keys):
    """The documents and the notes. No documents, and the message, for a refusal."""
    try:
        data = load(write_records(folder / "a.jsonl", [record]), tokenizer=folder, seq_len=512, **keys)
    except InputError as error:
        return None, str(error)
    return marked(data.train, folder), " ".join(data.notes)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
@pytest.mark.long
def test_no_message_is_lost_without_a_report(tmp_path, seed):
    draw, numbers, refusals = random.Random(seed), iter(range(10**6)), []
    for _ in range(25):
        folder = write_tokenizer(tmp_path, template=(template := draw_template(draw)))
        state = draw.getstate()
        record = draw_record(draw, lambda: f"W{next(numbers)}W")
        texts, said_to_user = outcome(folder, record)
        refusals.append(texts is None)
        if texts is None:
            assert re.search(r"a\.jsonl:1: .*data\.allow_dropped=\[", said_to_user), (template, record)
            texts, said_to_user = outcome(folder, record, allow_dropped=tuple(DROPPABLE))
            assert "a.jsonl:1: the chat template leaves out" in said_to_user

        answers = re.findall(r"\[(.*?)\]", " ".join(texts or []), re.DOTALL)
        own = words_in([message for message in record["messages"] if message["role"] == "assistant"])
        assert words_in(answers) <= own
        assert all(words_in(answer) and answer.endswith(("<end>", "<start>")) for answer in answers)
        is_whole = words_in(answers) == own and words_in(texts) == words_in(record)
        assert is_whole != refusals[-1], (template, record, said_to_user)

        # When all its texts are the same, a search for one finds another. The result must not change.
        draw.setstate(state)
        assert (outcome(folder, draw_record(draw, lambda: "a"))[0] is None) == refusals[-1], (
            template,
            record,
        )
    assert 5 <= sum(refusals) <= 20
