"""What stands behind the test server: a `transformers` model that is treated as vLLM 0.36 treats its own."""

import base64
import io
import json
import re
import threading
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

LORA_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Engine:
    def __init__(self, options):
        self.options, folder = options, Path(options.model)
        self.config = transformers.AutoConfig.from_pretrained(folder)
        self.takes_pictures = hasattr(self.config, "vision_config")
        self.model, _ = self._read(folder)
        self.vocab_size = self.config.get_text_config().vocab_size
        file = folder / "generation_config.json"
        self.generation_config = json.loads(file.read_text()) if file.exists() else {}
        self.weight_version, self.is_paused = "default", False
        self.prefix_cache = {}  # It keeps a prompt's logits, where vLLM keeps keys and values.
        self.lock = threading.Lock()

    def _read(self, folder):
        kind = "AutoModelForImageTextToText" if self.takes_pictures else "AutoModelForCausalLM"
        options = {"config": self.config, "dtype": torch.float32, "output_loading_info": True}
        model, found = getattr(transformers, kind).from_pretrained(folder, local_files_only=True, **options)
        return model.eval(), found

    def reload_weights(self, weights_path):
        """The config stays. So do the prefix cache, the label, and any weight that the files lack."""
        if not list(Path(weights_path).glob("*.safetensors")):
            raise Failure(500, f"Cannot find any model weights with `{weights_path}`")
        try:
            model, found = self._read(weights_path)
        except RuntimeError:
            raise Failure(500, "A weight has another shape than its parameter") from None
        if found["unexpected_keys"]:
            raise Failure(500, f"There is no module or parameter named {min(found['unexpected_keys'])!r}")
        state = {name: x for name, x in model.state_dict().items() if name not in found["missing_keys"]}
        self.model.load_state_dict(state, strict=False)

    def read_adapter(self, name, path):
        """The factors by module. Only the last part of a name is checked, so a wrong path adapts nothing."""
        if not self.options.enable_lora:
            raise Failure(500, "LoRA is not enabled")
        if not Path(path, "adapter_config.json").exists():
            raise Failure(404, f"Loading lora {name} failed: No adapter found for {path}")
        config = json.loads(Path(path, "adapter_config.json").read_text())
        rank, most = max([config["r"], *config.get("rank_pattern", {}).values()]), self.options.max_lora_rank
        if rank > most:
            raise Failure(500, f"LoRA rank {rank} is greater than max_lora_rank {most}.")
        if config.get("modules_to_save") or config.get("use_dora") or config.get("bias", "none") != "none":
            raise Failure(500, "This feature of PEFT is not supported.")
        known = {name.rpartition(".")[2] for name, _ in self.model.named_modules()}
        factors = {}
        for key, tensor in load_file(Path(path, "adapter_model.safetensors")).items():
            if not (match := LORA_KEY.fullmatch(key)) or match[1].rpartition(".")[2] not in known:
                raise Failure(500, f"While loading {path}, received the unexpected module {key}")
            if not re.search(r"lm_head|embed_tokens|vision|visual", key):  # Each needs a flag of its own.
                factors.setdefault(match[1], {})[match[2]] = tensor.float()
        scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
        return {module: scale * own["B"] @ own["A"] for module, own in factors.items()}

    def with_pictures(self, ids, parts):
        """The prompt with its placeholders expanded, and the model's other arguments."""
        from PIL import Image

        from tests.pictures.reference import own_processor

        if not self.takes_pictures or self.options.skip_tokenizer_init:
            raise Failure(400, "The model takes no pictures.")
        processor = own_processor(Path(self.options.model))
        contents = [base64.b64decode(part["url"].partition(";base64,")[2]) for part in parts]
        images = [Image.open(io.BytesIO(content)).convert("RGB") for content in contents]
        text = processor.tokenizer.decode(ids, skip_special_tokens=False)
        if text.count(processor.image_token) != len(images):
            raise Failure(400, f"Expected there to be {len(images)} prompt placeholders")
        options = {"add_special_tokens": False, "return_tensors": "pt", **self.options.mm_processor_kwargs}
        inputs = dict(processor(text=[text], images=[images], **options))
        inputs.pop("attention_mask", None)
        return inputs.pop("input_ids")[0].tolist(), inputs

    @torch.no_grad()
    def generate(self, prompt, inputs, sampling, adapter, salt):
        """`adapter` is a name with its updates, or None. Gives each answer's ids, logprobs and reason."""
        with self.lock, ExitStack() as hooks:
            modules = dict(self.model.named_modules())
            for path, update in adapter[1].items() if adapter else ():
                if path in modules:
                    add = lambda _, given, output, update=update: output + given[0] @ update.T  # noqa: E731
                    hooks.enter_context(modules[path].register_forward_hook(add))
            pixels = inputs["pixel_values"].sum().item() if inputs else None
            key = tuple(prompt), pixels, adapter and adapter[0], salt
            if key not in self.prefix_cache:
                self.prefix_cache[key] = self._logits(prompt, inputs)
            answers = [self._answer(prompt, inputs, sampling, key, index) for index in range(sampling["n"])]
            return answers, self.weight_version

    def _logits(self, ids, inputs):
        longer = {
            name: torch.nn.functional.pad(x, (0, len(ids) - x.shape[1]))
            for name, x in inputs.items()
            if "type" in name
        }
        return self.model(torch.tensor([ids]), use_cache=False, **(inputs | longer)).logits[0, -1]

    def _answer(self, prompt, inputs, sampling, key, index):
        generator, ids, logprobs = torch.Generator(), [], []
        generator.seed() if sampling["seed"] in (None, -1) else generator.manual_seed(
            sampling["seed"] + index
        )
        own_ends = self.generation_config.get("eos_token_id", [])
        own_ends = [] if sampling["ignore_eos"] else [own_ends] if isinstance(own_ends, int) else own_ends
        while len(ids) < min(sampling["max_tokens"], self.options.max_model_len - len(prompt)):
            raw = self._logits(prompt + ids, inputs) if ids else self.prefix_cache[key]
            processed = _processed(raw, prompt + ids, ids, sampling)
            drawn = torch.multinomial(processed.softmax(-1), 1, generator=generator)
            ids.append(int(drawn if sampling["temperature"] else processed.argmax()))
            source, kind = self.options.logprobs_mode.split("_")
            values = processed if source == "processed" else raw
            logprobs.append(float((values.log_softmax(-1) if kind == "logprobs" else values)[ids[-1]]))
            if ids[-1] in (*sampling["stop_token_ids"], *own_ends):
                return ids, logprobs, "stop"
        return ids, logprobs, "length"


def _processed(logits, seen, sampled, sampling):
    logits = logits.clone()
    for token, bias in (sampling["logit_bias"] or {}).items():
        logits[int(token)] += max(-100, min(100, bias))
    penalty, own = sampling["repetition_penalty"], logits[seen]
    logits[seen] = torch.where(own > 0, own / penalty, own * penalty)
    for token, uses in groupby(sorted(sampled)):
        logits[token] -= sampling["presence_penalty"] + sampling["frequency_penalty"] * len(list(uses))
    if not sampling["temperature"]:
        return logits
    logits /= max(sampling["temperature"], 0.01)
    shares, order = logits.softmax(-1).sort(descending=True)
    is_left_out = shares < sampling["min_p"] * shares[0]
    if sampling["top_p"] < 1:
        is_left_out |= shares.cumsum(0) - shares >= sampling["top_p"]
    if sampling["top_k"] > 0:
        is_left_out[sampling["top_k"] :] = True
    return logits.index_fill(0, order[is_left_out], -torch.inf)
