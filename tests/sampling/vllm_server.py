"""A server with the routes, defaults, gates and refusals of vLLM 0.36, as far as a trainer meets them.

    python -m tests.sampling.vllm_server serve FOLDER [FLAGS OF vllm serve]

It is stricter in one way: it refuses a field that it does not know, where vLLM only logs that.
"""

import argparse
import json
import os
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

from tests.sampling.vllm_engine import Engine, Failure

DEVELOPMENT, ADAPTERS = "VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
OF_THE_MODEL = {  # generation_config.json may replace these defaults
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
SAMPLING = OF_THE_MODEL | {
    "n": 1,
    "max_tokens": 16,
    "seed": None,
    "logprobs": None,
    "logit_bias": None,
    "ignore_eos": False,
    "stop_token_ids": [],
    "watermarking": None,
}
OF_BOTH = {"model": None, "cache_salt": None, "return_token_ids": False}


def parse(words):
    parser = argparse.ArgumentParser("vllm", allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--host", default="127.0.0.1", choices=["127.0.0.1"])  # vLLM's default is all.
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--max-model-len", type=int, default=2048)
    modes = [f"{source}_{kind}" for source in ("raw", "processed") for kind in ("logprobs", "logits")]
    parser.add_argument("--logprobs-mode", default="raw_logprobs", choices=modes)
    parser.add_argument("--generation-config", default="auto", choices=["auto", "vllm"])
    parser.add_argument(
        "--max-lora-rank", type=int, default=16, choices=[1, 8, 16, 32, 64, 128, 256, 320, 512]
    )
    parser.add_argument("--mm-processor-kwargs", type=json.loads, default={})
    parser.add_argument("--dtype", choices=["auto", "float16", "bfloat16", "float32"])  # It computes in fp32.
    parser.add_argument("--revision")
    parser.add_argument("--quantization")
    for flag in ("--data-parallel-size", "--tensor-parallel-size", "--api-server-count"):
        parser.add_argument(flag, type=int)
    for flag in ("--enable-lora", "--skip-tokenizer-init", "--disable-uvicorn-access-log"):
        parser.add_argument(flag, action="store_true")
    return parser.parse_args([str(word) for word in words])


def fields(body, defaults):
    if unknown := set(body) - set(defaults):
        raise Failure(400, f"Unknown fields: {sorted(unknown)}")
    return defaults | body


class Routes:
    """One life of the server. A restart makes a new one."""

    def __init__(self, options, environment):
        self.options, self.engine, self.adapters = options, Engine(options), {}
        self.key = environment.get("VLLM_API_KEY")
        self.is_developing = environment.get(DEVELOPMENT) == "1"
        self.table = {
            "GET /health": lambda: None,
            "GET /v1/models": self.models,
            "POST /v1/completions": self.completions,
            "POST /inference/v1/generate": self.generate,
        }
        if environment.get(ADAPTERS) == "1":
            if (options.api_server_count or options.data_parallel_size or 1) > 1:
                raise ValueError(f"{ADAPTERS} cannot be used with api_server_count > 1")
            self.table["POST /v1/load_lora_adapter"] = self.load_adapter
            self.table["POST /v1/unload_lora_adapter"] = self.unload_adapter
        if self.is_developing:
            self.table |= {
                "POST /pause": self.pause,
                "POST /resume": self.resume,
                "POST /collective_rpc": self.collective_rpc,
                "POST /update_weight_version": self.update_weight_version,
                "GET /weight_info": lambda: {"weight_version": self.engine.weight_version},
                "GET /server_info": self.server_info,
            }

    def models(self):
        base = {"id": self.options.model, "parent": None, "max_model_len": self.options.max_model_len}
        adapters = [{"id": name, "parent": base["id"]} for name in self.adapters]
        return {"object": "list", "data": [base, *adapters]}

    def load_adapter(self, lora_name, lora_path):
        if lora_name in (*self.adapters, self.options.model):
            raise Failure(400, f"The lora adapter '{lora_name}' has already been loaded.")
        self.adapters[lora_name] = self.engine.read_adapter(lora_name, lora_path)
        return f"Success: LoRA adapter '{lora_name}' added successfully."

    def unload_adapter(self, lora_name):
        if self.adapters.pop(lora_name, None) is None:
            raise Failure(404, f"The lora adapter '{lora_name}' cannot be found.")
        return f"Success: LoRA adapter '{lora_name}' removed successfully."

    def pause(self, mode="abort", clear_cache="true"):
        if mode not in ("abort", "wait", "keep"):
            raise Failure(400, f"Invalid pause mode: {mode}")
        with self.engine.lock:
            self.engine.is_paused = True
            if clear_cache == "true":
                self.engine.prefix_cache.clear()
        return {"status": "paused"}

    def resume(self):
        self.engine.is_paused = False
        return {"status": "resumed"}

    def collective_rpc(self, method, kwargs):
        if method != "reload_weights":
            raise Failure(501, f"Method {method!r} is not implemented.")
        with self.engine.lock:
            return {"results": [self.engine.reload_weights(**kwargs)]}

    def update_weight_version(self, new_version):
        self.engine.weight_version = new_version
        return {"success": True, "new_version": new_version}

    def server_info(self, config_format="text"):
        config = {"model_config": {"quantization": self.options.quantization}}
        return {"vllm_config": config if config_format == "json" else str(config)}

    def completions(self, **body):
        own = self.engine.generation_config if self.options.generation_config == "auto" else {}
        defaults = SAMPLING | {name: own[name] for name in OF_THE_MODEL if name in own}
        options = {"prompt": [], "return_tokens_as_token_ids": False, "return_weight_versions": False}
        body = fields(body, defaults | OF_BOTH | options)
        if len(body["prompt"]) + body["max_tokens"] > (most := self.options.max_model_len):
            raise Failure(400, f"This model's maximum context length is {most} tokens.")
        needs_text = body["logprobs"] is not None and not body["return_tokens_as_token_ids"]
        if needs_text and self.options.skip_tokenizer_init:
            raise Failure(400, "Unable to get tokenizer because `skip_tokenizer_init=True`")
        choices = self._choices(body, body["prompt"], {}, body)
        for choice in choices:
            choice["logprobs"] = choice["logprobs"] and {"token_logprobs": choice["logprobs"]}
            choice["prompt_token_ids"] = body["prompt"]
            if not body["return_token_ids"]:
                choice["token_ids"] = choice["prompt_token_ids"] = None
            if not body["return_weight_versions"]:
                choice["weight_versions"] = None
        return {"object": "text_completion", "choices": choices}

    def generate(self, **body):
        if not self.is_developing:
            raise Failure(
                403, "Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out."
            )
        body = fields(body, OF_BOTH | {"token_ids": [], "content_parts": None, "sampling_params": {}})
        prompt, inputs = body["token_ids"], {}
        if body["content_parts"]:
            prompt, inputs = self.engine.with_pictures(prompt, body["content_parts"])
        sampling = fields(body["sampling_params"], SAMPLING | {"detokenize": True})
        choices = self._choices(body, prompt, inputs, sampling)
        for choice in choices:
            pairs = zip(choice["token_ids"], choice["logprobs"] or (), strict=False)
            content = [{"token_id": token, "logprob": logprob} for token, logprob in pairs]
            choice["logprobs"] = choice["logprobs"] and {"content": content}
        return {"choices": choices, "prompt_token_ids": prompt if body["return_token_ids"] else None}

    def _choices(self, body, prompt, inputs, sampling):
        name, salt = body["model"], body["cache_salt"]
        if name and name != self.options.model and name not in self.adapters:
            raise Failure(404, f"The model `{name}` does not exist.")
        if self.engine.is_paused:
            raise Failure(503, "Generation is paused.")
        tokens = [*prompt, *sampling["stop_token_ids"]]
        rules = {
            "Either prompt or prompt_embeds must be provided and non-empty.": prompt,
            "A token id is out of vocabulary": all(0 <= x < self.engine.vocab_size for x in tokens),
            "temperature must be in [0, 2]": 0 <= sampling["temperature"] <= 2,
            "n must be 1 when using greedy sampling": sampling["temperature"] or sampling["n"] == 1,
            "max_tokens must be at least 1": sampling["max_tokens"] >= 1,
            "top_k must be 0 (disable), or at least 1": sampling["top_k"] >= -1,
            "seed must fit 64 bits": -(2**63) <= (sampling["seed"] or 0) <= 2**63 - sampling["n"],
            "cache_salt is not valid": salt is None
            or (0 < len(salt) <= 128 and not set(salt) & set("@/\\\0")),
        }
        if broken := [rule for rule, is_kept in rules.items() if not is_kept]:
            raise Failure(400, broken[0])
        adapter = (name, self.adapters[name]) if name in self.adapters else None
        answers, version = self.engine.generate(prompt, inputs, sampling, adapter, salt)
        return [
            {
                "index": index,
                "token_ids": ids,
                "logprobs": None if sampling["logprobs"] is None else logprobs,
                "finish_reason": reason,
                "weight_versions": [{"version": version, "start": 0, "end": len(ids)}],
            }
            for index, (ids, logprobs, reason) in enumerate(answers)
        ]


class HangUp(Exception):
    """A hook raises it to close the connection without an answer."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, answer = 200, self._answer(path, dict(parse_qsl(query)) | json.loads(content or "{}"))
        except Failure as failure:
            status, answer = failure.status, {"error": {"message": str(failure), "code": failure.status}}
        except HangUp:
            return
        except Exception as error:
            status, answer = 500, {"error": {"message": repr(error), "code": 500}}
        content = answer.encode() if isinstance(answer, str) else json.dumps(answer).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_POST = do_GET

    def _answer(self, path, arguments):
        self.server.calls.append(path)
        self.server.before(path)
        routes = self.server.routes
        is_guarded = routes.key and path.startswith(("/v1", "/inference"))
        if is_guarded and self.headers["Authorization"] != f"Bearer {routes.key}":
            raise Failure(401, "Unauthorized")
        if (route := routes.table.get(f"{self.command} {path}")) is None:
            raise Failure(404, "Not Found")
        if self.command == "POST" and self.headers["Content-Type"] != "application/json":
            raise Failure(400, "Unsupported Media Type: Only 'application/json' is allowed")
        return self.server.after(path, route(**arguments))

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    """`before(path)` runs before each call, and `after(path, answer)` may change its answer."""

    request_queue_size = 1024

    def __init__(self, words, environment):
        self.options, self.environment = parse(words), environment
        self.calls, self.before, self.after = [], lambda path: None, lambda path, answer: answer
        self.restart()
        super().__init__((self.options.host, self.options.port), Handler)
        self.url = f"http://{self.options.host}:{self.server_port}"

    def restart(self):
        """It forgets all that it was sent."""
        self.routes = Routes(self.options, self.environment)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


def serving(model, *flags, whole=True, adapters=True, **environment):
    """With all the routes, unless they are turned off. Use it in a `with`."""
    gates = {DEVELOPMENT: str(int(whole)), ADAPTERS: str(int(adapters))}
    return Server(["serve", model, *flags, *["--enable-lora"] * adapters], gates | environment)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        server = Server(sys.argv[1:], os.environ)
        server.before = lambda path: os.write(1, f"{path}\n".encode())
        server.serve_forever()
