"""A GRPO run on the test server, in which the server too gets SIGKILL."""

import json
import os
import socket
import subprocess
import sys
import time

from tests.launch.kills import Trial
from tests.launch.launchers import ROOT

SHAPE = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
RECIPE = (
    *("model.dim=16", "model.ffn_dim=32", "model.num_layers=1", "model.num_heads=2", "launch.device=cpu"),
    *(
        "objective=grpo",
        "objective.rewards=[tests.sampling.served_kills.high_bytes]",
        "objective.group_size=3",
    ),
    "generation.max_tokens=3",
)
# A server is killed as one of these calls arrives, or while the run trains.
MOMENTS = {
    "sampling": ["/v1/completions"],
    "loading": ["/collective_rpc", "/v1/load_lora_adapter"],
    "training": [],
}


def high_bytes(completion_ids, **others):
    return [sum(ids) / 256 for ids in completion_ids]


def write_inputs(folder):
    """The server starts with other weights than the run ever has, so a stale answer would show."""
    (folder / "prompts.jsonl").write_text("".join(f'{{"prompt": "{n} + {n}="}}\n' for n in range(50)))
    if not (folder / "served").exists():
        import transformers

        transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).save_pretrained(folder / "served")
    return [*RECIPE, f"data.path={folder / 'prompts.jsonl'}"], folder / "served"


class ServedTrial(Trial):
    def __init__(self, folder, overrides):
        recipe, model = write_inputs(folder.parent)
        self.held = socket.socket()  # It keeps the port ours while no server has it.
        self.held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.held.bind(("127.0.0.1", 0))
        port = self.held.getsockname()[1]
        self.serve = [sys.executable, "-m", "tests.sampling.vllm_server", "serve", model, f"--port={port}"]
        self.serve += ["--enable-lora"]
        self.calls, self.stamps = folder.with_suffix(".calls"), {}
        self.start_server()
        of_server = [f"generation.server=http://127.0.0.1:{port}", "generation.server_wait_s=600"]
        super().__init__(folder, [*recipe, *of_server, *overrides])

    def start_server(self):
        gates = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        environment = os.environ | gates | {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        with self.calls.open("wb") as calls:
            self.server = subprocess.Popen(self.serve, cwd=ROOT, env=environment, stdout=calls)

    def stop_server(self):
        self.server.kill()
        self.server.wait()

    def losses(self):
        """With each step's answers, and whether they were sampled only once."""
        found = super().losses()
        if self.launcher.poll() is None:
            return found
        stamps = self._stamps()
        is_once = all(stamps.get(file) == stamp for file, stamp in self.stamps.items())
        files = (self.folder / "rollouts" / f"step-{step}.jsonl" for step, _ in found)
        answers = [
            [json.loads(row)["completion_ids"] for row in x.read_text().split("\n")[:-1]] for x in files
        ]
        return [(*row, own, is_once) for row, own in zip(found, answers, strict=True)]

    def kill(self, rng, start_up_s):
        hit = self._kill_server(rng) if rng.random() < 0.4 else super().kill(rng, start_up_s)
        self.stamps = self._stamps() | self.stamps
        return hit

    def abandon(self):
        super().abandon()
        self.stop_server()

    def finish(self):
        try:
            return super().finish()
        finally:
            self.stop_server()
            self.held.close()

    def _stamps(self):
        return {file: file.stat().st_mtime_ns for file in self.folder.glob("rollouts/step-*.jsonl")}

    def _kill_server(self, rng):
        moment, num_steps = rng.choice(list(MOMENTS)), len(self.losses()) + rng.randint(1, 5)
        if not self.wait_for(lambda: len(self.losses()) >= num_steps):
            return None
        if paths := MOMENTS[moment]:
            seen = self.calls.stat().st_size
            if not self.wait_for(lambda: any(x in self.calls.read_text()[seen:] for x in paths)):
                return None
            time.sleep(rng.random() * 0.005)
        self.stop_server()
        self.start_server()
        return "server", moment
