"""From a pretrained folder or a user's class, through the real command, to an export."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from hyperlaunch.config.compose import compose
from hyperlaunch.export.command import export
from hyperlaunch.run_folder.checkpoint.read import open_weights
from tests.models.hub_folders import materialize, save_random

pytestmark = pytest.mark.ranks
slow = pytest.mark.slow

STEPS, BATCH, LENGTH, RATE = 5, 4, 16, 0.1
AUTO = "model._target_=transformers.AutoModelForCausalLM"


def hyperlaunch(folder, *args):
    command = [sys.executable, "-m", "hyperlaunch", *args]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def overrides(folder, *more):
    """Unclipped SGD, so that a wrong scale shows in the weights."""
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(0, 64, STEPS * BATCH * LENGTH + 1))
    return [
        *f"train.steps={STEPS} train.global_batch_size={BATCH} train.seq_len={LENGTH}".split(),
        *f"optimizer=sgd optimizer.lr={RATE} train.max_grad_norm=null data.shuffle=false".split(),
        *("inductor.mode=none", "launch.device=cpu", "launch.nproc_per_node=2"),
        *(f"data.path={folder / 'tokens.npy'}", f"run.dir={folder / 'run'}", *more),
    ]


def train_plainly(folder, model):
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    samples = torch.from_numpy(np.load(folder / "tokens.npy")).unfold(0, LENGTH + 1, LENGTH)
    for batch in samples.split(BATCH):
        output = model(batch[:, :-1])
        loss = F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def metrics(folder, name="loss", file="metrics.jsonl"):
    return [json.loads(line)[name] for line in (folder / "run" / file).read_text().splitlines()]


def assert_same_update(folder, reference, start):
    export(folder / "run", folder / "out")
    trained, report = type(reference).from_pretrained(folder / "out", output_loading_info=True)
    assert not any(report.values())
    for name, expected in reference.named_parameters():
        error, update = trained.get_parameter(name) - expected, expected - start[name]
        # The second term is what fp32 loses in storing a weight.
        assert error.norm() <= 1e-4 * update.norm() + 2e-7 * expected.norm(), name


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama3", "pp.stages=2"),
        pytest.param("qwen2", "tp.size=2", marks=pytest.mark.slow),
        pytest.param("llama3", AUTO, marks=slow),
        pytest.param("llama2", "fsdp.reshard_after_forward=true", marks=slow),
        pytest.param("qwen3", "cp.size=2", marks=slow),
        pytest.param("llama2", "tp.size=2", marks=slow),
        pytest.param("qwen3", "tp.size=2", marks=slow),
        pytest.param("mistral", "inductor.mode=regional", marks=slow),
        pytest.param("llama3", f"{AUTO} pp.stages=2", marks=slow),
        pytest.param("llama3", f"{AUTO} tp.size=2", marks=slow),
        pytest.param("llama3", f"{AUTO} cp.size=2", marks=slow),
    ],
)
def test_five_steps_match_transformers(tmp_path, family, layout):
    reference = save_random(tmp_path / "model", family).train()
    start = {name: parameter.detach().clone() for name, parameter in reference.named_parameters()}
    hyperlaunch(tmp_path, *overrides(tmp_path, "model.pretrained=model", *layout.split()))
    assert metrics(tmp_path) == pytest.approx(train_plainly(tmp_path, reference), rel=1e-5)
    assert_same_update(tmp_path, reference, start)


@pytest.mark.parametrize("layout", ["tp.size=2", pytest.param("fsdp.enabled=true", marks=slow)])
def test_lora_matches_plain_training(tmp_path, layout):
    save_random(tmp_path / "model", "qwen2")
    given = overrides(tmp_path, f"model.pretrained={tmp_path / 'model'}", "lora.rank=2", layout)
    hyperlaunch(tmp_path, *given)
    reference = materialize(compose(given))
    assert metrics(tmp_path) == pytest.approx(train_plainly(tmp_path, reference), rel=1e-5)
    hyperlaunch(tmp_path, "export", "run", "out")
    merged, batch = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        torch.arange(16)[None],
    )
    torch.testing.assert_close(merged(batch).logits, reference(batch), rtol=0, atol=1e-4)


OWN_MODEL = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(64, width)
        self.register_buffer("places", torch.linspace(-1, 1, 16)[:, None] * torch.ones(width))
        self.unused = nn.Parameter(torch.randn(3))
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1))
            for _ in range(2)
        )
        self.head = nn.Linear(width, 64)

    def forward(self, tokens):
        x = self.frozen(self.embedding(tokens) + self.places[: tokens.shape[1]])
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)
"""


