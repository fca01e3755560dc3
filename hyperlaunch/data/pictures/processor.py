"""The model's own processor, from `transformers`. It decides a picture's size and its tokens."""

import inspect
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.data.cache import digest_of
from hyperlaunch.data.records.fields import BadRecord
from hyperlaunch.data.tokenizer_files import readable_folder
from hyperlaunch.errors import InputError, did_you_mean
from hyperlaunch.hub.downloads import first_line
from hyperlaunch.hub.model_files import CONFIG, read_json

PROCESSOR_CONFIG, IMAGE_CONFIG = "processor_config.json", "preprocessor_config.json"
# Qwen's processors turn these into a `size` as they are built. A call may not name just one of them.
PIXEL_BOUNDS = ("min_pixels", "max_pixels")
_NOT_FOR_USERS = ("return_tensors", "data_format", "input_data_format", "device", "chat_template")

Outputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class ProcessorSpec:
    """All that a worker process needs to know. `args` is `data.processor_args`, as JSON."""

    folder: Path
    args: str = "{}"
    max_pixels: int = DataConfig().max_picture_pixels

    @classmethod
    def of(cls, config: DataConfig, folder: Path) -> "ProcessorSpec":
        return cls(folder, json.dumps(config.processor_args, sort_keys=True), config.max_picture_pixels)

    def settings(self) -> str:
        """A digest of what decides the pixels that the model gets."""
        files = [self.folder / name for name in (PROCESSOR_CONFIG, IMAGE_CONFIG)]
        return digest_of([read_json(file) for file in files if file.exists()], self.args)

    def digest(self) -> str:
        """Also of the libraries, for caches."""
        check_installed()
        return digest_of(self.settings(), version("transformers"), version("pillow"))


class Expansion(NamedTuple):
    """What stands for a picture in the text. The tower gives a vector for each of its `num_features`."""

    text: str
    num_features: int
    num_columns: int  # of the grid of features, for M-RoPE. Else 0.


def check_installed() -> None:
    for module in ("transformers", "PIL"):
        if find_spec(module) is None:
            raise InputError(
                "Pictures need transformers and Pillow. Run: pip install 'hyperlaunch[pictures]'"
            )


@cache
def load_processor(spec: ProcessorSpec) -> "Processor":
    check_installed()
    try:
        with _quietly():
            return Processor(spec)
    except InputError:
        raise
    except ImportError as error:
        lacking = first_line(error).partition(". ")[0]
        raise InputError(f"model.pretrained: its processor lacks a package: {lacking}. Install it.") from None
    except Exception as error:  # the library raises no narrower type
        given = f" with data.processor_args={spec.args}" if spec.args != "{}" else ""
        raise InputError(
            f"model.pretrained: the processor in {spec.folder} fails{given}: {first_line(error)}. Check "
            f"{'that key' if given else f'that the folder has its {IMAGE_CONFIG} and its tokenizer'}."
        ) from None


