"""Adapters of other models than a plain Llama, to and from the class that their checkpoint names."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from tests.models.hub_folders import save_random, tokens
from tests.tiny_families import save_tiny
from tests.train.runs import rows
from tests.train.test_export import save_tokenizer
from tests.train.test_fine_tuning import hyperlaunch
from tests.train.tuning import assert_same_logits, load_model, save_peft_adapter, tune

pytestmark = pytest.mark.long
BATCH = tokens(length=8)
eager = pytest.mark.usefixtures("eager")


def own_class(folder):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)


def both_exports(folder, run="run"):
    export(folder / run, folder / "merged")
    export(folder / run, folder / "adapter", adapter=True)
    return own_class(folder / "merged"), peft.PeftModel.from_pretrained(
        own_class(folder / "base"), folder / "adapter"
    )


@eager
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_5", ["lora.also_train=[model.norm,lm_head]"]),
        pytest.param("llama4", [], marks=pytest.mark.slow),
        pytest.param("gemma4", [], marks=pytest.mark.slow),
        ("gpt2", []),
        pytest.param("falcon", [], marks=pytest.mark.slow),
        pytest.param("mamba", ["lora.targets=[in_proj,out_proj]"], marks=pytest.mark.slow),
    ],
)
def test_an_adapter_reaches_the_checkpoints_own_class_and_comes_back(tmp_path, family, keys):
    save_tiny(family, tmp_path / "base")
    tune(tmp_path, "run", "lora.rank=2", *keys)
    merged, adapted = both_exports(tmp_path)
    assert not torch.allclose(merged(BATCH).logits, own_class(tmp_path / "base")(BATCH).logits, atol=1e-2)
    assert_same_logits(adapted, merged, BATCH)
    tune(tmp_path, "again", f"lora.init_from={tmp_path / 'adapter'}", "train.steps=0")
    export(tmp_path / "again", tmp_path / "same", check=False)
    assert_same_logits(own_class(tmp_path / "same"), merged, BATCH)


@eager
@pytest.mark.parametrize("family", [pytest.param("qwen3_5", marks=pytest.mark.slow), "gemma3"])
def test_a_multimodal_adapter_is_continued_and_keeps_what_its_tower_has_learned(tmp_path, family):
    save_tiny(family, tmp_path / "base")
    targets = "all-linear" if family == "qwen3_5" else ["q_proj", "down_proj"]
    settings = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    theirs = peft.get_peft_model(own_class(tmp_path / "base"), settings)
    theirs.save_pretrained(tmp_path / "theirs")
    for steps in (0, 1):
        tune(
            tmp_path, "run", f"lora.init_from={tmp_path / 'theirs'}", "optimizer.lr=0", f"train.steps={steps}"
        )
        (tmp_path / "theirs/adapter_config.json").unlink(missing_ok=True)  # A resume does not need it.
    merged, adapted = both_exports(tmp_path)
    before, after = (
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("theirs", "adapter")
    )
    assert any("vis" in name for name in before)
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert_same_logits(adapted, theirs, BATCH)
    torch.testing.assert_close(merged.state_dict(), theirs.merge_and_unload().state_dict(), rtol=0, atol=1e-6)


@eager
def test_an_adapter_of_the_last_release_has_the_text_models_names_and_still_loads(tmp_path):
    sample = Path(__file__).parents[1] / "samples/0.2.0-adapter"
    save_tiny("qwen3_5", tmp_path / "base")
    tune(tmp_path, "run", f"lora.init_from={sample}", "train.steps=0", "checkpoint.allow_changes=true")
    theirs = peft.PeftModel.from_pretrained(load_model(tmp_path / "base"), sample)
    assert_same_logits(both_exports(tmp_path)[1], theirs, BATCH)


def save_for_each_expert(folder, mlp, parts):
    """As PEFT wrote it beside `transformers` 4, where each expert and the router were modules."""
    shapes = {"gate": (8, 64), "../self_attn.q_proj": (64, 64)}
    hidden = len(
        load_file(folder / "base/model.safetensors")[f"model.layers.0.{mlp}.experts.0.{parts[0]}.weight"]
    )
    for expert in range(8):
        sizes = ((hidden, 64), (hidden, 64), (64, hidden))
        shapes |= {f"experts.{expert}.{part}": size for part, size in zip(parts, sizes, strict=True)}
    tensors = {}
    for layer in range(2):
        for name, (num_outputs, num_inputs) in shapes.items():
            path = f"base_model.model.model.layers.{layer}.{mlp}.{name}".replace(f"{mlp}.../", "")
            tensors[f"{path}.lora_A.weight"] = 0.1 * torch.randn(2, num_inputs)
            tensors[f"{path}.lora_B.weight"] = 0.1 * torch.randn(num_outputs, 2)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "gate", *parts], task_type="CAUSAL_LM")
    settings.save_pretrained(folder / "theirs")
    save_file(tensors, folder / "theirs/adapter_model.safetensors")
    weights = load_file(folder / "base/model.safetensors")
    for name in (name for name in tensors if "lora_A" in name):
        update = tensors[name.replace("lora_A", "lora_B")] @ tensors[name]
        weights[name.removeprefix("base_model.model.").replace(".lora_A", "")] += 4 * update
    (folder / "expected").mkdir()
    (folder / "expected/config.json").write_bytes((folder / "base/config.json").read_bytes())
    save_file(weights, folder / "expected/model.safetensors")
    return load_model(folder / "expected")


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        pytest.param("qwen3_moe", "all-linear", marks=pytest.mark.slow),
        pytest.param("qwen2_moe", ["q_proj", "gate_proj", "up_proj", "down_proj"], marks=pytest.mark.slow),
        ("mixtral", ("block_sparse_moe", ("w1", "w3", "w2"))),
    ],
)
def test_an_ordinary_adapter_of_a_mixture_is_continued(tmp_path, family, targets):
    save_tiny(family, tmp_path / "base")
    if isinstance(targets, tuple):
        theirs = save_for_each_expert(tmp_path, *targets)
    else:
        theirs = save_peft_adapter(tmp_path / "base", tmp_path / "theirs", r=2, target_modules=targets)
    keys = (
        f"lora.init_from={tmp_path / 'theirs'}",
        "lora.dropout=0.1",
        f"data.eval_path={tmp_path / 'held.npy'}",
    )
    held_out = tokens(length=9)[0]
    np.save(tmp_path / "held.npy", held_out.numpy())
    tune(tmp_path, "run", *keys, "optimizer.lr=0", "train.steps=1")
    loss = F.cross_entropy(theirs(held_out[None, :-1]).logits[0], held_out[1:])
    assert rows(tmp_path / "run", "eval")[-1]["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    for exported in both_exports(tmp_path):
        assert_same_logits(exported, theirs, BATCH)


@eager
def test_an_adapter_stops_at_the_end_of_a_turn(tmp_path):
    save_random(tmp_path / "base", eos_token_id=0)
    template = "{% for message in messages %}{{ message.content }}<end> {% endfor %}"
    save_tokenizer(
        tmp_path / "base", chat_template=template, eos_token="?", additional_special_tokens=["<end>"]
    )
    tune(tmp_path, "run", "lora.rank=2", "train.steps=0")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "adapter").eos_token_id == [0, 2]


@eager
def test_an_adapter_is_refused_if_the_run_changed_the_config(tmp_path):
    save_random(tmp_path / "base")
    tune(tmp_path, "dropout", "lora.rank=2", "train.steps=0", "model.args.attention_dropout=0.1")
    export(tmp_path / "dropout", tmp_path / "adapter", adapter=True)
    tune(tmp_path, "run", "lora.rank=2", "train.steps=0", "model.args.rms_norm_eps=0.1")
    with pytest.raises(InputError, match=r"changed rms_norm_eps .* Export without --adapter"):
        export(tmp_path / "run", tmp_path / "refused", adapter=True)
    assert not (tmp_path / "refused").exists()


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gpt2", "tp.size=2"),
        ("gpt2", "model.quantize=nf4"),
        ("qwen3_moe", "ep.size=2 lora.gate_up_rank=4 lora.targets=[experts,gate]"),
    ],
)
def test_adapters_of_conv1d_and_of_routers_have_the_gradients_of_one_process(tmp_path, family, keys):
    save_tiny(family, tmp_path / "base")
    keys += " model.pretrained=base lora.rank=2 train.seq_len=16 train.global_batch_size=2 inductor.mode=none"
    np.save(tmp_path / "tokens.npy", np.arange(200))
    hyperlaunch(
        tmp_path,
        "verify",
        "data.path=tokens.npy",
        "launch.device=cpu",
        "launch.nproc_per_node=2",
        *keys.split(),
    )
