"""Text from data or from a model, made safe to print."""

import unicodedata

_HIDDEN = ("Cc", "Cf", "Cs", "Zl", "Zp")


def printable(text: str, encoding: str = "utf-8") -> str:
    """Control and format characters could drive the terminal or reorder the line, so they are spelled out."""
    text = "".join(ascii(c)[1:-1] if c != "\n" and unicodedata.category(c) in _HIDDEN else c for c in text)
    return text.encode(encoding, "backslashreplace").decode(encoding)
