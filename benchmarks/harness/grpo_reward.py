"""The reward of the race in GRPO. It differs within every group, so that no trainer can skip one."""

import zlib
from typing import Any


def checksum(completions: list[str], **_: Any) -> list[float]:
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]
