"""Mistral's tekken.json, as the only tokenizer of a model."""

import base64
import json
import os
import subprocess
import sys

import pytest
import transformers

from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.data.tokenizer import load_tokenizer
from hyperlaunch.data.tokenizer_files import find_tokenizer
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import write_export
from tests.data.making import write_records
from tests.models.hub_folders import save_random
from tests.train.tuning import tune

SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
PIECES = [*(bytes([value]) for value in range(256)), b"ab", b" ab", b"unused"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
CHAT = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "c ab"}]
IDS = [1, 3, 264, 4, 8 + ord("c"), 265, 2]


def write_tekken(folder):
    config = {"pattern": r" ?\p{L}+|\s+|.", "default_vocab_size": 266, "default_num_special_tokens": 8}
    vocabulary = [{"rank": n, "token_bytes": base64.b64encode(x).decode()} for n, x in enumerate(PIECES)]
    specials = [{"rank": n, "token_str": text, "is_control": True} for n, text in enumerate(SPECIALS)]
    content = {"config": config | {"version": "v7"}, "vocab": vocabulary, "special_tokens": specials}
    (folder / "tekken.json").write_text(json.dumps(content))


@pytest.mark.long
def test_a_model_trains_on_its_tokens_and_exports_them(tmp_path):
    save_random(tmp_path / "base", "mistral", vocab_size=266)
    write_tekken(tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").write_text(TEMPLATE)
    for named in (None, f"{tmp_path}/base", f"{tmp_path}/base/tekken.json"):
        tokenizer = load_tokenizer(find_tokenizer(DataConfig(tokenizer=named), tmp_path / "base"))
        assert next(tokenizer.encode(["<s>[INST]ab[/INST]c ab</s>"])).tolist() == IDS
        assert (tokenizer.opening, tokenizer.closing, tokenizer.size) == ((1,), (2,), 266)
    chats = write_records(tmp_path / "chats.jsonl", [{"messages": CHAT}] * 8)
    tune(tmp_path, "run", f"data.path={chats}", "train.steps=1")
    assert "Checked: AutoTokenizer gives the ids" in " ".join(
        write_export(tmp_path / "run", tmp_path / "out")
    )
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.apply_chat_template(CHAT)["input_ids"] == IDS


@pytest.mark.long
def test_a_template_in_the_config_beside_it_is_used(tmp_path):
    write_tekken(tmp_path)
    for template in (TEMPLATE, TEMPLATE + "."):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
        assert find_tokenizer(DataConfig(), tmp_path).chat_templates()["default"][0] == template


@pytest.mark.slow
def test_added_tokens_follow_its_own(tmp_path):
    save_random(tmp_path / "base", "mistral", vocab_size=266)
    write_tekken(tmp_path / "base")
    texts = write_records(tmp_path / "texts.jsonl", [{"text": "ab<new> ab" * 8}] * 32)
    tune(tmp_path, "run", f"data.path={texts}", "train.steps=1", "data.add_tokens=[<new>]", "lora.rank=2")
    write_export(tmp_path / "run", tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("ab<new>") == [1, 264, 266]


@pytest.mark.long
def test_a_damaged_file_is_refused(tmp_path):
    (tmp_path / "tekken.json").write_text('{"config": {')
    with pytest.raises(InputError, match=r"tekken\.json is not a tokenizer"):
        find_tokenizer(DataConfig(), tmp_path)


WITH_MISTRALS_LIBRARY = """
import pathlib, mistral_common
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.data.tokenizer import load_tokenizer
from hyperlaunch.data.tokenizer_files import find_tokenizer
from hyperlaunch.export.auto_tokenizer import SAMPLE
from transformers import AutoTokenizer

file = str(pathlib.Path(mistral_common.__file__).parent / "data/tekken_240911.json")
files = find_tokenizer(DataConfig(tokenizer=file), None)
ours, theirs = load_tokenizer(files), MistralTokenizer.from_file(file, ValidationMode.finetuning)
expected = theirs.instruct_tokenizer.tokenizer.encode(SAMPLE, False, False)
assert next(ours.encode([SAMPLE])).tolist() == expected
assert ours.stop_tokens() == [2]
chat = [{"role": "user", "content": SAMPLE.strip()}, {"role": "assistant", "content": "At six."}] * 2
text = AutoTokenizer.from_pretrained(files.main.parent).apply_chat_template(chat, tokenize=False)
expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=chat)).tokens
assert next(ours.encode([text])).tolist() == expected
"""


@pytest.mark.slow
def test_the_published_file_gives_the_tokens_of_mistrals_library(tmp_path):
    """That library pins numpy and changes what AutoTokenizer loads, so it gets a folder of its own."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path, "mistral-common"]
    subprocess.run(install, check=True)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    subprocess.run(
        [sys.executable, "-c", WITH_MISTRALS_LIBRARY], env=os.environ | {"PYTHONPATH": path}, check=True
    )
