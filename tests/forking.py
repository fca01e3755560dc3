"""Start launchers and ranks by forking a process that has imported torch, which saves each some 4 seconds.

While `forked_processes()` is active, `subprocess.Popen` does that for `python -m hyperlaunch` and the other
programs below. The new process is a real child of its caller, with the arguments, environment, folder, files
and session that were asked for. A forked launcher forks its ranks in the same way.

    caller --request--> template --fork--> middle --fork--> new process
                                           (exits, and Linux hands the new process to the caller)

Its imports are not its own, so a test of start-up, or of a variable that an import reads, is marked `fresh`.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import inspect
import io
import os
import pickle
import runpy
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
LAUNCHERS = ("hyperlaunch", "tests.launch.job_launcher")
RANKS = ("hyperlaunch.launch.rank", "tests.ranks")
PRELOADED = (
    "hydra",
    "pytest",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "hyperlaunch.cli.train",
    "hyperlaunch.launch.cluster.agent",
    "hyperlaunch.launch.cluster.many_nodes",
    "hyperlaunch.train.trainer",
    "hyperlaunch.train.parallelize",
    "hyperlaunch.train.preflight",
)
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER, _CLONE_NEWNET = 36, 37, 0x40000000
_MOST_BYTES, _MOST_FILES = 1 << 18, 64
# Both are as they were before any test changed them. A fork would lose a pool of threads, so there is none.
_ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}
_LIBRARY_PATH = [path for path in sys.path if path]
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass
class Request:
    module: str
    arguments: list
    options: list
    """The interpreter's own: -P and -u."""
    namespace: str | None
    environment: dict = None
    folder: str = None
    new_session: bool = False
    file_numbers: tuple = ()
    """The numbers under which the new process expects the files that are sent along."""


def parse(command):
    """`[ip netns exec NAME] python [-P] [-u] -m MODULE ...` as a request, or None for any other command."""
    if not isinstance(command, list | tuple):
        return None
    words, namespace = list(map(os.fspath, command)), None
    if words[:3] == ["ip", "netns", "exec"]:
        namespace, words = words[3], words[4:]
    if words[0] != sys.executable or "-m" not in words:
        return None
    options, (module, *arguments) = words[1 : words.index("-m")], words[words.index("-m") + 1 :]
    if module not in (*LAUNCHERS, *RANKS) or not set(options) <= {"-P", "-u"}:
        return None
    return Request(module, arguments, options, namespace)


class ForkedPopen(subprocess.Popen):
    connection = None
    """To this process's template, which ends when the connection does."""

    def _execute_child(self, *args):
        given = inspect.signature(super()._execute_child).bind(*args).arguments
        request = parse(given["args"])
        if request is None or given["preexec_fn"]:
            return super()._execute_child(*args)
        streams = (given["p2cread"], given["c2pwrite"], given["errwrite"])
        files = {number: number if file == -1 else file for number, file in enumerate(streams)}
        files |= {file: file for file in given["pass_fds"]}
        request.environment = dict(os.environ if given["env"] is None else given["env"])
        request.folder = os.path.abspath(given["cwd"] or ".")
        request.new_session, request.file_numbers = given["start_new_session"], tuple(files)

        ForkedPopen.connection = connection = ForkedPopen.connection or _start_template()
        adopts = ctypes.c_int()
        _libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(adopts), 0, 0, 0)
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            socket.send_fds(connection, [pickle.dumps(request)], list(files.values()))
            answer = connection.recv(32)
        finally:
            _libc.prctl(_PR_SET_CHILD_SUBREAPER, adopts.value, 0, 0, 0)
        assert answer, "the template process has ended"
        self.pid, self._child_created = int(answer), True
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        self._close_pipe_fds(*(given[name] for name in pipes))


@contextmanager
def forked_processes():
    with mock.patch.object(subprocess, "Popen", ForkedPopen):
        yield


def _start_template():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    program = f"from tests.forking import main; main({theirs.fileno()})"
    with theirs:
        template = ForkedPopen(
            [sys.executable, "-c", program],
            cwd=ROOT,
            env=_ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    atexit.register(template.wait)
    atexit.register(ours.close)
    return ours


def main(file_number):
    """The template's program. It returns only in the processes that it makes."""
    exit_status = [1]
    atexit.register(lambda: _exit_without_teardown(exit_status[0]))  # The first to be registered runs last.
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    request = _serve(socket.socket(fileno=file_number))
    if request.module in LAUNCHERS:
        request = _fork_template_for_ranks() or request
    sys.argv = [request.module, *request.arguments]
    try:
        runpy.run_module(request.module, run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        exit_status[0] = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise
    exit_status[0] = 0


def _serve(connection):
    """Fork for each request. Returns in the new process, which by then is what the request describes."""
    while True:
        message, files, _, _ = socket.recv_fds(connection, _MOST_BYTES, _MOST_FILES)
        if not message:
            os._exit(0)
        request = pickle.loads(message)
        reading, writing = os.pipe()
        if (middle := os.fork()) == 0:
            if os.fork():
                os._exit(0)
            if request.new_session:
                os.setsid()
            os.write(writing, str(os.getpid()).encode())
            for file in (reading, writing, connection.detach()):
                os.close(file)
            _become(request, files)
            return request
        for file in (writing, *files):
            os.close(file)
        os.waitpid(middle, 0)
        connection.send(os.read(reading, 32))
        os.close(reading)


def _fork_template_for_ranks():
    """Before the launcher has done anything that its ranks could inherit. Returns a request in a rank."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        ours.close()
        os.setsid()  # Out of reach of a Ctrl-C.
        return _serve(theirs)
    theirs.close()
    ForkedPopen.connection, subprocess.Popen = ours, ForkedPopen
    return None


def _become(request, files):
    import torch

    # Out of the way first, since a file may have arrived under the number that another one needs.
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD, max(request.file_numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(moved, request.file_numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    if request.namespace:
        with open(f"/run/netns/{request.namespace}") as namespace:
            if _libc.setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"cannot enter the namespace {request.namespace}")
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.environment)

    # What the interpreter and torch would have made of the options and the environment.
    python_path = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    sys.path[:] = [*([] if "-P" in request.options else [request.folder]), *python_path, *_LIBRARY_PATH]
    importlib.invalidate_caches()
    tempfile.tempdir = None
    unbuffered = "-u" in request.options or bool(os.environ.get("PYTHONUNBUFFERED"))
    sys.stdout = sys.__stdout__ = _text_stream(1, sys.stdout, unbuffered)
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))


def _text_stream(number, like, unbuffered):
    file = open(number, "wb", buffering=0 if unbuffered else -1, closefd=False)  # noqa: SIM115
    return io.TextIOWrapper(
        file, like.encoding, like.errors, line_buffering=file.isatty(), write_through=unbuffered
    )


def _exit_without_teardown(status):
    """Freeing torch's modules would copy every page that is shared with the template."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
