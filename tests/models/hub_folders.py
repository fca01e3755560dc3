"""Small random `transformers` models, saved as a user's would be."""

import json
from itertools import chain

import torch
import transformers

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import from_plain
from hyperlaunch.tasks.build import model_of

SHAPE = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "pad_token_id": 0}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "rms_norm_eps": 1e-3}),
    "mistral": ("mistral", {"head_dim": 12, "sliding_window": 256}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 16}),
}


def save_random(folder, family="llama3", dtype=torch.float32, max_shard_size="1GB", **fields):
    """Norms and biases are random too: at one and zero, leaving them out would change nothing."""
    kind, own = FAMILIES.get(family, (family, {}))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SHAPE, **own, **fields})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float("norm" in name), 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def edit_config(folder, remove=(), **fields):
    content = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps({k: v for k, v in content.items() if k not in remove}))


def make_run(**sections) -> Run:
    return from_plain(sections)


def model_from(run, weights=True):
    """Of a run or a job."""
    return model_of(run if isinstance(run, Job) else Job(run), weights)


def materialize(run):
    """The run's model with all of its values, as one process would hold it."""
    built = model_from(run)
    for name, tensor in chain(built.module.named_parameters(), built.module.named_buffers()):
        assert tensor.is_meta
        values = torch.empty_like(tensor, device="cpu")
        built.fill(name, (0,) * tensor.ndim, values)
        if isinstance(tensor, torch.nn.Parameter):
            values = torch.nn.Parameter(values, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, values)
    return built.module


def tokens(vocab_size=256, length=48):
    return torch.randint(vocab_size, (2, length), generator=torch.Generator().manual_seed(1))
