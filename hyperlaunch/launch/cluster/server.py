"""The vLLM server that starts beside each node's ranks, on GPUs of its own.

Its routes for weights take no API key, and let a caller run any method of its workers. So it listens on
loopback only, and each node has its own.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hyperlaunch.config.schema.checks import usable_node_counts
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.settings import escaped
from hyperlaunch.data.cache import digest_of
from hyperlaunch.errors import InputError
from hyperlaunch.machine.urls import is_url

VERSION = "0.36.0"
API_KEY = "VLLM_API_KEY"
LATEST = "latest"
"""In the folder of weights, a link to the newest whole ones."""
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank takes
_START_S = 1800  # A first start downloads the model and compiles it.
_IN_THE_COMMAND = ("generation.server_args", "data.processor_args")
_WHEN_WRITTEN = 'until [ -e "$0" ]; do sleep 1; done; exec "$@"'


@dataclass(frozen=True)
class ServerBeside:
    command: list[str]
    environment: dict[str, str]
    num_gpus: int
    settled: dict[str, object]
    """The overrides that the trainer needs with it."""
    image: str = f"vllm/vllm-openai:v{VERSION}"
    secrets: tuple[str, ...] = ("HF_TOKEN", API_KEY)
    """The variables to pass on, where they are set."""


def run_label(run: Run) -> str:
    """It begins the name of all that this run puts on a server, in any launch."""
    return f"hyperlaunch-{digest_of(run.run.dir)[:12]}"


def weights_folder(run: Run, server_dir: str | None = None) -> Path:
    """Where the run writes weights, and the server reads them."""
    if server_dir := run.generation.server_dir or server_dir:
        return Path(server_dir, run_label(run))
    if is_url(run.run.dir):
        raise InputError(
            "generation.server reads the weights from a folder, and run.dir is a bucket. Name a folder that "
            "the server sees too in generation.server_dir, such as /dev/shm for a server on localhost."
        )
    return Path(run.run.dir, "server")


def server_beside(run: Run, shared_dir: str | None = None) -> ServerBeside | None:
    """None if there is none to start. `shared_dir` is the default for `generation.server_dir`."""
    config = run.generation
    if not _is_beside(run):
        if config.server is not None:
            weights_folder(run)  # Its refusal should not wait in a queue.
        return None
    address = config.address
    if address.is_secure or address.url.count("/") > 2 or address.port < 1024:
        raise InputError(
            f"generation.server={config.server} is no address for a server beside the run. Use "
            "http://localhost:8000, or generation.server_gpus=0 to start the server yourself."
        )
    for reference in run.references:
        if reference.variables and reference.name.startswith(_IN_THE_COMMAND):
            raise InputError(
                f"{reference.name} reads {' and '.join(reference.variables)}, and the server's command would "
                "show the value. Write it out if it is no secret."
            )
    settled: dict[str, object] = {}
    if shared_dir and config.server_dir is None:
        settled["generation.server_dir"] = escaped(shared_dir)
    if config.server_wait_s is None:
        settled["generation.server_wait_s"] = _START_S
    command = [*serve_command(run, weights_folder(run, shared_dir)), "--disable-uvicorn-access-log"]
    if config.server_gpus > 1 and not any(_is_parallel_size(word) for word in config.server_args):
        # Several API processes would each have their own list of adapters.
        command += [f"--data-parallel-size={config.server_gpus}", "--api-server-count=1"]
    if not has_published_shape(run):
        command = ["sh", "-c", _WHEN_WRITTEN, f"{command[2]}/config.json", *command]
    return ServerBeside([*command, *config.server_args], serve_environment(run), config.server_gpus, settled)


def ranks_beside_server(run: Run, num_gpus: int) -> int:
    """A node's ranks by default: one for each GPU, or as many as the layout allows on those left over."""
    if not _is_beside(run):
        return num_gpus
    num_left = num_gpus - run.generation.server_gpus
    if num_left < 1:
        raise InputError(
            f"generation.server_gpus={run.generation.server_gpus} leaves none of a node's {num_gpus} GPUs "
            "for training. Lower it, or set launch.nproc_per_node if a node has more."
        )
    for count in range(num_left, 0, -1):
        with suppress(InputError):
            usable_node_counts(run, count)
            return count
    return num_left


def _is_beside(run: Run) -> bool:
    config = run.generation
    return config.server is not None and config.address.is_on_each_node and config.server_gpus > 0


def has_published_shape(run: Run) -> bool:
    """Whether a server can start from `model.pretrained`. Else it starts from the run's first weights."""
    return run.model.pretrained is not None and not run.model.args and not run.data.add_tokens


def serve_command(run: Run, folder: Path) -> list[str]:
    """What any server for this run needs."""
    model, lora, address = run.model, run.lora, run.generation.address
    if has_published_shape(run):
        command = ["vllm", "serve", str(model.pretrained)]
        command += [f"--revision={model.revision}"] if model.revision else []
    else:
        command = ["vllm", "serve", str(folder / LATEST), "--skip-tokenizer-init"]
    host = "127.0.0.1" if address.host in ("localhost", "0.0.0.0") else address.host
    command += [f"--host={host}", f"--port={address.port}"]  # Its default is every interface.
    command += [f"--max-model-len={run.train.seq_len}", "--logprobs-mode=processed_logprobs"]
    command += ["--generation-config=vllm"]
    if run.pass_config.precision in ("bf16", "fp8", "fp16"):
        command.append(f"--dtype={'float16' if run.pass_config.precision == 'fp16' else 'bfloat16'}")
    if run.data.processor_args:
        command.append(f"--mm-processor-kwargs={json.dumps(run.data.processor_args)}")
    if may_send_adapters(run):
        # The rank of lora.init_from is not known before its files are read.
        rank = max(lora.rank or 128, lora.gate_up_rank or 0)
        command += ["--enable-lora", f"--max-lora-rank={min(x for x in _LORA_RANKS if x >= rank)}"]
    return command


def serve_environment(run: Run, only_adapters: bool = False) -> dict[str, str]:
    """Whole weights and pictures need its development mode. Only the built model shows that neither comes."""
    environment = {} if only_adapters else {"VLLM_SERVER_DEV_MODE": "1"}
    return environment | ({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if may_send_adapters(run) else {})


def may_send_adapters(run: Run) -> bool:
    lora = run.lora
    fits = max(lora.rank, lora.gate_up_rank or 0) <= _LORA_RANKS[-1]
    return bool(lora.rank or lora.init_from) and fits and not run.generation.merge_adapter


def _is_parallel_size(word: str) -> bool:
    return bool(re.match(r"(--(data|tensor|pipeline).parallel.size|-[dtp]p)\b", word))
