"""Where a run's tokenizer lies, and what the files beside it say. Nothing here loads the tokenizer."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyperlaunch.config.data import DataConfig
from hyperlaunch.data.text import read_text
from hyperlaunch.downloads import download
from hyperlaunch.errors import InputError

_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_BESIDE = ("tokenizer_config.json", "special_tokens_map.json", "config.json", *_TEMPLATES)
_OLDER_FORMATS = ("tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")
_BYTES_TEMPLATE = (
    r"{% for message in messages %}{{ message.role + ': ' + message.content + '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@dataclass(frozen=True)
class TokenizerFiles:
    """`main` is the `tokenizer.json`, or None for bytes. `template` is `data.chat_template`."""

    main: Path | None
    template: Path | None = None

    def digest(self) -> str:
        files = {"main": self.main, "template": self.template} | {
            name: self._beside(name) for name in _BESIDE
        }
        try:
            return str({name: hashlib.sha256(f.read_bytes()).hexdigest() for name, f in files.items() if f})
        except OSError as error:
            raise InputError(f"{error.filename}: cannot be read: {error.strerror}. Check the file.") from None

    def config(self) -> dict[str, Any]:
        return self.read_json(self._beside("tokenizer_config.json"))

    def named_tokens(self) -> dict[str, str]:
        """`eos_token` and its like."""
        named = {}
        for settings in (self.read_json(self._beside("special_tokens_map.json")), self.config()):
            for name, value in settings.items():
                token = value.get("content") if isinstance(value, dict) else value
                if name.endswith("_token") and isinstance(token, str):
                    named[name] = token
        return named

    def model_end_token(self) -> tuple[int, ...]:
        token = self.read_json(self._beside("config.json")).get("eos_token_id")
        return tuple(t for t in (token if isinstance(token, list) else [token])[:1] if isinstance(t, int))

    def chat_template(self) -> tuple[str, str]:
        """The template, and the file that it came from."""
        if file := self.template or self._beside("chat_template.jinja"):
            return _read(file), str(file)
        if self.main is None:
            return _BYTES_TEMPLATE, "data.tokenizer=bytes"
        for name in ("chat_template.json", "tokenizer_config.json"):
            source = self.read_json(self._beside(name)).get("chat_template")
            if isinstance(source, list):
                named = (one for one in source if isinstance(one, dict) and one.get("name") == "default")
                source = next(named, {}).get("template")
            elif isinstance(source, dict):
                source = source.get("default")
            if source and isinstance(source, str):
                return source, str(self._beside(name))
        raise InputError(
            f"The data has messages, and the tokenizer in {self.main.parent} has no chat template. Set "
            "data.tokenizer to the model's instruction-tuned twin, or data.chat_template to a Jinja file."
        )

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


def find_tokenizer(config: DataConfig, pretrained_dir: Path | None) -> TokenizerFiles:
    """The files that `data.tokenizer` stands for. A hub id is downloaded once."""
    template = Path(config.chat_template) if config.chat_template else None
    if config.tokenizer == "bytes":
        return TokenizerFiles(None, template)
    if config.tokenizer is not None:
        path = local_tokenizer(config.tokenizer) or download(
            "data.tokenizer", config.tokenizer, config.tokenizer_revision
        )
    elif pretrained_dir and any((pretrained_dir / n).exists() for n in ("tokenizer.json", *_OLDER_FORMATS)):
        path = pretrained_dir
    else:
        return TokenizerFiles(None, template)
    main = path / "tokenizer.json" if path.is_dir() else path
    if not main.is_file():
        raise InputError(
            f"data.tokenizer: {path} has no tokenizer.json. Name a folder that has one; transformers writes "
            "it with AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
        )
    return TokenizerFiles(main, template)


def local_tokenizer(name: str) -> Path | None:
    """The file or folder of this name. None where only the hub can have it."""
    if (path := Path(name).expanduser()).exists():
        return path
    if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(
            f"data.tokenizer: {name} does not exist. Use bytes, a folder, a tokenizer.json or a hub id."
        )
    return None


def _read(file: Path) -> str:
    return "".join(read_text(file, lambda count: None))
