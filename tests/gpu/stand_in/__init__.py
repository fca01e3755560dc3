"""A stand-in GPU: one library in place of CUDA, cuBLAS, cuDNN and NCCL, under a CUDA build of torch.

Kernels do nothing and device memory reads as zeros. All that happens on the host is real: torch's checks of
its arguments, the caching allocator, streams, ProcessGroupNCCL, Inductor, and Triton down to the binaries.

With `values` it computes instead. `python/stand_in_values` does the kernels' work on the CPU, `transfer.cpp`
moves NCCL's bytes, and `order.cpp` and `races.cpp` keep track of what waits for what.

    STAND_IN_GPUS=8           how many devices there are
    STAND_IN_MIB=N            the memory of each, if not the card's
    STAND_IN_TRACE=FOLDER     each rank lists its calls in FOLDER/rankN.tsv
    STAND_IN_QUEUE=N          the first gather never ends, and N kernels later the host blocks in a launch

`python -m tests.gpu.stand_in [--card NAME] [--values] COMMAND...` runs any command on it.
"""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from tests.gpu.stand_in.cards import CARDS

SOURCES = Path(__file__).parent
_PACKAGES = Path(find_spec("torch").origin).parents[1]
_REPLACED = re.compile(r"__cuda|cuda|cublas|cudnn|nccl")
# These need no device, so the real libraries answer.
_KEPT = re.compile(
    r"GetErrorString|GetErrorName|ncclGetLastError|(nccl|cublasLt|cudnn)Get(Cudart)?Version|cudnnGetProperty"
)


def environment(card="h100", values=False, **settings):
    """The variables that put a process on the stand-in. `gpus=1` sets STAND_IN_GPUS, and so on."""
    folder = _built()
    caches = folder.parent / ("cache-of-values" if values else "cache")
    return {
        **_variables(CARDS[card]._asdict()),
        **{name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"},
        **_variables(settings),
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        # Kernels that were tuned here must never reach a real card.
        "HYPERLAUNCH_CACHE": str(caches / card),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / card / "inductor"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
        # Each Python process finds `python/sitecustomize.py` on this path, and runs it as it starts.
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SOURCES / "python"), os.environ.get("PYTHONPATH")])),
        **({"STAND_IN_VALUES": "1", "TRITON_INTERPRET": "1"} if values else {}),
    }


def _variables(settings):
    return {f"STAND_IN_{name.upper()}": str(value) for name, value in settings.items()}


def is_available():
    return (_PACKAGES / "nvidia/cu13/include/nv/target").exists()


@cache
def _built():
    """The library's folder, inside the virtual environment whose torch it is built for."""
    sources = sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h"), Path(__file__)])
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    # Checkouts that share the environment may differ in their sources.
    folder = Path(sys.prefix) / f"stand-in-gpu-{version('torch')}" / digest[:16]
    library = folder / "libcuda.so.1"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                (folder / "libcuda.so").unlink(missing_ok=True)
                (folder / "libcuda.so").symlink_to(library.name)
                _compile(Path(scratch)).replace(library)
    return folder


def _compile(scratch):
    headers = [f"-isystem{_PACKAGES}/nvidia/{part}/include" for part in ("cu13", "cudnn", "nccl")]
    options = ["-std=c++20", "-O1", "-fPIC", "-Wall", "-Werror"]
    _run(["g++", *options, *headers, "-c", *SOURCES.glob("*.cpp")], scratch)
    objects = list(scratch.glob("*.o"))

    libraries = [_PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    imported = _symbols(["--dynamic", "--undefined-only", *libraries])
    wanted = {name for name in imported if _REPLACED.match(name) and not _KEPT.search(name)}
    wanted |= set(re.findall(r"\bcu[A-Z]\w+", (_PACKAGES / "nvidia/cu13/include/cuda.h").read_text()))
    # The rest return nothing but a status, or what torch does not read.
    rest = sorted(wanted - _symbols(["--defined-only", *objects]))
    (scratch / "rest.c").write_text("".join(f"int {name}() {{ return 0; }}\n" for name in rest))
    _run(["gcc", "-fPIC", "-c", "rest.c"], scratch)
    _run(["g++", "-shared", "-Wl,-soname,libcuda.so.1", *objects, "rest.o", "-ldl", "-o", "library"], scratch)
    return scratch / "library"


def _symbols(arguments):
    lines = _run(["nm", "--portability", *arguments], None).splitlines()
    return {line.split()[0].partition("@")[0] for line in lines if line}


def _run(command, folder):
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