class Processor:
    def __init__(self, spec: ProcessorSpec) -> None:
        import transformers

        args, folder = json.loads(spec.args), spec.folder
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        own_class = processor_class(folder, config)
        own_names = set(inspect.signature(own_class.__init__).parameters) - {"self", "kwargs"}
        stored = read_json(folder / PROCESSOR_CONFIG) if (folder / PROCESSOR_CONFIG).exists() else {}

        # Pillow resizes alike on every machine, with torchvision or without.
        load_part = transformers.models.auto.image_processing_auto.AutoImageProcessor.from_pretrained
        options: dict[str, Any] = {"backend": "pil", "trust_remote_code": False}
        of_images = set(load_part(folder, **options).valid_kwargs.__annotations__)
        parts: dict[str, Any] = dict.fromkeys(own_class.get_attributes())
        _check_args(args, (of_images | own_names) - {*parts, *_NOT_FOR_USERS})
        self.image_args = {name: value for name, value in args.items() if name in of_images}
        self.own_args = {name: value for name, value in args.items() if name in own_names}
        parts["image_processor"] = load_part(folder, **options, **self.image_args)
        # AutoTokenizer may choose Mistral's own library, which reads no special token from text.
        reader: Any = transformers.AutoTokenizer
        reader = transformers.PreTrainedTokenizerFast if (folder / "tekken.json").exists() else reader
        parts["tokenizer"] = reader.from_pretrained(readable_folder(folder), trust_remote_code=False)

        # Its parts for video and sound stay None. They would need torchvision and more.
        lenient = type(own_class.__name__, (own_class,), {"check_argument_for_proper_class": lambda *_: None})
        settings = {name: value for name, value in stored.items() if name in own_names}
        self._processor = lenient(**(settings | self.own_args | parts))
        self._call_args = {name: x for name, x in self.image_args.items() if name not in PIXEL_BOUNDS}

        self.placeholder = str(self._processor.image_token)
        """What the chat template writes for a picture."""
        self.feature_id: int = config.image_token_id
        """The token whose embedding the tower's features replace."""
        self.feature_token: str = parts["tokenizer"].convert_ids_to_tokens(self.feature_id)
        if not self.feature_token:
            raise InputError(f"{folder / CONFIG}: the tokenizer lacks its image token, {self.feature_id}.")
        self.expansion = lru_cache(maxsize=4096)(self._expansion)
        try:
            self.expansion(224, 224)
        except BadRecord as error:
            raise error.__cause__ or error from None

    def __call__(self, images: Sequence[Any], text: str | None = None) -> Outputs:
        """The model's arguments for one text with these pictures. By default it is their placeholders."""
        text = self.placeholder * len(images) if text is None else text
        try:
            with _quietly():
                outputs = self._processor(
                    images=[list(images)],
                    text=[text],
                    add_special_tokens=False,
                    return_tensors="np",
                    **self._call_args,
                )
        except Exception as error:  # the library raises no narrower type
            sizes = ", ".join(f"{image.width} x {image.height}" for image in images)
            raise BadRecord(
                f"the model's processor fails on a picture of {sizes} pixels: {first_line(error)}. Resize "
                "it, or remove the record."
            ) from error
        return {name: np.asarray(value) for name, value in outputs.items() if value is not None}

    @cached_property
    def shrinks_several(self) -> bool:
        """LLaVA-OneVision gives a picture fewer tokens if its chat has others."""
        from PIL import Image

        ids = self([Image.new("RGB", (224, 224), "grey")] * 2)["input_ids"]
        return bool((ids == self.feature_id).sum() < 2 * self.expansion(224, 224).num_features)

    def with_placeholders(self, ids: list[int], sizes: Sequence[tuple[int, int]]) -> list[int]:
        """The ids with one placeholder for each picture, as a server takes them. It expands them again."""
        tokenizer, count = self._processor.tokenizer, 2 if len(sizes) > 1 and self.shrinks_several else 1
        expansions = [self.expansion(*size, count) for size in sizes]
        first, last = (tokenizer.encode(expansions[i].text, add_special_tokens=False) for i in (0, -1))
        features = np.flatnonzero(np.asarray(ids) == self.feature_id)
        start = features[0] - first.index(self.feature_id)
        end = features[sum(x.num_features for x in expansions) - 1] + 1 + last[::-1].index(self.feature_id)
        # By way of the text, since the newlines around a picture may share a token with those beside them.
        while start and tokenizer.decode(ids[start - 1 : start + 1]).isspace():
            start -= 1
        while end < len(ids) and tokenizer.decode(ids[end - 1 : end + 1]).isspace():
            end += 1
        rest = tokenizer.decode(ids[start:end], skip_special_tokens=False, clean_up_tokenization_spaces=False)
        text = ""
        for expansion in expansions:
            before, _, rest = rest.partition(expansion.text)
            text += before + self.placeholder
        return [*ids[:start], *tokenizer.encode(text + rest, add_special_tokens=False), *ids[end:]]

    def _expansion(self, width: int, height: int, count: int = 1) -> Expansion:
        """For one of `count` pictures in a chat. It follows from the size alone."""
        from PIL import Image

        outputs = self([Image.new("RGB", (width, height), "grey")] * count)
        ids, tokenizer = np.array_split(outputs["input_ids"][0], count)[0], self._processor.tokenizer
        text = tokenizer.decode(ids.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        num_features, num_columns = int((ids == self.feature_id).sum()), 0
        if not num_features:
            raise BadRecord(f"a picture of {width} x {height} pixels gives no token. Make it larger.")
        if "image_grid_thw" in outputs:
            num_columns = int(outputs["image_grid_thw"][0, 2]) // self._processor.image_processor.merge_size
        return Expansion(text, num_features, num_columns)


def processor_class(folder: Path, config: Any) -> Any:
    """The one that the files name, and else the model type's. Pixtral's first release has LLaVA's type."""
    import transformers

    files = [folder / name for name in (PROCESSOR_CONFIG, IMAGE_CONFIG, "tokenizer_config.json")]
    named = next(filter(None, (read_json(x).get("processor_class") for x in files if x.exists())), "")
    is_pixtral = named == "PixtralProcessor" or config.model_type == "mistral3"
    if not is_pixtral or transformers.utils.is_torchvision_available():
        return getattr(transformers, named, None) or transformers.PROCESSOR_MAPPING[type(config)]
    # Pixtral's asks for torchvision only to import one function, which its module for Pillow has too.
    package = "transformers.models.pixtral"
    sys.modules[f"{package}.image_processing_pixtral"] = import_module(
        f"{package}.image_processing_pil_pixtral"
    )
    try:
        return import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[f"{package}.image_processing_pixtral"]


def is_for_each_token(name: str) -> bool:
    """Whether that output of a processor runs along the text."""
    return name in ("input_ids", "attention_mask", "cross_attention_mask", "labels") or "token_type" in name


def _check_args(args: dict[str, Any], known: set[str]) -> None:
    for name in args:
        if name not in known:
            hint = did_you_mean(name, known) or f" It takes {', '.join(sorted(known))}."
            raise InputError(f"data.processor_args.{name} is no argument of this model's processor.{hint}")


@contextmanager
def _quietly() -> Iterator[None]:
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
