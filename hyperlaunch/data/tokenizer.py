"""Text to tokens: as bytes, or through a Hugging Face `tokenizer.json`."""

import json
import re
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hyperlaunch.data.chat import BadRecord, ChatTemplate, Span
from hyperlaunch.data.tokenizer_files import TokenizerFiles
from hyperlaunch.errors import InputError


class Tokenizer(ABC):
    """`opening` and `closing` are the tokens around a document that no chat template frames."""

    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()
    specials: Sequence[str] = ()
    dtype: str
    pieces: list[bytes]
    """The bytes that each token stands for."""

    def __init__(self, files: TokenizerFiles) -> None:
        self.files = files

    @abstractmethod
    def encode(self, texts: list[str]) -> Iterator[np.ndarray]:
        """Does the work at once, on all cores and without the GIL. Only the conversion to arrays is lazy."""

    @cached_property
    def chat(self) -> ChatTemplate:
        source, origin = self.files.chat_template()
        try:
            return ChatTemplate(source, origin, self.files.named_tokens(), self.specials)
        except BadRecord as error:
            reason = str(error).partition(" Fix the record")[0]
            raise InputError(
                f"{origin}: given one question and its answer, {reason} Name another in data.chat_template."
            ) from None

    def end_of_turn(self) -> int | None:
        """The special token with which the chat template ends an answer."""
        return None

    @cached_property
    def adds_space(self) -> bool:
        """Whether every text gets a space in front, even one that has it, as with Llama 2."""
        whole, first, second = self.encode(["a b", "a", " b"])
        return len(whole) < len(first) + len(second)

    @cached_property
    def _spelling(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.pieces, object), np.array([len(piece) for piece in self.pieces])

    def locate(self, text: str, ids: np.ndarray, spans: Sequence[Span]) -> list[Span]:
        """For each span of characters, the tokens that overlap it. `tokenizers` 1.0 gives no offsets."""
        pieces, widths = self._spelling
        spelled, raw = b"".join(pieces[ids].tolist()), text.encode()
        if spelled in (raw, b" " + raw):
            ends = widths[ids].cumsum().data
            shift = len(spelled) - len(raw)
            edges = [[shift + len(text[:at].encode()) for at in span] for span in spans]
            return [(bisect_right(ends, a), bisect_left(ends, b) + 1) if a < b else (0, 0) for a, b in edges]
        # The tokenizer rewrites text, so ask it how far the tokens of each prefix agree with the whole's.
        prefixes = self.encode([text[:at] for span in spans for at in span])
        located = []
        for (a, b), before, through in zip(spans, prefixes, prefixes, strict=True):
            shared = _shared_length(through, ids)
            stop = min(shared + (shared < len(through)), len(ids))
            located.append((_shared_length(before, ids), stop) if a < b else (0, 0))
        return located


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
            spec["added_tokens"] = _all_added_tokens(spec.get("added_tokens") or [], settings)
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
            self._backend = loaded.compile() if hasattr(loaded, "compile") else loaded
            bare, framed = (self._backend.encode("a", add_special_tokens=on).ids for on in (False, True))
        except Exception as error:  # the library raises no narrower type
            raise InputError(f"{files.main} is not a tokenizer ({error}). Check data.tokenizer.") from None
        self._encode = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)
        self._decoder = json.dumps(spec.get("decoder"))
        self._added = {token["content"] for token in spec["added_tokens"]}
        self._vocabulary: dict[str, int] = self._backend.get_vocab()
        self.dtype = "<u2" if max(self._vocabulary.values()) < 1 << 16 else "<u4"

        named = files.named_tokens()
        self.specials = [*self._added, named.get("eos_token", "")]
        at = framed.index(bare[0]) if bare else len(framed)
        self.opening, self.closing = tuple(framed[:at]), tuple(framed[at + len(bare) :])
        if not self.opening and settings.get("add_bos_token") and "bos_token" in named:
            self.opening = (self._id(named["bos_token"]),)
        if "eos_token" in named:
            self.closing = (self._id(named["eos_token"]),)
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

    @cached_property
    def pieces(self) -> list[bytes]:  # type: ignore[override]
        pieces = [b""] * (max(self._vocabulary.values()) + 1)
        for token, index in self._vocabulary.items():
            if token in self._added:
                pieces[index] = token.encode()
            elif '"ByteLevel"' in self._decoder:
                pieces[index] = token.translate(_BYTE_OF_LETTER).encode("latin-1", "replace")
            elif byte := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
                pieces[index] = bytes.fromhex(byte[1])
            else:
                pieces[index] = (" " * (self._decoder == "null") + token.replace("\u2581", " ")).encode()
        return pieces

    def end_of_turn(self) -> int | None:
        return self._id(self.chat.end_of_turn) if self.chat.end_of_turn else None

    def _id(self, token: str) -> int:
        if token not in self._vocabulary:
            raise InputError(
                f"{self.files.main} lacks the token {token!r} that the files beside it name. "
                "Take them all from one model."
            )
        return self._vocabulary[token]


def load_tokenizer(files: TokenizerFiles) -> Tokenizer:
    return ByteTokenizer(files) if files.main is None else JsonTokenizer(files)


def _all_added_tokens(added: list[dict], settings: dict[str, Any]) -> list[dict]:
    """Some models list tokens in `tokenizer_config.json` alone, and `transformers` adds them on loading."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    listed = {int(index): token for index, token in (settings.get("added_tokens_decoder") or {}).items()}
    missing = sorted(listed.keys() - {token["id"] for token in added})
    return added + [flags | listed[index] | {"id": index} for index in missing]


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


# A byte-level vocabulary spells the bytes that do not print as the letters from U+0100 on.
_UNPRINTED = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {0x100 + index: byte for index, byte in enumerate(_UNPRINTED)}
