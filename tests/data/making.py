"""Small tokenizers, files and runs, and batches read back as text."""

import json
from itertools import groupby, pairwise

import numpy as np

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.data import DataConfig, FieldsConfig
from hyperlaunch.config.schema.run import Run, RunConfig
from hyperlaunch.config.schema.training import TrainConfig
from hyperlaunch.data.load import load_data

CHATML = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
SPECIALS = ["<end>", "<start>", "<s>"]
_WORDS = [" the", " cat", " sat", " yes", "\n\n", "  "]


def _byte_letters():
    unprinted = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
    return [chr(256 + unprinted.index(byte)) if byte in unprinted else chr(byte) for byte in range(256)]


def write_tokenizer(folder, style="bytes", template=CHATML, bos=False, config=None, **spec):
    """`bytes` is the style of GPT-2 and Llama 3. `pieces` is Llama 2's, with a space before every text."""
    if style == "bytes":
        letters = _byte_letters()
        words = ["".join(letters[byte] for byte in word.encode()) for word in _WORDS]
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
        parts = {"pre_tokenizer": level, "decoder": level}
    else:
        letters = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", *"thecasy"]
        words = [word.replace(" ", "▁") for word in _WORDS[:4]]
        space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        parts = {
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]},
            "decoder": {"type": "ByteFallback"},
        }
    merges = list(dict.fromkeys((word[:n], word[n]) for word in words for n in range(1, len(word))))
    vocabulary = {token: at for at, token in enumerate([*SPECIALS, *letters, *(a + b for a, b in merges)])}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    if bos:
        single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        parts["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [2], "tokens": ["<s>"]}},
        }
    content = {
        "version": "1.0",
        "added_tokens": [{"id": at, "content": token, **flags} for at, token in enumerate(SPECIALS)],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": style != "bytes"},
    }
    if config is None:
        config = {"eos_token": "<end>", "pad_token": "<end>", "bos_token": {"content": "<s>"}}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(content | parts | spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder


def library_ids(folder, text):
    """What the `tokenizers` library makes of the whole text."""
    import tokenizers

    loaded = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    loaded = loaded.compile() if hasattr(loaded, "compile") else loaded
    return loaded.encode(text, add_special_tokens=False).ids


def write_records(file, records):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return file


def chat(*contents):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[at % 2], "content": text} for at, text in enumerate(contents)]}


def make_run(*paths, seq_len=256, seed=0, shuffle=False, eval_path=(), tokenizer=None, fields=None, **keys):
    data = DataConfig(
        path=tuple(map(str, paths)),
        eval_path=tuple(map(str, eval_path)),
        tokenizer=tokenizer and str(tokenizer),
        fields=FieldsConfig(**fields or {}),
        shuffle=shuffle,
        **keys,
    )
    return Run(run=RunConfig(seed=seed), data=data, train=TrainConfig(seq_len=seq_len))


def load(*paths, vocab_size=None, **keys):
    return load_data(Job(make_run(*paths, **keys)).data, None, vocab_size)


def documents(samples):
    """The inputs and labels of each document of one epoch, without the padding. A branch gets its past."""
    found = []
    for tokens, labels, positions in zip(*samples.batch(range(len(samples))), strict=True):
        path = []
        for a, b in pairwise([0, *np.flatnonzero(np.diff(positions) != 1) + 1, len(tokens)]):
            path = path[: positions[a]] + tokens[a:b].tolist()
            if (labels[a:b] != -100).any():
                found.append((path, [-100] * positions[a] + labels[a:b].tolist()))
    return found


def marked(samples, folder=None):
    """Each document as text, with its counted tokens between `[` and `]`."""
    spelled = [bytes([byte]) for byte in range(256)]
    if folder:
        model = json.loads((folder / "tokenizer.json").read_text())["model"]
        byte_of = {letter: byte for byte, letter in enumerate(_byte_letters())}
        spelled = [
            bytes.fromhex(token[3:5])
            if token.startswith("<0x")
            else token.replace("▁", " ").encode()
            if model["byte_fallback"]
            else bytes(byte_of[letter] for letter in token)
            for token in model["vocab"]
        ]
    texts = []
    for tokens, labels in documents(samples):
        assert all(label in (-100, token) for label, token in zip(labels, tokens[1:], strict=False))
        pairs = zip([-100, *labels], tokens + labels[-1:] * (labels[-1] != -100), strict=False)
        groups = groupby(pairs, key=lambda pair: pair[0] != -100)
        stretches = [(counted, b"".join(spelled[token] for _, token in group)) for counted, group in groups]
        texts.append(b"".join(b"[%s]" % text if counted else text for counted, text in stretches).decode())
    return texts
