"""A tuned model goes through llama.cpp's own converter and server, as docs/serving.md says."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
import transformers

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.export.command import export
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.trainer import train
from tests.train.runs import run_here

CONVERTER, SERVER = shutil.which("convert_hf_to_gguf.py"), shutil.which("llama-server")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not (CONVERTER and SERVER), reason="needs llama.cpp 8224")]
KEYS = (
    "train.steps=6 train.seq_len=128 train.global_batch_size=1 optimizer.lr=3e-4 lr_schedule.warmup_steps=0"
)
KEYS += " data.eval_path=[] eval.every=0 inductor.mode=none launch.device=cpu"
MOST_TOKENS = 48


@contextmanager
def serving(model: Path):
    """Yields a function that posts to the server."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [SERVER, "--model", model, "--jinja", "--host", "127.0.0.1", "--port", port, "--threads", 1]
    server = subprocess.Popen([*map(str, command), "--ctx-size", "256", "--cache-type-k", "f32"])

    def ask(path, body=None):
        request = Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode())
        with build_opener(ProxyHandler({})).open(request, timeout=300) as answer:
            return json.load(answer)

    try:
        for _ in range(1500):
            assert server.poll() is None
            try:
                ask("/health")
                break
            except OSError:
                time.sleep(0.2)
        yield ask
    finally:
        server.kill()
        server.wait()


def test_llama_cpp_gives_the_same_greedy_answer_and_the_same_stop(tmp_path):
    run = compose(["+recipe=smollm2_135m", *KEYS.split(), f"run.dir={tmp_path / 'run'}"])
    run_here(train, preflight(Job(run), 1))
    export(tmp_path / "run", folder := tmp_path / "out", check=False)
    converted = tmp_path / "model.gguf"
    subprocess.run(
        [sys.executable, CONVERTER, folder, "--outfile", converted, "--outtype", "f32"], check=True
    )

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": "Which day comes after Saturday?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    num_asked = prompt.input_ids.shape[1]
    ids = model.generate(**prompt, do_sample=False, max_new_tokens=MOST_TOKENS)[0, num_asked:].tolist()
    expected = tokenizer.decode(ids[:-1])
    assert ids[-1] == tokenizer.eos_token_id and expected.startswith("Ahoy")  # The base does not talk so.

    with serving(converted) as ask:
        answer = ask(
            "/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": MOST_TOKENS}
        )
    (choice,), usage = answer["choices"], answer["usage"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (expected, "stop")
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (num_asked, len(ids))
