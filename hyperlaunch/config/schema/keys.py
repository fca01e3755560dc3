"""How a section of the schema declares its keys."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from difflib import get_close_matches
from enum import StrEnum, auto
from functools import cache
from typing import Any, ClassVar, Self, cast, get_type_hints

from hyperlaunch.config.other_tools import suggestion
from hyperlaunch.config.values import coerce, shown
from hyperlaunch.errors import InputError, did_you_mean
from hyperlaunch.machine.folders import refuse_url
from hyperlaunch.machine.urls import Url, is_url


class OnResume(StrEnum):
    """What a resume does when a key differs from its checkpoint's."""

    ACCEPT = auto()  # It does not change what is computed, or the data's fingerprint speaks for it.
    MENTION = auto()  # It decides which checkpoints stay or where the run ends, and leaves the steps alone.
    REPORT = auto()  # It tunes the training.
    REFUSE = auto()  # It changes what is trained, and needs checkpoint.allow_changes.


def key(
    default: Any,
    help: str,
    *,
    choices: Sequence[str] = (),
    minimum: float | None = None,
    maximum: float | None = None,
    above: float | None = None,
    path: bool = False,
    or_name: bool | Callable[[str], bool] = False,
    or_url: bool = False,
    name: str | None = None,
    on_resume: OnResume | None = None,
) -> Any:
    """Declare a key.

    `path` marks a file or folder, and `or_name` one that may also be a name, such as a hub id. Where
    most values are paths, `or_name` is a function that says whether a value has the form of a name.
    `or_url` marks a path that may also be a URL.
    `name` is the key's spelling where Python forbids that. `on_resume` defaults to the section's.
    """
    metadata = {
        "help": help,
        "choices": tuple(choices),
        "minimum": minimum,
        "maximum": maximum,
        "above": above,
        "path": path or or_url or bool(or_name),
        "or_name": or_name,
        "or_url": or_url,
        "name": name,
        "on_resume": on_resume,
    }
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Key:
    """A declared key under its full name, such as `checkpoint.async`."""

    name: str
    attribute: str
    kind: Any
    default: Any
    help: str = ""
    choices: tuple[str, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    path: bool = False
    or_name: bool | Callable[[str], bool] = False
    or_url: bool = False
    on_resume: OnResume = OnResume.ACCEPT

    def convert(self, value: Any) -> Any:
        """`value` in this key's type, or an error if it breaks the key's rules."""
        if value is None and self.default == "":
            return ""
        value = coerce(value, self.kind, self.name)
        for item in value if isinstance(value, tuple) else () if value is None else (value,):
            if self.or_url and is_url(item):
                Url.parse(item, f"{self.name}=")
            elif self.path:
                refuse_url(f"{self.name}=", item, or_hub_id=bool(self.or_name))
            if fault := self._fault_of(item):
                raise InputError(f"{self.name}={shown(item)} {fault}")
        return value

    def _fault_of(self, item: Any) -> str | None:
        if self.choices and item not in self.choices:
            return f"is not one of {', '.join(self.choices)}.{did_you_mean(str(item).lower(), self.choices)}"
        if self.minimum is not None and item < self.minimum:
            return f"is too small. Use {self.minimum} or more."
        if self.maximum is not None and item > self.maximum:
            return f"is too large. Use {self.maximum} or less."
        if self.above is not None and item <= self.above:
            return f"is too small. Use more than {self.above}."
        return None


@dataclass(frozen=True)
class Section:
    """A group of keys. It converts what it is given, dicts for sections too, and refuses bad values."""

    prefix: ClassVar[str] = ""
    on_resume: ClassVar[OnResume] = OnResume.ACCEPT

    def __post_init__(self) -> None:
        for declared in keys_of(type(self)).values():
            object.__setattr__(self, declared.attribute, declared.convert(getattr(self, declared.attribute)))
        self.check()

    def check(self) -> None:
        """Refuse combinations of this section's keys that cannot work."""

    def refuse_unused(self, names: Iterable[str], because: str, fix: str = "Remove it") -> None:
        """Keys that would be ignored under the setting `because` must keep their defaults."""
        for declared in map(keys_of(type(self)).__getitem__, names):
            if getattr(self, declared.attribute) != declared.default:
                raise InputError(f"{declared.name} has no effect with {because}. {fix}.")

    @classmethod
    def from_plain(cls, given: Any) -> Self:
        """The section from a mapping that spells the keys as a recipe does."""
        keys = keys_of(cls)
        if not isinstance(given, Mapping):
            raise InputError(f"{cls.prefix}={shown(given)} needs a mapping with the keys {', '.join(keys)}.")
        for name in given:
            if name not in keys:
                raise unknown_key(_full_name(cls, name), [declared.name for declared in keys.values()])
        return cls(**{keys[name].attribute: value for name, value in given.items()})


def keys_of(section: type[Section]) -> Mapping[str, Key]:
    """The keys of a section, by their spelling inside it."""
    return _keys_of(cast(Any, section))


@cache
def _keys_of(section: Any) -> dict[str, Key]:
    kinds, keys = get_type_hints(section), {}
    for declared in fields(section):
        rules = dict(declared.metadata)
        name = rules.pop("name", None) or declared.name
        rules["on_resume"] = rules.get("on_resume") or section.on_resume
        default = declared.default if declared.default_factory is MISSING else declared.default_factory()
        keys[name] = Key(_full_name(section, name), declared.name, kinds[declared.name], default, **rules)
    return keys


def plain(value: Any) -> Any:
    """A section or a value as the dicts, lists and scalars that JSON and YAML can hold."""
    if isinstance(value, Section):
        return {name: plain(getattr(value, k.attribute)) for name, k in keys_of(type(value)).items()}
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, str) else value


def unknown_key(name: str, known: Iterable[str]) -> InputError:
    """The error for a mistyped key, a right one under the wrong section, or another tool's name for one."""
    names, last = list(known), name.rpartition(".")[2]
    namesakes = [other for other in names if other.rpartition(".")[2] == last]
    namesakes = get_close_matches(name, namesakes, n=1, cutoff=0.8) or namesakes
    hint = f" Did you mean {' or '.join(namesakes)}?" if namesakes else did_you_mean(name.lower(), names)
    hint = suggestion(name) or hint
    return InputError(f"unknown key {shown(name)}.{hint or ' `hyperlaunch keys` lists the keys.'}")


def _full_name(section: type[Section], name: str) -> str:
    return f"{section.prefix}.{name}" if section.prefix else str(name)
