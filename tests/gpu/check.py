"""`make gpu-check`: what the stand-in cannot show, on one real card. docs/gpus.md says how to run it.

1  the tests marked `gpu`; then pipelines over NCCL, fp16, FlexAttention and the eager engine against the CPU
2  a communicator's memory, and every other layout against the CPU. Two ranks share the one card.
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

from hyperlaunch.machine.folders import local_cache_folder
from tests.gpu.layouts import LAYOUTS

ROOT = Path(__file__).parents[2]
LIMITS_S = {"1": 300, "2": 540, "3": 450}  # With the start, 22 minutes in all.
# The stand-in says least about these, so a check that is cut short must have reached them.
FIRST = [
    *("1f1b", "interleaved", "zero_bubble"),
    *("fp16", "fsdp_fp16", "pp_fp16"),
    *("flex", "flex_table", "flex_dropout"),
    *("eager", "fsdp_eager"),
]
OTHERS = [name for name in LAYOUTS if name not in FIRST]
_SHOWN_CHARACTERS = 30_000
_SHOWN_OF_A_LOG = 4_000
_HANG_S = 60  # The launcher then names the rank that hangs, long before the part is out of time.
_GRACE_S = 15  # for a case's other processes, once one has failed


class Case(NamedTuple):
    name: str
    commands: list  # for processes that run together: Python's arguments, and variables
    runs_alone: bool = False


class Result(NamedTuple):
    name: str
    outcome: str  # passed, FAILED or OUT OF TIME
    seconds: float
    output: str


def cases_of(part, overrides, patience):
    if part == "1":
        # Other files import packages that the machine need not have.
        files = sorted(
            str(file) for file in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in file.read_text()
        )
        tests = ["-m", "pytest", "-q", "--tb=short", "-m", "gpu", *files]
        return [Case("pytest -m gpu", [(tests, {})]), *(_verify(name, patience) for name in FIRST)]
    if part == "2":
        return [_communicators(), *(_verify(name, patience) for name in OTHERS)]
    return [Case("llama8b", [(["-m", "benchmarks", "one_gpu", *overrides], {})])]


def _verify(name, patience):
    layout = LAYOUTS[name]
    command = ["-m", "hyperlaunch", "verify", *layout.overrides, "launch.nproc_per_node=1"]
    command += [f"launch.timeout_s={_HANG_S * patience}", "launch.max_restarts=0"]
    if layout.num_ranks == 1:
        return Case(name, [(command, {})])
    command += [f"launch.nnodes={layout.num_ranks}", f"launch.rdzv_endpoint=127.0.0.1:{_free_port()}"]
    return Case(name, [(command, _as_a_node(index)) for index in range(layout.num_ranks)])


def _communicators():
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port()), "WORLD_SIZE": "2"}
    places = [{**group, "RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo", **_as_a_node(rank)} for rank in (0, 1)]
    return Case("communicators", [(["-m", "tests.gpu.communicators"], place) for place in places], True)


def _as_a_node(index):
    """NCCL refuses two ranks on one card of one host, so each rank is a node with a host id of its own."""
    return {
        "NCCL_HOSTID": f"node{index}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_DEBUG": "WARN",
    }


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def run_part(cases, deadline, patience):
    results = [
        run_case(case, min(deadline, time.monotonic() + _HANG_S * patience))
        for case in cases
        if case.runs_alone
    ]
    others = [case for case in cases if not case.runs_alone]
    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // 3, 1)) as pool:
        return [*results, *pool.map(run_case, others, [deadline] * len(others))]


def run_case(case, deadline):
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        log = running.enter_context(Path(scratch, "output").open("a+", errors="replace"))
        processes = [running.enter_context(_start(*command, log, scratch)) for command in case.commands]
        try:
            outcome = _wait(processes, deadline)
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read()
        # The launcher keeps the logs of ranks that crashed or hung, with NCCL's warnings and the stacks.
        for file in sorted(Path(scratch).glob("hyperlaunch-logs-*/**/*.log")):
            output += f"\nThe end of {file.name}:\n{file.read_text(errors='replace')[-_SHOWN_OF_A_LOG:]}"
    result = Result(case.name, outcome, time.monotonic() - started, output)
    print(f"{result.name}: {result.outcome} in {result.seconds:.0f} s", flush=True)
    return result


def _wait(processes, deadline):
    while None in (statuses := [process.poll() for process in processes]) and time.monotonic() < deadline:
        if any(statuses):
            deadline = min(deadline, time.monotonic() + _GRACE_S)
        time.sleep(0.2)
    if any(statuses):
        return "FAILED"
    return "OUT OF TIME" if None in statuses else "passed"


def _start(arguments, variables, log, scratch):
    defaults = {
        f"{name}_CACHE_DIR": str(local_cache_folder(name.lower())) for name in ("TORCHINDUCTOR", "TRITON")
    }
    # Several run at once, and each would start a thread and a compiler for every core.
    if "verify" in arguments:
        defaults |= {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    environment = {**defaults, **os.environ, **variables, "PYTHONUNBUFFERED": "1", "TMPDIR": scratch}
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
            results = run_part(cases_of(part, given.overrides, given.patience), deadline, given.patience)
            print(section(part, machine, results), end="", file=report, flush=True)
            outcomes |= {result.outcome for result in results}
    print(f"The report is in {given.report}.")
    return int(outcomes != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
