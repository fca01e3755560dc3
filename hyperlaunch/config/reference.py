"""The schema as the manual's key reference, and as a JSON Schema for editors."""

from typing import Any, get_origin

from hyperlaunch.config.places import choice_files, group_files
from hyperlaunch.config.schema.keys import Key, Section, keys_of, plain
from hyperlaunch.config.schema.table import GROUPS, KEYS, is_section, item_kind
from hyperlaunch.config.schema.training import CallbackConfig
from hyperlaunch.config.settings import VARS
from hyperlaunch.config.values import SwitchOrAuto, shown, without_none

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
_WORDS = {bool: "switch", int: "integer", float: "number", str: "text"}
_DEFERRED = {"type": "string", "pattern": r"\$\{|^\?\?\?$"}


def default_text(key: Key) -> str:
    return shown(None if key.default == "" else plain(key.default))


def type_text(key: Key) -> str:
    """What the key takes, in a few words."""
    if key.kind == SwitchOrAuto:
        return "switch or auto"
    item = item_kind(key.kind)
    word = "path or name" if key.or_name else "path" if key.path else _WORDS.get(item, "value")
    if key.choices:
        return ", ".join(key.choices)
    if container := get_origin(without_none(key.kind)):
        plural = {"text": "text", "path or name": "paths or names"}.get(word, f"{word}s")
        return f"list of {plural}" if container is tuple else "mapping"
    most = "" if key.maximum is None else f", up to {key.maximum}"
    if key.minimum is not None:
        return f"{word}, {key.minimum} or more{most}"
    return (word if key.above is None else f"{word} above {key.above}") + most


def markdown() -> str:
    """The page docs/keys.md."""
    lines = [
        "# Keys",
        "",
        "Made from the schema by `hyperlaunch schema --markdown > docs/keys.md`.",
        "[Recipes](recipes.md) says how to set a key. A list key also takes one item without brackets.",
    ]
    section = None
    for name, key in KEYS.items():
        if section != (section := name.partition(".")[0]):
            lines += ["", f"## {section}", ""]
            if options := group_files(section):
                lines += [f"`{section}=NAME` chooses {', '.join(f'`{o}`' for o in options)} or a file.", ""]
            lines += ["| key | takes | default | meaning |", "|---|---|---|---|"]
        meaning = "".join(f"\\{c}" if c in "|*<" else c for c in key.help).replace("_target_", r"\_target\_")
        lines.append(f"| `{name}` | {type_text(key)} | `{default_text(key)}` | {meaning} |")
    return "\n".join(lines) + "\n"


def json_schema() -> dict[str, Any]:
    """A schema of a recipe, whose keys may be nested or dotted."""
    root = _mapping("")
    root["properties"]["defaults"] = {
        "description": "The recipes that this one extends, and choices such as `model: llama8b`.",
        "type": ["array", "string"],
        "items": {"type": ["string", "object"]},
    }
    root["properties"][VARS] = {"description": "Your own values, for references.", "type": ["object", "null"]}
    root["properties"]["hydra"] = {
        "description": "run.dir and sweep.dir stand for run.dir.",
        "type": "object",
    }
    root["patternProperties"] = {rf"^{VARS}\.": {}, r"^hydra\.(run|sweep)\.dir$": _key(KEYS["run.dir"])}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "hyperlaunch recipe", **root}


def _mapping(prefix: str) -> dict[str, Any]:
    properties: dict[str, Any] = {}
    for name, key in KEYS.items():
        if name.startswith(prefix):
            first, dot, _ = (inner := name.removeprefix(prefix)).partition(".")
            if dot and first not in properties:
                properties[first] = _section(prefix + first)
            properties[inner] = _key(key)
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _section(name: str) -> dict[str, Any]:
    forms = [_mapping(f"{name}."), {"type": "null"}]
    if name in GROUPS:
        forms.append({"type": "string", "pattern": r"\.[yY][aA]?[mM][lL]$"})
        forms += [{"enum": list(options)}] if (options := choice_files(name)) else []
    return {"anyOf": forms}


def _key(key: Key) -> dict[str, Any]:
    forms = [_value(key.kind, key), _DEFERRED]
    if (get_origin(key.kind) and key.kind != SwitchOrAuto) or key.default == "":
        forms.append({"type": "null"})
    return {"description": key.help, "default": plain(key.default), "anyOf": forms}


def _value(kind: Any, key: Key) -> dict[str, Any]:
    if kind == SwitchOrAuto:
        return {"enum": [True, False, "auto"]}
    kind = without_none(kind)
    if get_origin(kind):
        item = _value(item_kind(kind), key)
        if get_origin(kind) is dict:
            return {"type": "object", "additionalProperties": item}
        return {"anyOf": [{"type": "array", "items": {"anyOf": [item, _DEFERRED]}}, item]}
    if is_section(kind):
        return _entry(kind)
    if key.choices:
        return {"enum": list(key.choices)}
    if kind is Any:
        return {}
    bounds = {"minimum": key.minimum, "maximum": key.maximum, "exclusiveMinimum": key.above}
    types = ["string", "number"] if kind is str else _JSON_TYPES[kind]
    return {"type": types, **{name: bound for name, bound in bounds.items() if bound is not None}}


def _entry(section: type[Section]) -> dict[str, Any]:
    properties = {name: _key(key) for name, key in keys_of(section).items()}
    mapping = {"type": "object", "properties": properties, "additionalProperties": False}
    short_forms = list(getattr(section, "short_forms", ()))
    if section is CallbackConfig:
        return {"anyOf": [mapping, {"type": "string"}]}
    return {"anyOf": [mapping, {"enum": short_forms}]} if short_forms else mapping
