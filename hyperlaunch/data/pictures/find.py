"""Whether a run trains on pictures. Its model depends on that, so it is settled before all else."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from hyperlaunch.config.schema.data import DataConfig, FieldsConfig
from hyperlaunch.config.schema.keys import plain
from hyperlaunch.data.cache import cached, stamp
from hyperlaunch.data.records.fields import FieldNames
from hyperlaunch.data.records.media import MEDIA_FIELDS
from hyperlaunch.data.records.pictures import holds_picture, picture_fields
from hyperlaunch.data.sources.files import Source
from hyperlaunch.data.sources.formats import RECORDS
from hyperlaunch.data.sources.records import read_records
from hyperlaunch.hub.model_files import CONFIG, read_json


def has_tower(pretrained_dir: Path | None) -> bool:
    """Whether the folder holds a model that takes pictures."""
    if pretrained_dir is None or not (pretrained_dir / CONFIG).is_file():
        return False
    return bool(read_json(pretrained_dir / CONFIG).get("vision_config"))


def has_pictures(config: DataConfig, sources: Iterable[Source]) -> bool:
    """It reads up to the first picture, and keeps the answer for each file."""
    files = (file for source in sources for file in source.fetched().of_format(*RECORDS))
    for file in files:
        key = [stamp([file.absolute()]), plain(config.fields)]
        if cached("has pictures", key, partial(_look, file, config.fields))[1]["found"]:
            return True
    return False


def _look(file: Path, fields: FieldsConfig, _folder: Path) -> dict[str, Any]:
    chats = [*FieldNames(fields).all, "prompt", fields.chosen, fields.rejected]
    for _, record in read_records(file, [*chats, *fields.images, *MEDIA_FIELDS], lambda count: None):
        if not isinstance(record, dict):
            continue
        if picture_fields(record, fields) or any(holds_picture(record.get(name)) for name in chats):
            return {"found": True}
    return {"found": False}
