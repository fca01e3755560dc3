"""Text to tokens: as bytes, or through a Hugging Face `tokenizer.json`."""

import json
import re
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, count, pairwise
from typing import Any, NamedTuple

import numpy as np

from hyperlaunch.data.chat.render import Chat, Span
from hyperlaunch.data.chat.template import Template
from hyperlaunch.data.tokenizer_files import TokenizerFiles
from hyperlaunch.errors import InputError

_FEW_SPANS = 8
_INSTRUCTION_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'user' %}### Instruction:\n{{ message.content }}\n\n"
    "{% elif message.role == 'assistant' %}### Response:\n{{ message.content }}{{ eos_token }}\n\n"
    "{% elif message.role == 'system' %}{{ message.content }}\n\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}### Response:\n{% endif %}"
)


class Frame(NamedTuple):
    """The tokens that `transformers` puts around one text, or around two."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    has_types: bool = False  # whether it marks the second text and what follows


class Tokenizer(ABC):
    """`opening` and `closing` are the tokens around a document that no chat template frames."""

    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()
    eos = ""
    dtype: str
    pieces: list[bytes]
    """The bytes that each token stands for."""

    def __init__(self, files: TokenizerFiles) -> None:
        self.files = files
        self.specials: dict[str, int] = {}
        """The added tokens, with their ids."""
        self.added_tokens: list[dict[str, Any]] = []
        """The same, as the `added_tokens` of a `tokenizer.json` that gives these ids."""
        self.size = 256
        self._chats: dict[str, Chat] = {}

    @abstractmethod
    def encode(self, texts: list[str]) -> Iterator[np.ndarray]:
        """Does the work at once, on all cores and without the GIL. Only the conversion to arrays is lazy."""

    def frame(self, num_texts: int) -> Frame:
        """Unlike `closing`, it has an end token only if the tokenizer adds one by itself."""
        return Frame()

    @cached_property
    def templates(self) -> dict[str, tuple[str, str]]:
        """By name, each chat template and where it came from."""
        templates = self.files.chat_templates()
        if self.files.instructions and not templates:
            opening = "{{ bos_token }}" if self.opening else ""
            return {"default": (opening + _INSTRUCTION_TEMPLATE, "data.fields.as_chat=true")}
        return templates

    def chat(self, with_tools: bool = False) -> Chat:
        name = "tool_use" if with_tools and "tool_use" in self.templates else "default"
        if name not in self._chats:
            if name not in self.templates:
                raise InputError(
                    f"The data has messages, and the tokenizer {self.files.main} has no chat template. "
                    "Set data.tokenizer to the model's instruction-tuned twin, or data.chat_template to a "
                    "Jinja file. For a tekken.json, pip install 'hyperlaunch[mistral]' gives Mistral's."
                )
            template = Template(*self.templates[name], self.files.named_tokens())
            self._chats[name] = Chat(template, list(self.specials), self.eos, for_tools=name == "tool_use")
        return self._chats[name]

    def stop_tokens(self) -> list[int]:
        """Every token in which training ends a text or an answer."""
        stops = list(self.closing[-1:])
        for with_tools in (False, True):
            with suppress(InputError):  # Then no chat can have been trained.
                stops += [self.specials[token] for token in self.chat(with_tools).writer.stops]
        return list(dict.fromkeys(stops))

    def decode(self, ids: Sequence[int], skip_special: bool = True) -> str:
        """What a model wrote. It may end within a character, or draw an id that is no token."""
        skipped = self._special_ids if skip_special else ()
        pieces = (self.pieces[x] for x in ids if x < self.size and x not in skipped)
        return b"".join(pieces).decode(errors="replace")

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        marked = [token["id"] for token in self.added_tokens if token.get("special")]
        return frozenset((*marked, *self.closing))

    def is_closed(self, text: str, ids: np.ndarray) -> bool:
        """Whether the text's author has ended it with the end token, perhaps before a line break."""
        if len(ids) and ids[-1] == self.closing[-1]:
            return True
        return bool(self.eos) and text[-len(self.eos) - 16 :].rstrip().endswith(self.eos)

    @cached_property
    def adds_space(self) -> bool:
        """Whether every text gets a space in front, even one that has it, as with Llama 2."""
        whole, first, second = self.encode(["a b", "a", " b"])
        return len(whole) < len(first) + len(second)

    @cached_property
    def _spelling(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.pieces, object), np.array([len(piece) for piece in self.pieces])

    def locate(self, text: str, ids: np.ndarray, spans: Sequence[Span]) -> list[Span]:
        """The tokens that overlap each span of characters, in order. `tokenizers` 1.0 has no offsets."""
        pieces, widths = self._spelling
        spelled, raw = b"".join(pieces[ids].tolist()), text.encode()
        edges = [at for span in spans for at in span]
        if spelled in (raw, b" " + raw):
            ends = widths[ids].cumsum().data
            sizes = (len(text[a:b].encode()) for a, b in pairwise([0, *edges]))
            places = list(accumulate(sizes, initial=len(spelled) - len(raw)))[1:]
            in_bytes = zip(places[::2], places[1::2], strict=True)
            return [
                (bisect_right(ends, a), bisect_left(ends, b) + 1) if a < b else (0, 0) for a, b in in_bytes
            ]
        # The tokenizer rewrites text, so ask it how far the tokens of each prefix agree with the whole's.
        starts = self._fresh_starts(text, ids, edges) if len(spans) > _FEW_SPANS else [(0, 0)] * len(edges)
        prefixes = self.encode([text[start:at] for (start, _), at in zip(starts, edges, strict=True)])
        found = []  # for each edge: the tokens that lie before it, and those that begin before it
        for (_, num_skipped), prefix in zip(starts, prefixes, strict=True):
            shared = _shared_length(prefix, ids[num_skipped:])
            found.append((num_skipped + shared, min(num_skipped + shared + (shared < len(prefix)), len(ids))))
        return [(found[2 * n][0], found[2 * n + 1][1]) if a < b else (0, 0) for n, (a, b) in enumerate(spans)]

    def _fresh_starts(self, text: str, ids: np.ndarray, edges: list[int]) -> list[tuple[int, int]]:
        """For each edge, the last added token before it, as its place in `text` and in `ids`.

        Tokenizing starts afresh at such a token, so a prefix need not reach further back.
        """
        present = {token: index for token, index in self.specials.items() if token in text}
        pattern = "|".join(map(re.escape, sorted(present, key=len, reverse=True)))
        matches = list(re.finditer(pattern, text)) if present else []
        places = np.flatnonzero(np.isin(ids, list(present.values()))).tolist()
        alone = [each.tolist() for each in self.encode(list(present))]
        is_plain = alone == [[index] for index in present.values()]
        if not is_plain or [present[match[0]] for match in matches] != ids[places].tolist():
            return [(0, 0)] * len(edges)
        starts = [(0, 0), *((match.start(), place) for match, place in zip(matches, places, strict=True))]
        ends = [match.end() for match in matches]
        return [starts[bisect_right(ends, at)] for at in edges]


