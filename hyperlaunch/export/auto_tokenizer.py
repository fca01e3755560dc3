"""Make `AutoTokenizer` give the ids that a run trained on.

It builds some tokenizers anew, by their class or by the model's type, and takes little more than the
vocabulary from tokenizer.json. The run has read that file as it is.
"""

import json
from pathlib import Path
from typing import Any

from hyperlaunch.data.tokenizer import Tokenizer
from hyperlaunch.export.folder import write_json
from hyperlaunch.hub.model_files import read_json

SAMPLE = (
    "The harbour's tide tables for 2031 list 1,460 high waters; we've checked 12345 of the readings.\n\n"
    "  def height(t):\n\treturn 3.25 * cos(t / 12.42)  # metres\n"
    "Die Flut kommt früh. Прилив начался. 潮が満ちる。🌊 "
)


def tokenizer_difference(trained: Tokenizer, folder: Path, is_for_head: bool = False) -> str | None:
    """How `AutoTokenizer` reads the folder otherwise than the run did, as a clause."""
    from transformers import AutoTokenizer

    try:
        loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        texts = [SAMPLE, " a ".join(trained.specials) + "\nb"]
        found = [loaded.encode(text, add_special_tokens=False) for text in texts]
        opening = tuple(loaded.encode("a")[: len(trained.opening)])
        framed = [loaded.encode("a"), loaded.encode("a", "a")]
    except Exception as error:  # the library raises no narrower type
        return f"fails on it ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]})"
    if found != [ids.tolist() for ids in trained.encode(texts)]:
        return "gives other ids than the run trained on"
    if opening != trained.opening:
        return "begins a text with another token than the run did"
    if is_for_head and framed != [_framed(trained, count) for count in (1, 2)]:
        return "puts other tokens around a text than the run did"
    template = (
        loaded.chat_template.get("default")
        if isinstance(loaded.chat_template, dict)
        else loaded.chat_template
    )
    if "default" in trained.templates and (template or "").split() != trained.templates["default"][0].split():
        return "has another chat template than the run"
    return None


def _framed(trained: Tokenizer, num_texts: int) -> list[int]:
    frame, text = trained.frame(num_texts), next(trained.encode(["a"])).tolist()
    return [*frame.before, *text, *frame.between, *text * (num_texts - 1), *frame.after]


def settle_tokenizer(trained: Tokenizer, folder: Path, is_for_head: bool = False) -> str | None:
    """Change the folder's files only if that is needed, and helps. Returns the difference that is left."""
    if (difference := tokenizer_difference(trained, folder, is_for_head)) is None:
        return None
    main, config = folder / "tokenizer.json", folder / "tokenizer_config.json"
    originals = {file: file.read_bytes() for file in (main, config)}
    # The plain class reads tokenizer.json as it is. It has no default for the end token.
    settings = {name: value for name, value in read_json(config).items() if name != "auto_map"}
    settings |= trained.files.named_tokens()
    if trained.closing and not trained.eos and trained.closing[-1] in trained.specials.values():
        settings["eos_token"] = trained.pieces[trained.closing[-1]].decode()
    write_json(config, settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    if tokenizer_difference(trained, folder, is_for_head) is None:
        return None
    if trained.opening:  # It may have come from add_bos_token, which transformers 5 does not read.
        main.write_text(json.dumps(_with_opening(read_json(main), trained), ensure_ascii=False), "utf-8")
        if tokenizer_difference(trained, folder, is_for_head) is None:
            return None
    for file, content in originals.items():
        file.write_bytes(content)
    return difference


def _with_opening(spec: dict[str, Any], trained: Tokenizer) -> dict[str, Any]:
    texts = [trained.pieces[token].decode() for token in trained.opening]
    opening, first, second = (
        {kind: {"id": name, "type_id": 0}}
        for kind, name in (("SpecialToken", "opening"), ("Sequence", "A"), ("Sequence", "B"))
    )
    framing = {
        "type": "TemplateProcessing",
        "single": [opening, first],
        "pair": [opening, first, opening, second],
        "special_tokens": {"opening": {"id": "opening", "ids": list(trained.opening), "tokens": texts}},
    }
    steps = [step for step in (spec.get("post_processor"), framing) if step]
    return spec | {"post_processor": {"type": "Sequence", "processors": steps}}
