"""Write the config.json and generation_config.json of an export, starting from the pretrained model's."""

from pathlib import Path
from typing import Any

import torch

from hyperlaunch.export.folder import write_json
from hyperlaunch.hub.model_files import CONFIG, read_json
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.multimodal import is_multimodal

GENERATION_CONFIG = "generation_config.json"
_DTYPES = ("dtype", "torch_dtype")  # transformers 5 reads the first. Earlier ones and most servers do not.
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def write_configs(
    model: BuiltModel, token_ids: dict[str, Any], stops: list[int], dtype: torch.dtype, folder: Path
) -> None:
    """`token_ids` are the fields that the run's own tokenizer replaces, and `stops` end an answer."""
    if model.hub_config is None:
        return
    name = str(dtype).removeprefix("torch.")
    config = model.hub_config | dict.fromkeys(_DTYPES, name) | token_ids
    if is_multimodal(config):
        text = model.hub_config["text_config"]
        config["text_config"] = text | {field: name for field in _DTYPES if field in text} | token_ids
    write_json(folder / CONFIG, _stopping_at(stops, config, _special_ids(config)))
    if model.pretrained_dir is None or model.labels:
        return
    if (model.pretrained_dir / GENERATION_CONFIG).is_file():
        write_generation_config(model, token_ids, stops, folder)


def write_generation_config(
    model: BuiltModel, token_ids: dict[str, Any], stops: list[int], folder: Path
) -> bool:
    """Returns whether generation stops at other tokens than with the pretrained model."""
    of_model = _special_ids(model.hub_config or {})
    file = model.pretrained_dir and model.pretrained_dir / GENERATION_CONFIG
    before = read_json(file) if file and file.is_file() else of_model
    after = _stopping_at(stops, before | token_ids, of_model)
    write_json(folder / GENERATION_CONFIG, after)
    return after.get("eos_token_id") != before.get("eos_token_id")


def _special_ids(config: dict[str, Any]) -> dict[str, Any]:
    parts = (config.get("text_config") or {}, config)
    return {field: part[field] for part in parts for field in _SPECIAL_IDS if part.get(field) is not None}


def _stopping_at(tokens: list[int], config: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    ends = (defaults | _special_ids(config)).get("eos_token_id", [])
    ends = [ends] if isinstance(ends, int) else ends
    missing = [token for token in tokens if token not in ends]
    is_named = not tokens or "eos_token_id" in _special_ids(config)
    return config if is_named and not missing else config | {"eos_token_id": [*ends, *missing]}
