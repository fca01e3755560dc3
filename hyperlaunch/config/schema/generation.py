"""The keys that say how a run samples from its model."""

import re
from dataclasses import dataclass

from hyperlaunch.config.schema.keys import OnResume, Section, key
from hyperlaunch.errors import InputError

_SERVER = re.compile(
    r"(?P<root>(?P<scheme>https?)://(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?"
    r"(?:/[\w.~%-]+)*?)(?:/v1)?/*",
    re.ASCII | re.IGNORECASE,
)
_LOOPBACK = re.compile(r"localhost|127(\.[0-9]+){3}|0\.0\.0\.0|::1")
SERVER_KEYS = (
    *("ahead", "merge_adapter", "server_dir", "server_wait_s", "server_timeout_s"),
    *("server_gpus", "server_args"),
)


@dataclass(frozen=True)
class ServerAddress:
    url: str  # of its root, with no slash at the end
    host: str
    port: int
    is_secure: bool

    @property
    def is_on_each_node(self) -> bool:
        return bool(_LOOPBACK.fullmatch(self.host))


@dataclass(frozen=True)
class GenerationConfig(Section):
    prefix = "generation"
    on_resume = OnResume.REPORT
    max_tokens: int = key(256, "The most tokens of an answer.", minimum=1)
    temperature: float = key(1.0, "The logits are divided by this before a token is drawn.", minimum=0)
    server: str | None = key(
        None,
        "The URL of a vLLM server that samples. With localhost, each node has its own. null: the run samples "
        "by itself.",
        on_resume=OnResume.MENTION,
    )
    server_dir: str | None = key(
        None,
        "A folder that the server sees under the same path. The weights go through it. null: in run.dir.",
        path=True,
        on_resume=OnResume.ACCEPT,
    )
    server_wait_s: float | None = key(
        None,
        "How long the server may be unreachable. null: 60 until it has answered once, and then 600.",
        above=0,
        on_resume=OnResume.ACCEPT,
    )
    server_timeout_s: float = key(
        1800.0, "How long the server may work without finishing a group.", above=0, on_resume=OnResume.ACCEPT
    )
    server_gpus: int = key(
        1,
        "Each node's GPUs for the server on localhost that compose, slurm and kubernetes start. 0: none.",
        minimum=0,
        on_resume=OnResume.ACCEPT,
    )
    server_args: tuple[str, ...] = key(
        (), "Further arguments of `vllm serve` for that server.", on_resume=OnResume.ACCEPT
    )
    merge_adapter: bool = key(
        False, "Send the server whole weights, with LoRA's adapter merged.", on_resume=OnResume.ACCEPT
    )
    cache_gib: float | None = key(
        None,
        "Without a server, a rank samples as many answers at once as fit into this memory. null: a quarter "
        "of a GPU's, or 2 on CPUs.",
        above=0,
        on_resume=OnResume.MENTION,
    )
    ahead: bool = key(
        False, "The server samples the next step's answers while this step trains, so one update behind."
    )
    max_correction: float = key(
        2.0, "With ahead, a token counts by its ratio to the sampler's probability, up to this.", minimum=1
    )
    max_gap: float | None = key(
        None,
        "Stop if the sampler's log-probabilities differ from the trainer's by more, in the mean over a step. "
        "null: what the precision can explain.",
        above=0,
        on_resume=OnResume.ACCEPT,
    )

    @property
    def address(self) -> ServerAddress:
        match = _SERVER.fullmatch(self.server or "")
        if not match or not 0 < int(match["port"] or 1) < 65536:
            raise InputError(  # The value is not shown, as it may hold a password.
                "generation.server is not a URL such as http://localhost:8000. Write it in that form, with "
                "no user, password or query. An API key goes into the variable VLLM_API_KEY."
            )
        is_secure = match["scheme"].lower() == "https"
        port = int(match["port"] or (443 if is_secure else 80))
        return ServerAddress(match["root"], match["host"].lower().strip("[]"), port, is_secure)

    def check(self) -> None:
        if self.server is None:
            self.refuse_unused(SERVER_KEYS, "generation.server=null", "Remove it, or name a server")
        else:
            self._check_server()
            self.refuse_unused(["cache_gib"], "generation.server")
        if not self.ahead:
            self.refuse_unused(["max_correction"], "generation.ahead=false")

    def _check_server(self) -> None:
        if not self.address.is_on_each_node and self.server_gpus:
            because = f"generation.server={self.server}, which no command starts"
            self.refuse_unused(["server_gpus", "server_args"], because, "Remove it, or use localhost")
        if not self.server_gpus:
            self.refuse_unused(["server_args"], "generation.server_gpus=0")
        if any(re.match(r"--(api.key|hf.token)", word) for word in self.server_args):
            raise InputError(
                "generation.server_args would store a secret with the run. Set the variable VLLM_API_KEY or "
                "HF_TOKEN instead."
            )
        if self.temperature and not 0.01 <= self.temperature <= 2:
            raise InputError(
                f"generation.temperature={self.temperature} is beyond what vLLM takes. Use 0.01 to 2, or "
                "remove generation.server."
            )
