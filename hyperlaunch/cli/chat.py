"""`hyperlaunch chat`."""

import io
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperlaunch.cli.commands import Parser
from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import load_run
from hyperlaunch.config.yaml_file import short_path
from hyperlaunch.data.records.pictures import IN_MESSAGE, PLACEHOLDER
from hyperlaunch.errors import InputError
from hyperlaunch.machine.urls import Place, place_of
from hyperlaunch.run_folder.named_step import choose_checkpoint

if TYPE_CHECKING:
    from hyperlaunch.export.generate import Generator

_ADD_PICTURE = "/image "
_RECORD_ENDINGS = {".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".csv", ".tsv"}


def main(args: list[str]) -> int:
    parser = Parser("chat")
    parser.add_argument("RUN_DIR", help="the folder that was run.dir in training")
    parser.add_argument("--step", metavar="best|N", help="the checkpoint to take (default: the newest)")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="a picture for the first line; repeatable",
    )
    parser.add_argument("--raw", action="store_true", help="continue each line, with no chat template")
    parser.add_argument(
        "--temperature", type=float, default=0, metavar="T", help="default: 0, the likeliest token"
    )
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    given = parser.parse(args)
    if not 0 <= given.temperature < math.inf:
        parser.error("--temperature needs a number from 0")
    if given.max_new_tokens < 1:
        parser.error("--max-new-tokens needs 1 or more")
    for name in given.image:
        if not os.path.isfile(os.path.expanduser(name)):
            parser.error(f"--image {name} is no file")
    run = load_run(given.RUN_DIR)
    checkpoint = choose_checkpoint(place_of(run.run.dir), given.step)
    if find_spec("transformers") is None:
        raise InputError("chat needs transformers. Install it: pip install 'hyperlaunch[transformers]'")

    if run.objective.has_head:
        for flag in ("image", "temperature", "max_new_tokens"):
            if getattr(given, flag) != parser.get_default(flag):
                parser.error(f"--{flag.replace('_', '-')} has no effect on a model that scores texts")
        return _score(run, checkpoint, given.system, given.raw)

    from hyperlaunch.export.generate import open_generator

    with open_generator(checkpoint, given.max_new_tokens, given.temperature) as generator:
        is_chat = (
            generator.has_template
            and not given.raw
            and not _is_plain_text_as_bytes(run.data, run.model.pretrained)
        )
        if given.system is not None and not is_chat:
            raise InputError("--system has no effect on a model that continues text. Remove it.")
        if given.image and not is_chat:
            raise InputError("--image needs a model that answers through its chat template. Remove it.")
        pictures = [generator.open_picture(name) for name in given.image]
        does = "answers each line, through its chat template" if is_chat else "continues each line as text"
        print(f"{short_path(checkpoint)} {does}.", file=sys.stderr)
        if is_chat and generator.takes_pictures:
            print(f"A line `{_ADD_PICTURE}FILE` adds a picture to the next one.", file=sys.stderr)
        _converse(generator, is_chat, given.system, pictures)
    return 0


def _score(run: Run, checkpoint: Place, system: str | None, is_raw: bool) -> int:
    from hyperlaunch.export.score import open_scorer

    with open_scorer(checkpoint) as scorer:
        is_chat = not is_raw and scorer.reads_chats()
        if system is not None and not is_chat:
            raise InputError("--system has no effect on a model that scores plain text. Remove it.")
        parts = "a prompt from its answer" if is_chat or run.objective.kind == "reward" else "two texts"
        how = ", through its chat template" if is_chat else ""
        print(f"{short_path(checkpoint)} scores each line{how}. A tab divides {parts}.", file=sys.stderr)
        for line in _lines():
            print(scorer.describe(line.split("\t", 1), is_chat, system), flush=True)
    return 0


def _converse(generator: "Generator", is_chat: bool, system: str | None, pictures: list[Any]) -> None:
    num_shown = 0
    messages: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
    for line in _lines():
        if is_chat and generator.takes_pictures and line.startswith(_ADD_PICTURE):
            try:
                pictures.append(generator.open_picture(line.removeprefix(_ADD_PICTURE).strip()))
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                print(error, file=sys.stderr)
            continue
        if is_chat:
            messages.append(_question(line, len(pictures) - num_shown))
            messages.append({"role": "assistant", "content": generator.answer(messages, pictures)})
            num_shown = len(pictures)
        else:
            generator.continue_text(line)
        if generator.was_cut_off:
            print("(cut off at --max-new-tokens)", file=sys.stderr)


def _question(line: str, num_pictures: int) -> dict[str, Any]:
    """Its pictures come first, unless the line marks a place for each."""
    if not num_pictures:
        return {"role": "user", "content": line}
    if line.count(PLACEHOLDER) != num_pictures:
        line = PLACEHOLDER * num_pictures + line.replace(PLACEHOLDER, "")
    return {"role": "user", "content": line, IN_MESSAGE: True}


def _lines() -> Iterator[str]:
    """The lines that are typed or piped in, but for empty ones."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        print("Ctrl-D ends.", file=sys.stderr)
        with suppress(ImportError):
            import readline  # noqa: F401  It gives `input` editing and a history.
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    while True:
        try:
            line = input("> " if is_terminal else "")
        except EOFError:
            return
        except UnicodeDecodeError:
            raise InputError("The input is not UTF-8 text. Save it as UTF-8.") from None
        if line.strip():
            yield line


def _is_plain_text_as_bytes(data: DataConfig, pretrained: str | None) -> bool:
    """Bytes always have a chat template, so only the data tells whether the model has seen it."""
    is_bytes = data.tokenizer == "bytes" or (data.tokenizer is None and pretrained is None)
    has_records = any(_RECORD_ENDINGS & set(Path(path.lower()).suffixes) for path in data.path)
    names_chats = bool(data.fields.messages or data.fields.as_chat or data.chat_template)
    return is_bytes and not names_chats and (bool(data.fields.text) or not has_records)
