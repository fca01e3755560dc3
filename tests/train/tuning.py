"""Small fine-tuning runs on a random pretrained model, in this process."""

import torch
import transformers

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.trainer import train
from tests.train.runs import run_here, token_file

KEYS = [
    *("train.seq_len=8", "train.global_batch_size=4", "train.steps=3", "optimizer.lr=0.02"),
    *("inductor.mode=none", "launch.device=cpu"),
]


def tuning_run(folder, name, *overrides):
    """The model is `folder`/base, unless the overrides name another."""
    data = folder / "train.npy"
    if not data.exists():
        token_file(data, 20)
    given = (*KEYS, f"model.pretrained={folder / 'base'}", f"data.path={data}", *overrides)
    keys = dict(override.split("=", 1) for override in given)
    return compose([f"run.dir={folder / name}", *(f"{key}={value}" for key, value in keys.items())])


def tune(folder, name, *overrides):
    """Returns what the user would see."""
    return run_here(train, preflight(Job(tuning_run(folder, name, *overrides)), 1))


def load_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def save_peft_adapter(base, folder, **settings):
    """An adapter that PEFT wrote, moved away from its start as if it had trained."""
    import peft  # The rehearsal uses this file, and does not install it.

    torch.manual_seed(1)
    model = peft.get_peft_model(load_model(base), peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def assert_same_logits(one, other, tokens):
    torch.testing.assert_close(one(tokens).logits, other(tokens).logits, rtol=0, atol=1e-4)
