"""Where two renderings of the same files first differ, for a person to read."""

from itertools import groupby

import numpy as np

from hyperlaunch.data.corpus.prepare import Corpus
from hyperlaunch.data.tokenizer import Tokenizer

_BLOCK_TOKENS = 1 << 22
_SHOWN_TOKENS = 24


def describe_difference(old: Corpus, old_tokenizer: Tokenizer, new: Corpus, new_tokenizer: Tokenizer) -> str:
    at = min(_first_difference(old.open(name), new.open(name)) for name in ("tokens", "ignored"))
    # A token that is gone belonged to the document before it.
    document = min(corpus.document_at(min(at, corpus.num_tokens - 1)) for corpus in (old, new))
    before, after = _excerpt(old, old_tokenizer, document, at), _excerpt(new, new_tokenizer, document, at)
    return (
        "Changed since the checkpoint: this version corrects the rendering of the training data, which had "
        f"{old.num_tokens:,} tokens and has {new.num_tokens:,}. The first change is at "
        f"{new.place(document)}, where {before} is now {after} "
        "(the loss counts what is between {{ and }})."
    )


def _first_difference(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    for start in range(0, length, _BLOCK_TOKENS):
        block = slice(start, min(start + _BLOCK_TOKENS, length))
        if len(differences := np.flatnonzero(first[block] != second[block])):
            return start + int(differences[0])
    return length


def _excerpt(corpus: Corpus, tokenizer: Tokenizer, document: int, at: int) -> str:
    found = corpus.open("documents")[document]
    start, end = int(found["start"]), int(found["start"] + found["length"])
    shown = slice(max(start, at - _SHOWN_TOKENS), min(end, at + _SHOWN_TOKENS))
    pairs = zip(corpus.open("ignored")[shown].tolist(), corpus.open("tokens")[shown].tolist(), strict=True)
    text = b""
    for ignored, group in groupby(pairs, key=lambda pair: pair[0]):
        spelled = b"".join(tokenizer.pieces[token] for _, token in group if token < tokenizer.size)
        text += spelled if ignored else b"{{%s}}" % spelled
    return repr(text.decode(errors="replace"))
