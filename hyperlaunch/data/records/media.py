"""Where a record holds pictures, sound or video. None may go unnoticed."""

import mimetypes
import re
from typing import Any

PICTURE_FIELDS = (
    *("image", "images", "img", "picture", "pictures", "photo", "photos"),
    *("image_path", "image_paths", "image_file", "image_url", "image_urls", "image_1"),
)
MEDIA_FIELDS = (
    *(*PICTURE_FIELDS, "pixel_values"),
    *("video", "videos", "video_path", "video_url", "audio", "audios", "audio_path", "audio_url"),
)
PICTURE_NAME = re.compile(
    r"(.*_)?(image|img|picture|photo|screenshot)s?(_?(\d+|paths?|files?|(file)?names?|bytes|data|base64|b64))?"
    r"|(.*_)?file_names?|jpe?g|png|webp",
    re.IGNORECASE,
)
"""A field of such a name may hold pictures, and its value tells. `file_name` is that of an image folder."""
PICTURE_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic")
BASE64_PICTURE = re.compile(r"(/9j/|iVBOR|UklGR|R0lGOD|Qk|SUkq|TU0A|AAAA)[\w+/=\s-]{40,}", re.ASCII)
FILE_FIELDS = {"bytes", "path"}
"""How `datasets` stores a picture or a sound, whatever its column is called."""

_PART_TYPES = (*MEDIA_FIELDS, "input_image", "input_audio", "input_video")


def is_media_field(name: str, value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict) and first.keys() <= FILE_FIELDS:
        kind = mimetypes.guess_type(str(first.get("path")))[0] or ""
        if isinstance(first.get("bytes"), bytes) or kind.startswith(("image/", "audio/", "video/")):
            return True
    return name.lower() in MEDIA_FIELDS and bool(value) and not isinstance(value, int | float)


def is_media_part(part: Any) -> bool:
    """Qwen's parts have no type: they are {"image": ...} or {"text": ...}."""
    if not isinstance(part, dict):
        return False
    if part.get("type") is None:
        return len(part) == 1 and is_media_field(*next(iter(part.items())))
    return part["type"] in _PART_TYPES


def kind_of(name: str) -> str:
    """What a field or a part of this name holds, for a message."""
    return next((kind for kind in ("video", "audio") if kind in name.lower()), "media")
