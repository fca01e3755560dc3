"""The `vocab.txt` with which many BERTs come. `transformers` converts it, once, to a `tokenizer.json`."""

from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hyperlaunch.data.cache import cached, stamp
from hyperlaunch.errors import InputError
from hyperlaunch.hub.downloads import first_line

WORD_PIECES = "vocab.txt"
_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def from_word_pieces(source: Path) -> Path:
    """A folder with the same tokenizer as `source`, in a `tokenizer.json`."""
    if find_spec("transformers") is None:
        raise InputError(
            f"{source / WORD_PIECES} is read by transformers. Run: pip install 'hyperlaunch[transformers]'"
        )
    files = [source / name for name in (WORD_PIECES, *_SETTINGS) if (source / name).exists()]
    key = [stamp(files), version("transformers")]
    return cached("word_pieces", key, lambda folder: _convert(source, folder))[0]


def _convert(source: Path, folder: Path) -> dict[str, Any]:
    from transformers import AutoTokenizer

    fix = "Set data.tokenizer to a folder or hub id that has the model's tokens in a tokenizer.json."
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the library raises no narrower type
        raise InputError(f"{source / WORD_PIECES} cannot be converted: {first_line(error)}. {fix}") from None
    tokenizer.save_pretrained(folder)
    if not (folder / "tokenizer.json").exists():
        raise InputError(f"{source} needs {type(tokenizer).__name__}, which has no tokenizer.json. {fix}")
    return {}
