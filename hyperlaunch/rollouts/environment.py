"""What the class in `objective.environment` offers: tools, a reply, and a reward of its own."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.errors import InputError
from hyperlaunch.rollouts.rewards import check_columns
from hyperlaunch.user_code.targets import import_target

_NO_TOOLS = ("reset", "reply", "get_reward")
_TYPES: dict[str, Any] = {"string": str, "integer": int, "number": int | float, "boolean": bool}
_TYPES |= {"array": list, "object": dict, "null": type(None)}


@dataclass(frozen=True)
class Environment:
    target: str
    found: Any  # the class
    tools: list[dict[str, Any]]  # the JSON schemas of its public methods

    @classmethod
    def of(cls, config: ObjectiveConfig, search_path: Sequence[str]) -> "Environment | None":
        """It imports the class, and makes no instance."""
        if config.environment is None:
            return None
        given = f"objective.environment={config.environment}"
        found = import_target("objective.environment", config.environment, search_path)
        if not inspect.isclass(found):
            raise InputError(f"{given} is not a class. Name one with tools as its methods, or with `reply`.")
        try:
            inspect.signature(found).bind(**config.environment_args)
        except TypeError as error:
            raise InputError(f"{given} cannot be made with objective.environment_args: {error}.") from None
        methods = inspect.getmembers(found, lambda x: inspect.isfunction(x) or inspect.ismethod(x))
        tools = [_schema(given, x) for name, x in methods if name[0] != "_" and name not in _NO_TOOLS]
        if not tools and not hasattr(found, "reply"):
            raise InputError(f"{given} cannot answer. Give it a public method as a tool, or `reply`.")
        return cls(config.environment, found, tools)

    @property
    def replies(self) -> bool:
        return hasattr(self.found, "reply")

    @property
    def reward_name(self) -> str | None:
        return self.found.__name__ if hasattr(self.found, "get_reward") else None

    def check_columns(self, columns: Collection[str], source: str) -> None:
        if hasattr(self.found, "reset"):
            given = f"objective.environment={self.target}: reset"
            check_columns(given, partial(self.found.reset, None), ["prompt"], columns, source)

    def mistake_in(self, name: str, arguments: dict[str, Any]) -> str | None:
        """What is wrong with the model's call. That is the model's to hear, and does not end the run."""
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in self.tools}
        if name not in schemas:
            return f"There is no tool {name}."
        properties = schemas[name]["properties"]
        if missing := [each for each in schemas[name].get("required", ()) if each not in arguments]:
            return f"{name} needs the argument {missing[0]}."
        for key, value in arguments.items():
            if key not in properties:
                return f"{name} has no argument {key}."
            if not _fits(value, properties[key]):
                return f"The argument {key} of {name} does not fit its type."
        return None


def _schema(given: str, method: Callable[..., Any]) -> dict[str, Any]:
    try:
        from transformers.utils import get_json_schema
    except ImportError:
        raise InputError(f"{given} has tools. Run: pip install 'hyperlaunch[transformers]'") from None
    try:
        return get_json_schema(method)
    except Exception as error:  # Its errors have no common class.
        raise InputError(
            f"{given}: the method {method.__name__} is a tool, and cannot be described to the model. "
            f"{str(error).rstrip('.!')}. Give it type hints and a docstring with an Args section, or begin "
            "its name with an underscore."
        ) from None


def _fits(value: Any, schema: dict[str, Any]) -> bool:
    if value is None and schema.get("nullable"):
        return True
    if "anyOf" in schema:
        return any(_fits(value, choice) for choice in schema["anyOf"])
    if "enum" in schema and value not in schema["enum"]:
        return False
    if isinstance(value, list) and "items" in schema and not all(_fits(x, schema["items"]) for x in value):
        return False
    declared = schema.get("type", [])
    names = [declared] if isinstance(declared, str) else declared
    return not names or any(isinstance(value, _TYPES.get(name, object)) for name in names)
