"""Put the tokenizer and the chat template that a run trained with beside its exported weights."""

import json
import shutil
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.data.scored.backbone import Backbone
from hyperlaunch.data.tokenizer import Tokenizer, load_tokenizer
from hyperlaunch.data.tokenizer_files import NAMED_TEMPLATES, TokenizerFiles, find_tokenizer, readable_folder
from hyperlaunch.errors import InputError
from hyperlaunch.export.folder import write_json
from hyperlaunch.models.built import BuiltModel

_COMPANIONS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)


def write_tokenizer(data: DataConfig, model: BuiltModel, folder: Path) -> dict[str, Any]:
    """Returns the fields of the model's configs that this tokenizer replaces."""
    token_ids = {}
    if data.tokenizer is None and model.pretrained_dir is not None:
        _copy(readable_folder(model.pretrained_dir), ("tokenizer.json", *_COMPANIONS), folder)
        files = TokenizerFiles(None, Path(data.chat_template) if data.chat_template else None)
    elif (files := find_tokenizer(data, None)).main is not None:
        # Generation must stop at the token that training put at the end.
        tokenizer = load_tokenizer(files)
        ends = {"bos_token_id": tokenizer.opening, "eos_token_id": tokenizer.closing}
        token_ids = {field: ids[-1] for field, ids in ends.items() if ids}
        _copy(files.main.parent, _COMPANIONS, folder)
        shutil.copyfile(files.main, folder / "tokenizer.json")
    # Token files also leave the tokenizer at its default, so the default alone does not prove bytes.
    has_read_bytes = data.tokenizer == "bytes" or model.vocab_size == 256 or bool(model.labels)
    is_bytes = has_read_bytes and not any(folder.iterdir())
    if is_bytes:
        _byte_tokenizer().save(str(folder / "tokenizer.json"))
    if files.template or is_bytes:
        (folder / "chat_template.json").unlink(missing_ok=True)
        shutil.rmtree(folder / NAMED_TEMPLATES, ignore_errors=True)
        (folder / "chat_template.jinja").write_bytes(files.chat_templates()["default"][0].encode())
    elif (folder / "tokenizer.json").exists():
        _write_unread_template(TokenizerFiles(folder / "tokenizer.json", None, data.fields.as_chat), folder)
    if (folder / "tokenizer.json").exists() and not (folder / "tokenizer_config.json").exists():
        (folder / "tokenizer_config.json").write_text(
            json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"})
        )
    _repeat_template(folder)
    if data.add_tokens:
        _write_added_tokens(load_tokenizer(find_tokenizer(data, model.pretrained_dir)).added_tokens, folder)
    return token_ids


def write_padding(tokenizer: Tokenizer, backbone: Backbone, folder: Path) -> int:
    """Let the tokenizer of a model with a head make batches that are scored as in training. Returns the id.

    Padding on the left would move a text's positions, in a model that has a table of them.
    """
    token, config = backbone.pad_token(tokenizer), folder / "tokenizer_config.json"
    settings: dict[str, Any] = {"padding_side": "right"}
    if tokenizer.files.main is None:  # A text may well have the letter that spells byte 0.
        settings |= {"pad_token": _byte_tokenizer().id_to_token(token), "split_special_tokens": True}
    else:
        settings["pad_token"] = tokenizer.pieces[token].decode()
    types = ["token_type_ids"] if backbone.has_token_types else []
    settings["model_input_names"] = ["input_ids", *types, "attention_mask"]
    write_json(config, TokenizerFiles.read_json(config) | settings)
    if (older := folder / "special_tokens_map.json").exists():
        write_json(older, TokenizerFiles.read_json(older) | {"pad_token": settings["pad_token"]})
    return token


def trained_tokenizer(data: DataConfig, pretrained_dir: Path | None) -> Tokenizer | None:
    try:
        return load_tokenizer(find_tokenizer(data, pretrained_dir))
    except InputError:  # Then the run has trained on token files.
        return None


def _repeat_template(folder: Path) -> None:
    """`transformers` prefers the template's own file, and llama.cpp the key in the tokenizer's config."""
    config, files = folder / "tokenizer_config.json", TokenizerFiles(folder / "tokenizer.json")
    if not (folder / "chat_template.jinja").exists() or "chat_template" not in files.config():
        return
    templates = {name: source for name, (source, _) in files.chat_templates().items()}
    named = [{"name": name, "template": source} for name, source in templates.items()]
    write_json(config, files.config() | {"chat_template": named if named[1:] else templates["default"]})


def _write_added_tokens(tokens: list[dict[str, Any]], folder: Path) -> None:
    """`transformers` reads the list in whichever of these files has one, so each must be complete."""
    main, config, older = (
        folder / n for n in ("tokenizer.json", "tokenizer_config.json", "added_tokens.json")
    )
    spec, settings = TokenizerFiles.read_json(main), TokenizerFiles.read_json(config)
    main.write_text(json.dumps(spec | {"added_tokens": tokens}, ensure_ascii=False), encoding="utf-8")
    by_id = {str(token["id"]): {k: v for k, v in token.items() if k != "id"} for token in tokens}
    if "added_tokens_decoder" in settings:
        write_json(config, settings | {"added_tokens_decoder": by_id})
    # Readers of a SentencePiece model never look into tokenizer.json.
    if older.exists() or ((folder / "tokenizer.model").exists() and "added_tokens_decoder" not in settings):
        write_json(older, {token["content"]: token["id"] for token in tokens})


def _write_unread_template(files: TokenizerFiles, folder: Path) -> None:
    """A template that came from no place in which the tokenizers of `transformers` look."""
    templates = files.chat_templates()
    if files.instructions and not templates:
        templates = load_tokenizer(files).templates
    source, origin = templates.get("default", ("", ""))
    if source and not origin.endswith((".jinja", "tokenizer_config.json")):
        (folder / "chat_template.jinja").write_bytes(source.encode())


def _copy(source: Path, names: tuple[str, ...], folder: Path) -> None:
    for name in names:
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)
    for template in (source / NAMED_TEMPLATES).glob("*.jinja"):
        (folder / NAMED_TEMPLATES).mkdir(exist_ok=True)
        shutil.copyfile(template, folder / NAMED_TEMPLATES / template.name)


def _byte_tokenizer() -> tokenizers.Tokenizer:
    """Token i is byte i. ByteLevel spells the bytes that do not print as the letters from U+0100 on."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in letters if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in letters else next(stand_ins): byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
