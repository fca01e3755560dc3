"""Write the config.json and generation_config.json of an exported model."""

import shutil
from pathlib import Path
from typing import Any

import torch

from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.export.folder import write_json
from hyperlaunch.export.tokenizer import stop_tokens
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.hub.files import CONFIG, read_json
from hyperlaunch.models.multimodal import is_multimodal


def write_configs(
    data: DataConfig, model: BuiltModel, token_ids: dict[str, Any], dtype: torch.dtype, folder: Path
) -> None:
    """`token_ids` are the fields that the run's own tokenizer replaces."""
    if model.hub_config is None:
        return
    name, stops = str(dtype).removeprefix("torch."), stop_tokens(data, model.pretrained_dir)
    # transformers 5 reads `dtype`; earlier releases, and most servers, read `torch_dtype`.
    configs = {CONFIG: model.hub_config | {"dtype": name, "torch_dtype": name}}
    if model.pretrained_dir and (generation := model.pretrained_dir / "generation_config.json").is_file():
        configs[generation.name] = read_json(generation)
    for file, config in configs.items():
        write_json(folder / file, _stopping_at(stops, config | token_ids))
    if model.pretrained_dir and is_multimodal(model.hub_config):
        for processor in model.pretrained_dir.glob("*processor_config.json"):
            shutil.copyfile(processor, folder / processor.name)


def _stopping_at(tokens: list[int], config: dict[str, Any]) -> dict[str, Any]:
    ends = config.get("eos_token_id")
    ends = [ends] if isinstance(ends, int) else ends or []
    missing = [token for token in tokens if token not in ends]
    return config | {"eos_token_id": [*ends, *missing]} if missing else config
