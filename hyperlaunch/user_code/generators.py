"""Seed every generator that a user's data set or optimizer can draw from, so that a resume draws the same."""

import hashlib
import random
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from hyperlaunch.user_code.reachable import Reachable, package_of

GENERATORS = threading.Lock()  # held by whoever seeds the global ones, since samples are read in threads


def seed_of(*parts: object) -> int:
    """32 bits that depend on the parts alone."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def generators_of(owner: Any) -> list[Any]:
    """Those that it holds beside the global ones, also inside a library's object, such as a transform."""
    kinds: tuple[type, ...] = (random.Random, np.random.RandomState, np.random.Generator)
    shared = [random.random.__self__, np.random.random.__self__]  # type: ignore[attr-defined]
    if torch := sys.modules.get("torch"):
        kinds, shared = (*kinds, torch.Generator), [*shared, torch.default_generator]
    reachable = Reachable({"": owner}, lambda x: package_of(type(x)) not in sys.stdlib_module_names)
    found = {id(x): x for _, x in reachable if isinstance(x, kinds) and x not in shared}
    return list(found.values())


@contextmanager
def seeded(seed: int, own: list[Any], salt: object = "") -> Iterator[None]:
    """`own` come from `generators_of`. Each gets a seed of its own, which also depends on `salt`."""
    with GENERATORS:
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)
        for number, generator in enumerate(own):
            _seed(generator, zlib.crc32(f"{seed} {number} {salt}".encode()))
        yield


def bookmark(own: list[Any]) -> Callable[[], None]:
    """Returns a function that puts these, and the global ones of Python and NumPy, back to now."""
    setters: list[Callable[[], Any]] = []
    generators: list[Any] = [random, np.random, *own]
    for generator in generators:
        if isinstance(generator, np.random.Generator):
            setters.append(partial(setattr, generator.bit_generator, "state", generator.bit_generator.state))
        elif hasattr(generator, "getstate"):
            setters.append(partial(generator.setstate, generator.getstate()))
        else:
            setters.append(partial(generator.set_state, generator.get_state()))

    def rewind() -> None:
        for setter in setters:
            setter()

    return rewind


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, random.Random | np.random.RandomState):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)
