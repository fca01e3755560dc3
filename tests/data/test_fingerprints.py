"""The fingerprints here are those that release 0.1.0 made of the same files."""

import pytest

from hyperlaunch.config.migrations import is_rendered_anew
from tests.data import templates
from tests.data.making import chat, load, write_records, write_tokenizer
from tests.data.templates import call, said

ASKED = said("user", "a")
WITH_SYSTEM = {"messages": [said("system", "Hush"), *chat("a", "b", "c", "d")["messages"]]}
ALPACA = {"prompt": ("instruction", "input"), "completion": ("output",), "as_chat": True}
CALLING = {"messages": [ASKED, said("assistant", "b", tool_calls=[call(arguments='{"port": "Oban"}')])]}

# By name: the record, the tokenizer's options and the keys.
KEPT = {
    "chat": (WITH_SYSTEM, {}, {}),
    "completion": ({"prompt": "Q: ", "completion": "yes"}, {"bos": True, "style": "pieces"}, {}),
    "long completion": ({"prompt": "Q: sat", "completion": " the cat" * 70_000}, {}, {}),
    "accepted loss": (CALLING, {}, {"allow_dropped": ("tool_calls",)}),
}
CORRECTED = {
    "alpaca": ({"instruction": "Add.", "output": "3"}, {}, {"fields": ALPACA}),
    "system": (WITH_SYSTEM, {"template": templates.SYSTEM_IN_LAST_QUESTION}, {}),
    "arguments": (CALLING, {"template": templates.CALLS}, {}),
    "stop": (chat("a", "b"), {"template": templates.NO_END_OF_TURN}, {}),
    "flag": ({"messages": [ASKED, said("gpt", "b", train=False), ASKED, said("gpt", "c")]}, {}, {}),
    "end token": ({"text": "ab<end>\n"}, {}, {}),
    "special": (
        {"text": "a<new>"},
        {"config": {"eos_token": "<end>", "extra_special_tokens": ["<new>"]}},
        {},
    ),
}
FINGERPRINTS = {
    "chat": "20a971b043b7b93f9bf4f6ed5bb883f4",
    "completion": "7d9f771be344f3b78821d093c25e512f",
    "long completion": "3abc231b208233f351d4eeab5709744b",
    "accepted loss": "c10085e18f77f8c8d07d1b540120cf66",
    "alpaca": "11e06959e3fa7f5ce791ab776c570711",
    "system": "669b4aa8406d5837d094738815f98263",
    "arguments": "b1c64f91591f4463bd495e4116eea4a2",
    "stop": "5216570adf5867b1eba7869c929c6982",
    "flag": "eed0dfc851efb8287d4836e0ba36e195",
    "end token": "af347c2fa5f9707cc9d480ae47524cc5",
    "special": "d26c3a5faa17269abe3fadd40f9e0676",
}


def loaded(folder, record, options, keys):
    file = write_records(folder / "a.jsonl", [record])
    return load(file, tokenizer=write_tokenizer(folder / "tokenizer", **options), **keys)


@pytest.mark.parametrize("name", CORRECTED)
def test_a_corrected_rendering_has_another_fingerprint_which_a_resume_expects(tmp_path, name):
    data = loaded(tmp_path, *CORRECTED[name])
    assert data.fingerprint != FINGERPRINTS[name]
    assert is_rendered_anew(1, data.has_records) and not is_rendered_anew(2, data.has_records)


@pytest.mark.parametrize("name", KEPT)
def test_a_rendering_that_was_right_keeps_its_fingerprint(tmp_path, name):
    data = loaded(tmp_path, *KEPT[name])
    assert data.fingerprint == FINGERPRINTS[name]
