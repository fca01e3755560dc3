"""A Slurm batch script that saves, and requeues the job, when it is pre-empted or runs out of time."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from hyperlaunch.config.schema.checks import usable_node_counts
from hyperlaunch.config.schema.launch import DEFAULT_PORT
from hyperlaunch.config.schema.run import Run
from hyperlaunch.launch.cluster.restart_command import run_name, train_arguments
from hyperlaunch.launch.cluster.server import ServerBeside, server_beside
from hyperlaunch.launch.machine import ranks_elsewhere
from hyperlaunch.machine.urls import is_url

_SCRIPT = """\
#!/bin/bash
# Submit with: sbatch --partition=NAME --time=HH:MM:SS FILE
{options}
# SIGUSR1 comes this many seconds before the time limit. Allow for one step and one save.
#SBATCH --signal=B:USR1@300

set -u
# shellcheck disable=SC1003,SC1112,SC2016,SC2088
folder={folder}
cd "$folder" || exit 1
# shellcheck disable=SC1003,SC1112,SC2016,SC2088
run_dir={run_dir}
# shellcheck disable=SC1003,SC1112,SC2016,SC2088
command=(
{command}
)
{endpoint}{server}
checkpoints() {{ {list_checkpoints}; }}
saved_before=$(checkpoints)

# srun passes SIGUSR1 on to the launchers. It would answer SIGTERM by killing them.
received=""
trap 'received=USR1; kill -USR1 "$step"' USR1
trap 'received=${{received:-TERM}}; kill -USR1 "$step"' TERM

srun {overlap}--kill-on-bad-exit=0 --wait=0 --cpu-bind=none "${{command[@]}}" &
step=$!
# A signal ends `wait` early, while the ranks are still saving.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

if ((status > 128)); then
    job=$(scontrol show job "$SLURM_JOB_ID")
    # scancel sends SIGTERM too, but only pre-emption sets PreemptTime.
    if [[ $job =~ PreemptTime=[0-9] ]]; then
        scontrol requeue "$SLURM_JOB_ID"
    elif [[ $received == USR1 ]]; then
        # A job's first start may go to downloading, tokenizing and compiling, which are cached.
        if [[ $(checkpoints) != "$saved_before" || ${{SLURM_RESTART_COUNT:-0}} == 0 ]]; then
            scontrol requeue "$SLURM_JOB_ID"
        else
            echo "Not requeued: the run had to stop after $SECONDS s, before it had a new step to save." \\
                "The signal comes 5 minutes before the time limit. Submit with a longer --time, or with" \\
                "a later signal, such as --signal=B:USR1@60." >&2
        fi
    fi
fi
exit "$status"
"""
_LIST_ON_DISK = """printf '%s\\n' "$run_dir"/checkpoints/step-*/manifest.json"""
_LIST_IN_BUCKET = """"${command[0]}" -P -m hyperlaunch.run_folder.checkpoint "$run_dir" 2>/dev/null"""
_ENDPOINT = f"""\
# A node's name in Slurm need not be a host name. Its NodeAddr is what Slurm itself connects to.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address=${{nodes[0]}}
if [[ $(scontrol show node "$address") =~ NodeAddr=([^[:space:]]+) ]]; then address=${{BASH_REMATCH[1]}}; fi
if [[ $address == *:* ]]; then address="[$address]"; fi
command+=("launch.rdzv_endpoint=$address:{DEFAULT_PORT}")
"""
# The ranks take a node's first GPUs. Nothing here is stopped by SIGUSR1, so a last step can still sample.
_SERVER = """
# Each node's vLLM server, on its last GPUs. It starts again whenever it ends, until the job does.
command -v vllm >/dev/null || {{
    echo "There is no vllm on the PATH. Install vLLM in an environment of its own, and add its bin." >&2
    exit 2
}}
# shellcheck disable=SC1003,SC1112,SC2016,SC2088
server=(
{command}
)
# shellcheck disable=SC2016
keep_serving='
    IFS=, read -ra gpus <<<"$CUDA_VISIBLE_DEVICES"
    CUDA_VISIBLE_DEVICES=$(IFS=,; echo "${{gpus[*]: -{num_gpus}}}")
    while true; do "$@"; sleep 5; done'
srun --overlap --kill-on-bad-exit=0 --cpu-bind=none bash -c "$keep_serving" bash "${{server[@]}}" &
servers=$!
trap 'kill "$servers"' EXIT
"""


def slurm_script(run: Run, overrides: Sequence[str]) -> str:
    launch, (device, num_gpus) = run.launch, ranks_elsewhere(run)
    counts: Sequence[int] = launch.node_counts
    if device == "cuda" or launch.nproc_per_node:
        counts = usable_node_counts(run, num_gpus)
    server = server_beside(run)
    all_gpus = num_gpus * (device == "cuda") + (server.num_gpus if server else 0)
    options = [
        f"job-name={run_name(run.run.dir)}",
        f"nodes={counts[0]}" + (f"-{counts[-1]}" if len(counts) > 1 else ""),
        "ntasks-per-node=1",
        *([f"gpus-per-node={all_gpus}"] if all_gpus else []),
        "exclusive",
        "mem=0",
        "requeue",
        "open-mode=append",
    ]
    settled: dict[str, object] = {"launch.device": device}
    settled |= {"launch.nproc_per_node": num_gpus} if device == "cuda" else {}
    settled |= server.settled if server else {}
    words = [sys.executable, "-P", "-m", "hyperlaunch", *train_arguments(run.run.dir, overrides, settled)]
    return _SCRIPT.format(
        options="\n".join(f"#SBATCH --{option}" for option in options),
        folder=shlex.quote(str(Path.cwd())),
        run_dir=shlex.quote(run.run.dir),
        list_checkpoints=_LIST_IN_BUCKET if is_url(run.run.dir) else _LIST_ON_DISK,
        command="\n".join(f"    {line}" for line in [shlex.join(words[:5]), *map(_quote, words[5:])]),
        endpoint=_ENDPOINT if launch.node_counts[-1] > 1 and launch.rdzv_endpoint is None else "",
        server=_server_lines(server) if server else "",
        overlap="--overlap " if server else "",
    )


def _server_lines(server: ServerBeside) -> str:
    words = ["env", *(f"{name}={value}" for name, value in server.environment.items()), *server.command]
    return _SERVER.format(
        command="\n".join(f"    {_quote(word)}" for word in words), num_gpus=server.num_gpus
    )


def _quote(word: str) -> str:
    """Always in quotes: shellcheck takes a bare `a=b` or `a,b` in an array for a mistake."""
    quoted = shlex.quote(word)
    return quoted if quoted != word else f"'{word}'"
