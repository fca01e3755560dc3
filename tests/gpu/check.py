"""`make gpu-check`: what the stand-in cannot show, on one real card. docs/gpus.md says how to run it.

1  the loss and gradients of one rank against the CPU, and the tests marked `gpu`
2  the same for each axis and schedule over NCCL, with both ranks on the one card
3  the time and memory of the 8B's first rank, beside compiled FSDP2 and beside the plan
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from tests.gpu.layouts import ON_EACH_AXIS, ON_ONE_RANK

ROOT = Path(__file__).parents[2]
LIMITS_S = {"1": 300, "2": 420, "3": 450}  # With the start, 20 minutes in all.
_SHOWN_CHARACTERS = 30_000


class Case(NamedTuple):
    name: str
    commands: list  # for processes that run together: Python's arguments, and variables


class Result(NamedTuple):
    name: str
    outcome: str  # passed, FAILED or OUT OF TIME
    seconds: float
    output: str


def cases_of(part, overrides):
    if part == "1":
        # Other files import packages that the machine need not have.
        files = sorted(
            str(file) for file in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in file.read_text()
        )
        tests = ["-m", "pytest", "-q", "--tb=short", "-m", "gpu", *files]
        return [Case("pytest -m gpu", [(tests, {})]), *(_verify(*item) for item in ON_ONE_RANK.items())]
    if part == "2":
        return [_verify(*item) for item in ON_EACH_AXIS.items()]
    return [Case("llama8b", [(["benchmarks/one_gpu.py", *overrides], {})])]


def _verify(name, layout):
    """NCCL refuses two ranks on one card of one host, so each rank is a node with a host id of its own."""
    command = ["-m", "hyperlaunch", "verify", *layout.overrides, "launch.nproc_per_node=1"]
    if layout.num_ranks == 1:
        return Case(name, [(command, {})])
    with socket.create_server(("127.0.0.1", 0)) as free:
        command += [
            f"launch.nnodes={layout.num_ranks}",
            f"launch.rdzv_endpoint=127.0.0.1:{free.getsockname()[1]}",
        ]
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}
    return Case(
        name, [(command, {"NCCL_HOSTID": f"node{index}", **loopback}) for index in range(layout.num_ranks)]
    )


def run_case(case, deadline):
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log, ExitStack() as running:
        processes = [running.enter_context(_start(*command, log)) for command in case.commands]
        try:
            statuses = [process.wait(max(deadline - time.monotonic(), 0)) for process in processes]
            outcome = "FAILED" if any(statuses) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME"
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        result = Result(case.name, outcome, time.monotonic() - started, log.read())
    print(f"{result.name}: {result.outcome} in {result.seconds:.0f} s", flush=True)
    return result


def _start(arguments, variables, log):
    # Several cases run at once, and each would start a thread and a compiler for every core.
    shared = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"} if "verify" in arguments else {}
    environment = {**shared, **os.environ, **variables, "PYTHONUNBUFFERED": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )


def section(part, machine, results):
    lines = [f"## Part {part}", "", machine, "", "| case | result | seconds |", "|---|---|---|"]
    lines += [f"| {result.name} | {result.outcome} | {result.seconds:.0f} |" for result in results]
    for result in results:
        shown = result.output[-_SHOWN_CHARACTERS:].splitlines()
        lines += ["", f"### {result.name}", "", *(f"    {line}" for line in shown)]
    return "\n".join(lines) + "\n\n"


def describe_machine():
    import torch

    if not torch.cuda.is_available():
        sys.exit("make gpu-check needs a GPU, and torch sees none. make gpu-rehearsal runs without one.")
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    today = time.strftime("%Y-%m-%d")
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, NCCL {nccl}, {today}."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=LIMITS_S, default=list(LIMITS_S))
    parser.add_argument("--report", type=Path, required=True, help="each part adds its section to this file")
    parser.add_argument("--patience", type=float, default=1.0, help="multiplies the time limits")
    parser.add_argument("overrides", nargs="*", help="for part 3, such as model.num_layers=8 on a small card")
    given = parser.parse_args()
    machine, outcomes = describe_machine(), set()
    with given.report.open("a") as report:
        for part in given.parts:
            deadline = time.monotonic() + given.patience * LIMITS_S[part]
            cases = cases_of(part, given.overrides)
            with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // 3, 1)) as pool:
                results = list(pool.map(run_case, cases, [deadline] * len(cases)))
            print(section(part, machine, results), end="", file=report, flush=True)
            outcomes |= {result.outcome for result in results}
    print(f"The report is in {given.report}.")
    return int(outcomes != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
