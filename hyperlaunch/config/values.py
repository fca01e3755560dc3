"""Turn what a user wrote into a value of the key's type.

Text is read by the type that the key declares, never by its look: `off` is false for a switch and
text for a name, `010` is ten, and `2e-5` is a number. Files, the command line and Python all agree.
"""

import math
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from hyperlaunch.errors import InputError

SwitchOrAuto = bool | Literal["auto"]
NULLS = ("", "~", "null", "Null", "NULL")
SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_WANTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number, such as 0.5 or 2e-5",
    str: "text",
}


class Bare(str):
    """Text that stood without quotes. Only where a key declares no type does its look decide."""


def guess(text: str) -> bool | int | float | str:
    """The value of bare text under a key that takes anything."""
    number = _number(text)
    if number is None:
        return SWITCHES.get(text.lower(), str(text))
    return float(number) if set(text) & set(".eE") else int(number)


def without_none(kind: Any) -> Any:
    """`X` for `X | None`, `bool` for `SwitchOrAuto`, and any other type as it is."""
    if kind == SwitchOrAuto:
        return bool
    if get_origin(kind) in (Union, UnionType):
        (kind,) = (member for member in get_args(kind) if member is not NoneType)
    return kind


def shown(value: Any) -> str:
    """A value as it would be typed on the command line, cut to fit in a message."""
    if isinstance(value, Mapping):
        text = "{" + ", ".join(f"{name}: {shown(item)}" for name, item in value.items()) + "}"
    elif isinstance(value, list | tuple):
        text = "[" + ", ".join(map(shown, value)) + "]"
    elif value is None or isinstance(value, bool):
        text = "null" if value is None else str(value).lower()
    else:
        text = str(value) if str(value).isprintable() else ascii(str(value))
    return text if len(text) <= 200 else text[:200] + "..."


def coerce(value: Any, kind: Any, name: str) -> Any:
    """`value` as a `kind`, or an error about the key `name`."""
    if kind == SwitchOrAuto:
        return _switch_or_auto(value, name)
    inner = without_none(kind)
    if inner is not kind and (value is None or (inner is not str and value in ("None", "none"))):
        return None
    container = get_origin(inner)
    if inner is Any:
        return _anything(value, name)
    if container is tuple:
        items = () if value is None else value if isinstance(value, list | tuple | range) else (value,)
        return tuple(coerce(item, get_args(inner)[0], name) for item in items)
    if container is dict:
        if value is not None and not isinstance(value, Mapping):
            raise InputError(f"{name}={shown(value)} is not a mapping. Write it as {{name: value}}.")
        return {
            coerce(entry, str, name): coerce(item, get_args(inner)[1], f"{name}.{shown(entry)}")
            for entry, item in (value or {}).items()
        }
    if inner not in _WANTED:
        return value if isinstance(value, inner) else inner.from_plain(value)
    result = _scalar(value, inner)
    if result is None:
        wanted = _WANTED[inner] + (", or null" if inner is not kind else "")
        raise _wrong_type(value, name, wanted)
    return result


def _switch_or_auto(value: Any, name: str) -> SwitchOrAuto:
    if str(value).strip().lower() == "auto":
        return "auto"
    if (switch := _scalar(value, bool)) is None:
        raise _wrong_type(value, name, "true, false or auto")
    return bool(switch)


def _wrong_type(value: Any, name: str, wanted: str) -> InputError:
    hint = " To sweep over values, add -m." if isinstance(value, str) and set(value) & set(",(") else ""
    return InputError(f"{name}={shown(value)} has the wrong type. Use {wanted}.{hint}")


def _anything(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        return coerce(value, dict[str, Any], name)
    if isinstance(value, list | tuple):
        return [_anything(item, name) for item in value]
    return guess(value) if isinstance(value, Bare) else value


def _scalar(value: Any, kind: type) -> Any:
    if kind is bool:
        return {**SWITCHES, "1": True, "0": False}.get(str(value).strip().lower())
    if isinstance(value, bool):
        return None
    if kind is str:
        return str(value) if isinstance(value, str | Real | os.PathLike) and "\0" not in str(value) else None
    if isinstance(value, Real):
        value = str(int(value)) if isinstance(value, Integral) else repr(float(value))
    number = _number(value.strip()) if isinstance(value, str) else None
    if number is None:
        return None
    if kind is float:
        return float(number)
    return int(number) if abs(number) < 2**63 and number == int(number) else None


def _number(text: str) -> Decimal | None:
    if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        return None
    return Decimal(text)