class ByteTokenizer(Tokenizer):
    dtype = "u1"

    def __init__(self, files: TokenizerFiles) -> None:
        super().__init__(files)
        self.pieces = [bytes([value]) for value in range(256)]

    def encode(self, texts: list[str]) -> Iterator[np.ndarray]:
        return (np.frombuffer(text.encode(), np.uint8) for text in texts)


class JsonTokenizer(Tokenizer):
    def __init__(self, files: TokenizerFiles) -> None:
        import tokenizers

        super().__init__(files)
        spec, settings = files.read_json(files.main), files.config()
        try:
            # Settings that were saved for inference would cut documents, pad them or make them random.
            spec.update(truncation=None, padding=None)
            if spec["model"].get("dropout"):
                spec["model"]["dropout"] = None
            spec["added_tokens"] = _all_added_tokens(spec, files)
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
            self._backend = loaded.compile() if hasattr(loaded, "compile") else loaded
            bare, framed = (self._backend.encode("a", add_special_tokens=on).ids for on in (False, True))
        except Exception as error:  # the library raises no narrower type
            raise InputError(f"{files.main} is not a tokenizer ({error}). Check data.tokenizer.") from None
        self._encode = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)
        self._decoder = json.dumps(spec.get("decoder"))
        self._added = {token["content"] for token in spec["added_tokens"]}
        self._vocabulary: dict[str, int] = self._backend.get_vocab()
        self.size = max(self._vocabulary.values()) + 1
        self.dtype = "<u2" if self.size <= 1 << 16 else "<u4"

        named = files.named_tokens()
        self.specials = {
            token: self._vocabulary[token] for token in sorted(self._added) if token in self._vocabulary
        }
        self.added_tokens = [
            token | {"id": self.specials.get(token["content"], token["id"])} for token in spec["added_tokens"]
        ]
        at = framed.index(bare[0]) if bare else len(framed)
        self.opening, self.closing = tuple(framed[:at]), tuple(framed[at + len(bare) :])
        if not self.opening and settings.get("add_bos_token") and "bos_token" in named:
            self.opening = (self._id(named["bos_token"]),)
        if "eos_token" in named:
            self.eos = named["eos_token"]
            self.closing = (self.specials.setdefault(self.eos, self._id(self.eos)),)
        self.closing = self.closing or files.model_end_token()

    def encode(self, texts: list[str]) -> Iterator[np.ndarray]:
        try:
            encodings = self._encode(texts, add_special_tokens=False)
        except Exception as error:
            raise InputError(
                f"{self.files.main} fails on the text ({error}). Check data.tokenizer."
            ) from None
        if encodings and hasattr(encodings[0], "ids_dlpack"):
            return (np.from_dlpack(encoding.ids_dlpack) for encoding in encodings)
        return (np.fromiter(encoding.ids, np.int64, len(encoding)) for encoding in encodings)

    def frame(self, num_texts: int) -> Frame:
        text = self._backend.encode("a", add_special_tokens=False).ids
        framed = self._backend.encode(*["a"] * num_texts, add_special_tokens=True)
        rest, parts = list(framed.ids), []
        for _ in range(num_texts):
            at = rest.index(text[0]) if text else 0
            parts.append(tuple(rest[:at]))
            rest = rest[at + len(text) :]
        if not parts[0]:  # The opening may come from add_bos_token.
            parts = [part + self.opening for part in parts]
        return Frame(parts[0], parts[1] if num_texts > 1 else (), tuple(rest), any(framed.type_ids))

    @cached_property
    def pieces(self) -> list[bytes]:  # type: ignore[override]
        pieces = [b""] * self.size
        for token, index in self._vocabulary.items():
            if token in self._added:
                pieces[index] = token.encode()
            elif '"ByteLevel"' in self._decoder:
                pieces[index] = token.translate(_BYTE_OF_LETTER).encode("latin-1", "replace")
            elif '"WordPiece"' in self._decoder:
                pieces[index] = (token[2:] if token.startswith("##") else f" {token}").encode()
            elif byte := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
                pieces[index] = bytes.fromhex(byte[1])
            else:
                pieces[index] = (" " * (self._decoder == "null") + token.replace("\u2581", " ")).encode()
        return pieces

    def _id(self, token: str) -> int:
        if token not in self._vocabulary:
            raise InputError(
                f"{self.files.main} lacks the token {token!r} that the files beside it name. "
                "Take them all from one model."
            )
        return self._vocabulary[token]


