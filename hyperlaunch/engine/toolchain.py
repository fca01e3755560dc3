"""Name what Inductor or torch would miss on this machine, before a rank finds out."""

import os
import shutil
import sys
import sysconfig
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.errors import InputError


def has_float8_on_cpus() -> bool:
    """Whether torch's Float8 matmul takes a scale for each row there."""
    import torch  # The launcher's other checks do without it, and start sooner.

    return torch.__version__ >= "2.13"


def check_toolchain(config: PassConfig, device: str) -> None:
    if config.precision == "fp8" and device == "cpu" and not has_float8_on_cpus():
        raise InputError(
            f"precision=fp8 on CPUs needs torch 2.13 or later, and this is {version('torch')}. "
            "Upgrade torch, or use precision=bf16."
        )
    if config.inductor.mode == "none" or "regional_inductor" in config.passes.disable:
        return
    if lack := _lack(device):
        raise InputError(
            f"inductor.mode={config.inductor.mode} needs {lack}, "
            "or train without compiling: inductor.mode=none."
        )


def _lack(device: str) -> str | None:
    """These are the places where Inductor and Triton themselves look."""
    if device == "cuda":
        if find_spec("triton") is None:
            return "Triton on GPUs, and it is not installed. Install the triton that this torch asks for"
        language, variable, usual = "C", "CC", ["gcc", "clang"]
    else:
        language, variable, usual = "C++", "CXX", ["clang++" if sys.platform == "darwin" else "g++"]
    chosen = os.environ.get(variable)
    if chosen and not shutil.which(chosen):
        return f"a {language} compiler, and {variable}={chosen} is not a program. Set {variable} to one"
    if not chosen and not any(map(shutil.which, usual)):
        return (
            f"a {language} compiler, and {usual[0]} is not on the PATH. Install it, set {variable} to another"
        )
    folders = (sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY") or "")
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        return f"Python.h, which is not in {folders[0]}. Install Python's headers (python3-dev on Debian)"
    return None