def test_a_users_model_trains_on_two_ranks(tmp_path):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/dropout_net.py").write_text(OWN_MODEL)
    recipe = tmp_path / "recipes/own.yaml"
    recipe.write_text("model:\n  _target_: dropout_net.Net\n  args: {width: 24}\n  freeze: blocks.0.0\n")
    learning = ["optimizer=adamw", "optimizer.lr=0.03", "optimizer.weight_decay=0.1", "train.steps=30"]
    given = [f"+recipe={recipe}", *overrides(tmp_path, *learning)]
    np.save(tmp_path / "tokens.npy", np.arange(1025) % 64)
    hyperlaunch(tmp_path, *given)
    losses = metrics(tmp_path)
    assert losses[0] > 4 > 0.5 > losses[-1]

    export(tmp_path / "run", tmp_path / "out")
    trained, saved = load_file(tmp_path / "out/model.safetensors"), open_weights(tmp_path / "run")
    for name, initial in materialize(compose(given)).state_dict().items():
        stays = name.startswith(("places", "frozen", "blocks.0.0"))
        assert torch.equal(trained[name], initial) == (stays or name == "unused"), name
        if name != "unused":
            assert (f"optimizer/exp_avg/{name}" in saved) != stays, name


@slow
def test_smollm2_learns_chats_and_transformers_computes_the_same_loss(tmp_path):
    def evaluated():
        words = hyperlaunch(tmp_path, "eval", "run").split()
        return float(words[words.index("perplexity") - 1])

    given = ["+recipe=smollm2_135m", "launch.nproc_per_node=2", "run.dir=run", "inductor.mode=none"]
    hyperlaunch(tmp_path, *given, "precision=fp32", "train.steps=3")
    hyperlaunch(tmp_path, "export", "run", "out")
    run = compose(given)
    before = chat_loss(run.model.pretrained, run.data.eval_path[0])
    after = chat_loss(tmp_path / "out", run.data.eval_path[0])
    assert after < before
    (recorded,) = metrics(tmp_path, "eval_loss", "eval.jsonl")
    assert [recorded, evaluated()] == pytest.approx([after, after], rel=1e-5)


@torch.no_grad()
def chat_loss(name, file):
    """The loss on the assistant's tokens and the end of its turn, from `transformers` alone."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(name), []

    def encode(messages, **options):
        return tokenizer.apply_chat_template(messages, return_tensors="pt", **options)["input_ids"][0]

    for line in Path(file).read_text(encoding="utf-8").splitlines():
        messages = json.loads(line)["messages"]
        for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
            start = len(encode(messages[:turn], add_generation_prompt=True))
            ids = encode(messages[: turn + 1])[:-1]  # A newline follows the end of the turn.
            losses.append(
                F.cross_entropy(
                    model(ids[None]).logits[0, start - 1 : -1].double(), ids[start:], reduction="none"
                )
            )
    return torch.cat(losses).mean().item()


@slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2"])
def test_gpt2_tunes_packed_with_tensor_parallelism_and_transformers_computes_the_same_loss(tmp_path, name):
    chats = (Path(__file__).parents[2] / "examples/chat.jsonl").read_text().splitlines()
    texts = [json.loads(line)["messages"][-1]["content"][:120] for line in chats[:24]]
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    keys = "data.path=texts.jsonl data.eval_path=texts.jsonl train.seq_len=128 train.global_batch_size=1"
    keys += " train.steps=3 optimizer.lr=1e-4 tp.size=2 launch.nproc_per_node=2 launch.device=cpu run.dir=run"
    hyperlaunch(tmp_path, f"model.pretrained={name}", "inductor.mode=none", *keys.split())
    assert "attention ops stop at document boundaries" in (tmp_path / "run/logs/rank0.log").read_text()
    hyperlaunch(tmp_path, "export", "run", "out")

    def loss_of(place):
        model = transformers.AutoModelForCausalLM.from_pretrained(place)
        tokenizer = transformers.AutoTokenizer.from_pretrained(place)
        documents = [torch.tensor([tokenizer.encode(text + tokenizer.eos_token)]) for text in texts]
        with torch.no_grad():
            total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
        return total / sum(ids.numel() - 1 for ids in documents)

    after = loss_of(tmp_path / "out")
    assert after < loss_of(name)
    assert metrics(tmp_path, "eval_loss", "eval.jsonl") == [pytest.approx(after, rel=1e-5)]