def load_tokenizer(files: TokenizerFiles) -> Tokenizer:
    return ByteTokenizer(files) if files.main is None else JsonTokenizer(files)


def _all_added_tokens(spec: dict[str, Any], files: TokenizerFiles) -> list[dict]:
    """Some models list tokens only beside `tokenizer.json`, and `transformers` adds them on loading."""
    added, listed = list(spec.get("added_tokens") or []), files.listed_tokens()
    added += [listed[index] | {"id": index} for index in sorted(listed.keys() - {t["id"] for t in added})]
    known = {token["content"] for token in added}
    wanted = [*files.special_tokens(), *files.requested_tokens()]
    if all(token["content"] in known for token in wanted):
        return added
    vocabulary = spec["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram's pairs of token and score
        vocabulary = {token: index for index, (token, _) in enumerate(vocabulary)}
    new_ids = count(max([*vocabulary.values(), *(token["id"] for token in added)]) + 1)
    for token in wanted:
        text = token["content"]
        # A new end token that nobody asked for is a sign of files from two models, and is refused.
        is_stray_end = token["special"] and text == files.named_tokens().get("eos_token")
        if text in known or (is_stray_end and text not in vocabulary):
            continue
        added.append(token | {"id": vocabulary[text] if text in vocabulary else next(new_ids)})
        known.add(text)
    return added


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


# A byte-level vocabulary spells the bytes that do not print as the letters from U+0100 on.
_UNPRINTED = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {0x100 + index: byte for index, byte in enumerate(_UNPRINTED)}
