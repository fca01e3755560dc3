"""Where a run's tokenizer lies, and what the files beside it say. Nothing here loads the tokenizer."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.data.sources.text import read_text
from hyperlaunch.data.tekken import TEKKEN, converted
from hyperlaunch.data.word_pieces import WORD_PIECES, from_word_pieces
from hyperlaunch.errors import InputError
from hyperlaunch.hub.downloads import download

NAMED_TEMPLATES = "additional_chat_templates"
_BESIDE = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json"),
    *("chat_template.jinja", "chat_template.json"),
)
# `transformers` gives new tokens their ids in this order.
_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
_OLDER_FORMATS = ("tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")
_UNREADABLE_FORMATS = ("tekken*.json", "*.tiktoken", "*.model", "*.model.v*", "*.spm", "*.vocab", "vocab.*")
_MOST_ROWS_FOR_BYTES = 511  # 256, a few special tokens, and padding
_BYTES_TEMPLATE = (
    r"{% if tools %}{{ 'tools: ' + tools | tojson + '\n\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role + ': ' }}"
    "{% if 'reasoning_content' in message and message.reasoning_content %}"
    "<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{% if 'content' in message %}"
    "{{ message.content if message.content is string else message.content | tojson }}{% endif %}"
    "{% if 'tool_calls' in message %}{{ message.tool_calls | tojson }}{% endif %}"
    r"{{ '\n\n' }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


@dataclass(frozen=True)
class TokenizerFiles:
    """`main` is the `tokenizer.json`, or None for bytes. `template` is `data.chat_template`.

    `instructions` is `data.fields.as_chat`, which has a template of its own for a tokenizer that lacks one.
    `new_tokens` is `data.add_tokens`.
    """

    main: Path | None
    template: Path | None = None
    instructions: bool = False
    new_tokens: tuple[str, ...] = ()
    for_pictures: bool = False

    def digest(self) -> str:
        files = {"main": self.main, "template": self.template, **self._template_files()}
        files |= {name: self._beside(name) for name in _BESIDE}
        try:
            hashes = {name: hashlib.sha256(f.read_bytes()).hexdigest() for name, f in files.items() if f}
        except OSError as error:
            raise InputError(f"{error.filename}: cannot be read: {error.strerror}. Check the file.") from None
        return str([hashes, self.new_tokens])

    def config(self) -> dict[str, Any]:
        return self.read_json(self._beside("tokenizer_config.json"))

    def named_tokens(self) -> dict[str, str]:
        """`eos_token` and its like."""
        settings = self._token_settings()
        if isinstance(extra := settings.get("extra_special_tokens"), dict):
            settings |= extra
        names = [name for name in (*_TOKEN_NAMES, *settings) if name.endswith("_token")]
        return {name: token for name in names if (token := _token_text(settings.get(name)))}

    def listed_tokens(self) -> dict[int, dict[str, Any]]:
        """The added tokens to which the files beside `tokenizer.json` give an id."""
        listed = self.config().get("added_tokens_decoder")
        if listed is None:
            older = self.read_json(self._beside("added_tokens.json"))
            listed = {index: {"content": token} for token, index in older.items()}
        return {int(index): _TOKEN_FLAGS | token for index, token in listed.items()}

    def special_tokens(self) -> list[dict[str, Any]]:
        """The tokens that those files call special. `transformers` adds any that the tokenizer lacks."""
        settings, tokens = self._token_settings(), list(self.named_tokens().values())
        for name in ("extra_special_tokens", "additional_special_tokens"):
            if isinstance(settings.get(name), list):
                tokens += map(_token_text, settings[name])
        return [
            _TOKEN_FLAGS | {"content": token, "special": True} for token in dict.fromkeys(tokens) if token
        ]

    def requested_tokens(self) -> list[dict[str, Any]]:
        """Those of `data.add_tokens`. They are not marked special, so decoding never hides them."""
        return [_TOKEN_FLAGS | {"content": token} for token in dict.fromkeys(self.new_tokens)]

    def _token_settings(self) -> dict[str, Any]:
        """As in `transformers`, special_tokens_map.json outranks a config that lists no added tokens."""
        config, older = self.config(), self.read_json(self._beside("special_tokens_map.json"))
        if "added_tokens_decoder" not in config:
            return config | older
        return {name: older[name] for name in _TOKEN_NAMES if name in older} | config

    def model_end_token(self) -> tuple[int, ...]:
        token = self.read_json(self._beside("config.json")).get("eos_token_id")
        return tuple(t for t in (token if isinstance(token, list) else [token])[:1] if isinstance(t, int))

    def chat_templates(self) -> dict[str, tuple[str, str]]:
        """By name, each template and the file that it came from. The first place that has any gives all."""
        if self.template:
            return {"default": (_read(self.template), str(self.template))}
        if self.main is None:
            return {"default": (_BYTES_TEMPLATE, "data.tokenizer=bytes")}
        if files := self._template_files():
            return {name: (_read(file), str(file)) for name, file in files.items()}
        if self.for_pictures and (templates := self.templates_in("chat_template.json")):
            return templates
        # The tokenizers of `transformers` never read chat_template.json, which belongs to its processors.
        return self.templates_in("tokenizer_config.json") or self.templates_in("chat_template.json")

    def templates_in(self, name: str) -> dict[str, tuple[str, str]]:
        file = self._beside(name)
        named = self.read_json(file).get("chat_template")
        if isinstance(named, list):
            named = {one.get("name"): one.get("template") for one in named if isinstance(one, dict)}
        elif not isinstance(named, dict):
            named = {"default": named}
        return {
            key: (source, str(file)) for key, source in named.items() if source and isinstance(source, str)
        }

    def _template_files(self) -> dict[str, Path]:
        if self.main is None:
            return {}
        files = {file.stem: file for file in sorted(self.main.with_name(NAMED_TEMPLATES).glob("*.jinja"))}
        return files | {"default": file} if (file := self._beside("chat_template.jinja")) else files

    @staticmethod
    def read_json(file: Path | None) -> dict[str, Any]:
        try:
            content = json.loads(_read(file)) if file else {}
        except json.JSONDecodeError as error:
            raise InputError(f"{file}:{error.lineno}: not valid JSON ({error.msg}). Copy it again.") from None
        if not isinstance(content, dict):
            raise InputError(f"{file} is not a JSON object. Check data.tokenizer.")
        return content

    def _beside(self, name: str) -> Path | None:
        return file if self.main and (file := self.main.with_name(name)).is_file() else None


def check_tokenizer_keys(config: DataConfig) -> None:
    """Refuse what can be refused without reading a file."""
    is_local = config.tokenizer not in (None, "bytes") and local_tokenizer(str(config.tokenizer))
    if is_local and config.tokenizer_revision:
        raise InputError(
            f"data.tokenizer={config.tokenizer} is a folder or file, which has no revisions. "
            "Use data.tokenizer_revision=null."
        )
    if config.chat_template and not Path(config.chat_template).is_file():
        raise InputError(f"data.chat_template: {config.chat_template} is not a file. Name a Jinja file.")


def find_tokenizer(config: DataConfig, pretrained_dir: Path | None) -> TokenizerFiles:
    """The files that `data.tokenizer` stands for. A hub id is downloaded once."""
    template = Path(config.chat_template) if config.chat_template else None
    path = _tokenizer_path(config, pretrained_dir)
    if path is None:
        if config.add_tokens:
            raise InputError(
                "data.add_tokens needs a tokenizer, and text is read as bytes. Name one in data.tokenizer."
            )
        return TokenizerFiles(None, template)
    if path.is_file() and path.match("tekken*.json"):
        path = _from_tekken(path)
    main = readable_folder(path) / "tokenizer.json" if path.is_dir() else path
    if not main.is_file():
        raise InputError(
            f"data.tokenizer: {path} has no tokenizer.json. Name a folder that has one. transformers writes "
            "it with AutoTokenizer.from_pretrained(MODEL).save_pretrained(NEW_FOLDER)."
        )
    return TokenizerFiles(main, template, config.fields.as_chat, config.add_tokens, bool(config.pictures))


def readable_folder(folder: Path) -> Path:
    """The folder itself, unless it has its tokenizer only in Mistral's format or in BERT's."""
    if (folder / "tokenizer.json").exists():
        return folder
    if (folder / TEKKEN).exists():
        return _from_tekken(folder / TEKKEN)
    return from_word_pieces(folder) if (folder / WORD_PIECES).exists() else folder


def _from_tekken(file: Path) -> Path:
    template, _ = TokenizerFiles(file).chat_templates().get("default", (None, None))
    return converted(file, template)


def check_reads_bytes(pretrained_dir: Path, vocab_size: int | None) -> None:
    """Refuse to give bytes to a pretrained model that has learned other tokens."""
    config_file = pretrained_dir / "config.json"
    config = TokenizerFiles.read_json(config_file if config_file.is_file() else None)
    vocab_size = vocab_size or (config.get("text_config") or config).get("vocab_size") or 0
    if files := sorted(file for pattern in _UNREADABLE_FORMATS for file in pretrained_dir.glob(pattern)):
        problem = f"has its tokenizer only as {files[0].name}, which cannot be read"
    elif vocab_size > _MOST_ROWS_FOR_BYTES:
        problem = f"has a vocabulary of {vocab_size:,} tokens, and no tokenizer"
    else:
        return
    raise InputError(
        f"model.pretrained: {pretrained_dir} {problem}. Set data.tokenizer to a folder or hub id that has "
        "the model's tokens in a tokenizer.json. If the model does read bytes, set data.tokenizer=bytes."
    )


def _tokenizer_path(config: DataConfig, pretrained_dir: Path | None) -> Path | None:
    """None for bytes."""
    if config.tokenizer == "bytes":
        return None
    if config.tokenizer is not None:
        local = local_tokenizer(config.tokenizer)
        return local or download("data.tokenizer", config.tokenizer, config.tokenizer_revision)
    if pretrained_dir and any(
        (pretrained_dir / n).exists() for n in ("tokenizer.json", TEKKEN, *_OLDER_FORMATS)
    ):
        return pretrained_dir
    return None


def local_tokenizer(name: str) -> Path | None:
    """The file or folder of this name. None where only the hub can have it."""
    if (path := Path(name).expanduser()).exists():
        return path
    if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(
            f"data.tokenizer: {name} does not exist. Use bytes, a folder, a tokenizer.json or a hub id."
        )
    return None


def _token_text(value: Any) -> str:
    token = value.get("content") if isinstance(value, dict) else value
    return token if isinstance(token, str) else ""


def _read(file: Path) -> str:
    return "".join(read_text(file, lambda count: None))
