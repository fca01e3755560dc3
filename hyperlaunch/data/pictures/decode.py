"""From the ways in which a record names a picture to its bytes, and from those to RGB pixels."""

import base64
import binascii
import hashlib
import io
import os
import re
import string
import urllib.parse
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hyperlaunch.data.records.fields import BadRecord, shown
from hyperlaunch.data.records.media import BASE64_PICTURE
from hyperlaunch.data.sources.formats import with_urls
from hyperlaunch.machine.urls import is_url

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_BYTES = 256 * 2**20
_TIMEOUT_S = 30
# Pillow also reads formats such as EPS, for which it starts other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")


class Url(str):
    """A picture on a web server."""


Source = Path | bytes | Url


def source_of(given: Any, folder: Path) -> Source:
    """`given` is what a record holds. A relative path starts from `folder`."""
    if isinstance(given, dict):  # as `datasets` stores a picture, and as OpenAI and Anthropic take one
        if isinstance(content := given.get("bytes") or given.get("data") or given.get("base64"), str):
            return _from_base64(content.rpartition(",")[2])
        given = content or given.get("path") or given.get("url") or given
    if isinstance(given, bytes):
        return given
    if not isinstance(given, str) or not (text := given.strip()) or "\0" in text:
        raise BadRecord(f"{shown(given)} is no picture. Give a path, bytes, base64 or a data URL.")
    if text.startswith("data:"):
        return _from_base64(text.partition(",")[2])
    if text.lower().startswith(("http://", "https://")):
        return Url(text)
    if text.startswith("file://"):
        text = urllib.parse.unquote(text.removeprefix("file://"))
    elif scheme := re.match(r"\w+://", text):
        raise BadRecord(f"pictures are not read from {scheme[0]}. Download them, and give their paths.")
    elif BASE64_PICTURE.fullmatch(text) and not os.path.exists(folder / text):
        return _from_base64(text)
    if is_url(with_urls(f"{folder}/")) and not os.path.isabs(os.path.expanduser(text)):
        raise BadRecord(
            f"the picture {shown(text)} is named relative to a file at a URL, and pictures are not read from "
            "there. Put their bytes into the records, as Parquet files do, or download the folder."
        )
    file = folder / os.path.expanduser(text)
    if "\\" in text and not os.path.exists(file):  # The data was written on Windows.
        return folder / text.replace("\\", "/")
    return file


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.replace("-", "+").replace("_", "/") + "==")
    except (binascii.Error, ValueError) as error:
        raise BadRecord(f"a picture is not valid base64 ({error}). Encode it again.") from None


def name_of(source: Source) -> str:
    """For a message. A URL's query and its user may be secrets."""
    if isinstance(source, Url):
        return "the picture " + re.sub(r"(?<=//)[^/]*@|\?.*", "", source)
    return "a picture" if isinstance(source, bytes) else f"the picture {str(source)[:300]}"


def read_bytes(source: Source) -> bytes:
    try:
        if isinstance(source, Url):
            content = _download(source)
        elif isinstance(source, Path):
            if source.exists() and not source.is_file():
                raise OSError("it is no file")
            with source.open("rb") as file:
                content = file.read(min(os.fstat(file.fileno()).st_size, MOST_BYTES + 1))
        else:
            content = source
    except FileNotFoundError:
        raise BadRecord(
            f"{name_of(source)} does not exist. Give a path relative to the data file, or a whole one."
        ) from None
    except Exception as error:  # urllib passes on the errors of http, ssl and socket
        reason = getattr(error, "strerror", None) or error
        raise BadRecord(
            f"{name_of(source)} cannot be read: {reason}. Check it, or remove the record."
        ) from None
    if len(content) > MOST_BYTES:
        raise BadRecord(f"{name_of(source)} takes more than {MOST_BYTES >> 20} MiB. Make it smaller.")
    return content


def _download(url: Url) -> bytes:
    from http.client import InvalidURL
    from urllib.request import urlopen

    try:  # A browser, too, encodes spaces and letters beyond ASCII.
        with urlopen(urllib.parse.quote(url, safe=string.punctuation), timeout=_TIMEOUT_S) as response:
            return bytes(response.read(MOST_BYTES + 1))
    except InvalidURL:  # Its text would show a password.
        raise OSError("its URL is broken, or holds a password") from None


def checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def decode(content: bytes, max_pixels: int, name: str = "a picture") -> "Image":
    """Upright and in RGB, as a viewer shows it. Of an animation, the first frame."""
    from PIL import Image, ImageOps

    Image.MAX_IMAGE_PIXELS = None  # `max_pixels` takes its place.
    Image.init()
    try:
        with warnings.catch_warnings(action="ignore"):
            image: Any = Image.open(io.BytesIO(content), formats=[x for x in _FORMATS if x in Image.OPEN])
            if image.width * image.height > max_pixels:  # Only the header has been read so far.
                raise BadRecord(
                    f"{name} has {image.width:,} x {image.height:,} pixels, and data.max_picture_pixels is "
                    f"{max_pixels:,}. Make it smaller, or raise that key."
                )
            image.load()
            with suppress(Exception):  # Pillow turns it, and then fails to write back any faulty tag.
                ImageOps.exif_transpose(image, in_place=True)
            return _in_rgb(image)
    except BadRecord:
        raise
    except Image.UnidentifiedImageError:
        raise BadRecord(
            f"{name} is broken, or in none of the formats {', '.join(_FORMATS)}. Save it again, or remove "
            "the record."
        ) from None
    except Exception as error:  # Pillow's decoders raise no narrower type
        raise BadRecord(f"{name} is broken ({error}). Save it again, or remove the record.") from None


def _in_rgb(image: "Image") -> "Image":
    """Pillow's own conversion would clip 16-bit greys to white, and uncover what is transparent."""
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # Else a processor may turn it once more.
    return image
