"""Fit any Python process to the stand-in, as soon as it has imported a module that has to be changed."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

_FOR_VALUES = {
    "torch": "stand_in_values.aten",
    "triton": "stand_in_values.triton_kernels",
    "torch._inductor.runtime.triton_heuristics": "stand_in_values.inductor",
}
_AFTER = {"triton.runtime.autotuner": "stand_in_tuning"}
if os.environ.get("STAND_IN_VALUES"):
    _AFTER |= _FOR_VALUES


class _Finder:
    def __init__(self):
        self._searching = set()

    def find_spec(self, name, path, target=None):
        if name not in _AFTER or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_change(module):
                execute(module)
                import_module(_AFTER[name]).install(module)

            spec.loader.exec_module = execute_and_change
        return spec


sys.meta_path.insert(0, _Finder())
