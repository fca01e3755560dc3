"""How the model under a head reads a text. It follows `transformers`, so that the export scores alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyperlaunch.data.tokenizer import Tokenizer
from hyperlaunch.errors import InputError
from hyperlaunch.hub.model_files import CONFIG, read_json

_WITH_TOKEN_TYPES = ("albert", "bert", "deberta-v2", "electra")
_COUNT_FROM_PADDING = ("camembert", "mpnet", "roberta", "xlm-roberta")
ENCODERS = tuple(sorted(("distilbert", "modernbert", *_WITH_TOKEN_TYPES, *_COUNT_FROM_PADDING)))


@dataclass(frozen=True)
class Backbone:
    """An encoder's score is read at its first token, and a decoder's at the last that is not padding."""

    is_encoder: bool = False
    first_position: int = 0
    most_tokens: int | None = None  # in one text
    has_token_types: bool = False  # which tell the second text of a pair from the first
    padding: int | None = None  # as the config names it
    has_head: bool = False
    labels: tuple[str, ...] = ()  # of that head, if it names them

    @classmethod
    def in_folder(cls, pretrained_dir: Path | None) -> "Backbone":
        return cls() if pretrained_dir is None else cls.of(read_json(pretrained_dir / CONFIG))

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Backbone":
        """From the fields of a config.json."""
        family, padding = config.get("model_type"), (config.get("text_config") or config).get("pad_token_id")
        has_head = any("ForSequenceClassification" in name for name in config.get("architectures") or ())
        named = config.get("id2label") or {}
        labels = tuple(str(named.get(str(number), "LABEL_")) for number in range(len(named)))
        if not has_head or any(name.startswith("LABEL_") for name in labels):
            labels = ()
        if family not in ENCODERS:
            return cls(padding=padding, has_head=has_head, labels=labels)
        first = (1 if padding is None else padding) + 1 if family in _COUNT_FROM_PADDING else 0
        most = config.get("max_position_embeddings", 512) - first
        has_types = family in _WITH_TOKEN_TYPES and config.get("type_vocab_size", 0) > 1
        return cls(True, first, most, has_types, padding, has_head, labels)

    def pad_token(self, tokenizer: Tokenizer) -> int:
        """A head that has been trained keeps its own, since that decides where the score is read."""
        if tokenizer.files.main is None:
            return 0  # No text has that byte.
        of_model = self.padding if self.padding in tokenizer.specials.values() else None
        of_tokenizer = tokenizer.specials.get(tokenizer.files.named_tokens().get("pad_token", ""))
        choices = (of_model, of_tokenizer) if self.has_head else (of_tokenizer, of_model)
        for token in (*choices, *tokenizer.closing[-1:]):
            if token is not None:
                return token
        raise InputError(
            f"{tokenizer.files.main} has no token to pad with, which a model with a head needs to score "
            "batches. Set pad_token in a tokenizer_config.json beside it."
        )
