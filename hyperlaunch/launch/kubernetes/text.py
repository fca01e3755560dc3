"""Keep text as it is, on its way through Kubernetes' YAML parser and its expansion of variables."""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from hyperlaunch.config.values import shown
from hyperlaunch.errors import InputError

# Go's parser takes more words for numbers and switches than PyYAML does, such as 1e3, 0o7 and y.
_NO_WORD = re.compile(r"[yYnN]|[-+.\d][\w.+-]*")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        if re.search("[\ud800-\udfff]", data):
            raise InputError(f"{shown(data)} is not UTF-8, as all text in Kubernetes must be. Rename it.")
        style = "|" if "\n" in data else '"' if _NO_WORD.fullmatch(data) else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump(objects: Sequence[dict[str, Any]]) -> str:
    """In ASCII. With other characters as they are, PyYAML would fold the line breaks that Unicode adds."""
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=1 << 20)


def literal(text: str) -> str:
    """For a command or a variable's value, where `$(NAME)` is expanded and `$$` becomes `$`."""
    return re.sub(r"\$(?=[$(])", "$$", text)
