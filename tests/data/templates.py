"""Small chat templates, each with the one habit of a family of real ones."""

from tests.data.making import CHATML

_PROMPT = "{% if add_generation_prompt %}<start>assistant\n{% endif %}"


def chatml(body, tools=""):
    return tools + "{% for m in messages %}<start>{{ m.role }}\n" + body + "<end>\n{% endfor %}" + _PROMPT


def with_calls(call, tools="{{ tools | tojson if tools }}"):
    return chatml("{{ m.content or '' }}{% for c in m.tool_calls or [] %}" + call + "{% endfor %}", tools)


CALLS = with_calls("{{ c.function.name }}{{ c.function.arguments | tojson }}")
CALLS_AS_TEXT = with_calls("{{ c.function.name + c.function.arguments }}")
REASONING = chatml("{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}")
SYSTEM_IN_LAST_QUESTION = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}Q "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }} A{% else %} {{ m.content }}<end>{% endif %}{% endfor %}"
)
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}" + CHATML
NO_END_OF_TURN = (
    "{% for m in messages %}{{ '<s>' if m.role == 'tool' else '<start>' }}{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}" + _PROMPT
)
OWN_END_OF_CALL = CALLS.replace("<end>", "{{ '<s>' if m.tool_calls else '<end>' }}")
CUTS_REASONING = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "assistant\n{% endif", "assistant\n<think>{% endif"
)


def only(*roles):
    return CALLS.replace("for m in messages", f"for m in messages if m.role in {list(roles)}")


def call(name="tide", arguments=None):
    return {"type": "function", "function": {"name": name, "arguments": arguments or {"port": "Oban"}}}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}
