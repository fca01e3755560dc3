"""Mistral's `tekken.json`, which `transformers` converts, once, to the files that other tokenizers have."""

import hashlib
import json
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hyperlaunch.data.cache import cached
from hyperlaunch.errors import InputError
from hyperlaunch.hub.downloads import first_line

TEKKEN = "tekken.json"
_INSTALL = "pip install --upgrade 'hyperlaunch[mistral]'"


def converted(file: Path, template: str | None) -> Path:
    """The folder of the `tokenizer.json`. Without a chat `template`, it has that of `mistral-common`."""
    if find_spec("transformers") is None:
        raise InputError(f"{file} is read by transformers and mistral-common. Run: {_INSTALL}")
    try:
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}. Check the file.") from None
    releases = [version(name) for name in ("transformers", "mistral_common") if find_spec(name)]
    return cached("tekken", [digest, template, releases], lambda folder: _convert(file, template, folder))[0]


def _convert(file: Path, template: str | None, folder: Path) -> dict[str, Any]:
    from tokenizers.processors import TemplateProcessing

    try:
        from transformers.integrations.mistral import convert_tekken_tokenizer

        tokenizer: Any = convert_tekken_tokenizer(str(file), template)
    except ImportError:
        raise InputError(f"{file} needs mistral-common and a newer transformers. Run: {_INSTALL}") from None
    except Exception as error:  # the library raises no narrower type
        raise InputError(
            f"{file} is not a tokenizer ({type(error).__name__}: {first_line(error)}). Download it again."
        ) from None
    # Mistral's models expect their start token, which the conversion leaves out.
    backend, start = tokenizer.backend_tokenizer, tokenizer.bos_token
    backend.post_processor = TemplateProcessing(
        single=f"{start} $A", pair=f"{start} $A {start} $B", special_tokens=[(start, tokenizer.bos_token_id)]
    )
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.special_tokens_map}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if tokenizer.chat_template:
        (folder / "chat_template.jinja").write_bytes(tokenizer.chat_template.encode())
    return {}
