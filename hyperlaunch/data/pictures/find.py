"""Whether a run trains on pictures. Its model depends on that, so it is settled before all else."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from hyperlaunch.config.schema.data import DataConfig, FieldsConfig
from hyperlaunch.config.schema.keys import plain
from hyperlaunch.data.cache import cached, stamp
from hyperlaunch.data.records.fields import FieldNames
from hyperlaunch.data.records.media import MEDIA_FIELDS
from hyperlaunch.data.records.pictures import PLACEHOLDER, holds_picture, picture_fields
from hyperlaunch.data.sources.files import Source
from hyperlaunch.data.sources.formats import RECORDS, naming_urls
from hyperlaunch.data.sources.records import read_records
from hyperlaunch.hub.model_files import CONFIG, read_json

_AS_A_TOKEN = re.compile(rb'"content":\s*"<image>"')


def has_tower(pretrained_dir: Path | None) -> bool:
    """Whether the folder holds a model that takes pictures."""
    if pretrained_dir is None or not (pretrained_dir / CONFIG).is_file():
        return False
    return bool(read_json(pretrained_dir / CONFIG).get("vision_config"))


@naming_urls()
def has_pictures(config: DataConfig, sources: Iterable[Source], pretrained_dir: Path | None) -> bool:
    """It reads up to the first picture, and keeps the answer for each file.

    An `<image>` without its picture counts too, and is refused later, unless it may well be mere text.
    """
    tokenizers = pretrained_dir.glob("tokenizer.json") if pretrained_dir else ()
    is_token = any(_AS_A_TOKEN.search(file.read_bytes()) for file in tokenizers)
    files = (file for source in sources for file in source.fetched().of_format(*RECORDS))
    for file in files:
        key = [stamp([file.absolute()]), plain(config.fields), is_token]
        if cached("has_pictures", key, partial(_look, file, config.fields, is_token))[1]["found"]:
            return True
    return False


def _look(file: Path, fields: FieldsConfig, is_token: bool, _folder: Path) -> dict[str, Any]:
    chats = [*FieldNames(fields).all, "prompt", fields.chosen, fields.rejected]
    for _, record in read_records(file, [*chats, *fields.images, *MEDIA_FIELDS], lambda count: None):
        if not isinstance(record, dict):
            continue
        if picture_fields(record, fields) or any(holds_picture(record.get(name)) for name in chats):
            return {"found": True}
        is_mark = is_token or not record.keys().isdisjoint(("image", "images"))
        if is_mark and any(PLACEHOLDER in str(record.get(name)) for name in chats):
            return {"found": True}
    return {"found": False}
