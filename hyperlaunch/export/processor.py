"""Put the processor of pictures beside an export, with the settings that the run trained with."""

import shutil
from pathlib import Path

import numpy as np

from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.data.pictures.processor import (
    IMAGE_CONFIG,
    PIXEL_BOUNDS,
    PROCESSOR_CONFIG,
    ProcessorSpec,
    load_processor,
)
from hyperlaunch.export.folder import write_json
from hyperlaunch.hub.model_files import read_json


def write_processor(data: DataConfig, pretrained_dir: Path, folder: Path) -> None:
    """The chat template must be there already."""
    template = folder / "chat_template.jinja"
    for file in pretrained_dir.glob("*processor_config.json"):
        shutil.copyfile(file, folder / file.name)
        if "chat_template" in (fields := read_json(file)) and template.exists():
            write_json(folder / file.name, fields | {"chat_template": template.read_bytes().decode()})
    if data.pictures and data.processor_args:
        _write_args(ProcessorSpec.of(data, pretrained_dir), folder)


def check_processor(data: DataConfig, pretrained_dir: Path, folder: Path) -> str:
    """`folder` has a whole model. Returns a line for the user."""
    from PIL import Image

    sample = Image.linear_gradient("L").resize((900, 300)).convert("RGB")
    specs = ProcessorSpec.of(data, pretrained_dir), ProcessorSpec(folder)
    trained, exported = (load_processor(spec)([sample]) for spec in specs)
    if trained.keys() == exported.keys() and all(np.array_equal(trained[x], exported[x]) for x in trained):
        return "Checked: the processor gives a picture the pixels and tokens that the run did."
    return f"The processor does not read all of its settings from files. Call it with {specs[0].args}."


def _write_args(spec: ProcessorSpec, folder: Path) -> None:
    """The settings for pictures have a file of their own, or since `transformers` 5 a part of the other."""
    processor, own_file, image_file = load_processor(spec), folder / PROCESSOR_CONFIG, folder / IMAGE_CONFIG
    outdated = PIXEL_BOUNDS if "size" in processor.image_args else ()

    def changed(settings: dict) -> dict:
        return {name: x for name, x in settings.items() if name not in outdated} | processor.image_args

    if image_file.exists():
        write_json(image_file, changed(read_json(image_file)))
    settings = (read_json(own_file) if own_file.exists() else {}) | processor.own_args
    if "image_processor" in settings:
        settings["image_processor"] = changed(settings["image_processor"])
    if settings:
        write_json(own_file, settings)
