"""An export starts from the base's files, is the model that trained, and proves that."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.export import adapter, checks, command
from hyperlaunch.export.command import export
from hyperlaunch.export.trained import TrainedWeights
from tests.data.making import write_tokenizer
from tests.models.hub_folders import edit_config, make_run, materialize, save_random, tokens
from tests.tiny_families import save_tiny
from tests.train.runs import rows
from tests.train.test_export import load, save_checkpoint, save_tokenizer
from tests.train.tuning import load_model, tune

pytestmark = pytest.mark.long


def read(file):
    return json.loads(file.read_text())


def untrained(folder, model=None, **sections):
    run = make_run(model={"pretrained": str(folder / "base"), **(model or {})}, **sections)
    return save_checkpoint(folder / "run", run)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_qlora_merge_has_the_loss_of_the_run(tmp_path, kind):
    base = save_random(tmp_path / "base")
    held_out = tokens(length=9)[0]
    np.save(tmp_path / "held.npy", held_out.numpy())
    keys = ("lora.rank=2", "lora.targets=[q_proj]", f"data.eval_path={tmp_path / 'held.npy'}")
    tune(tmp_path, "run", *keys, f"model.quantize={kind}")
    export(tmp_path / "run", tmp_path / "merged")
    export(tmp_path / "run", tmp_path / "original", original_base=True)
    merged, original = (load_model(tmp_path / name) for name in ("merged", "original"))
    loss = torch.nn.functional.cross_entropy(merged(held_out[None, :-1]).logits[0], held_out[1:])
    assert loss.item() == pytest.approx(rows(tmp_path / "run", "eval")[-1]["eval_loss"], rel=1e-5)
    before, rounded, kept = (x.model.layers[0].mlp.up_proj.weight for x in (base, merged, original))
    assert torch.equal(kept, before) and not torch.equal(rounded, before)
    with pytest.raises(InputError, match="--original-base has no effect: --adapter"):
        export(tmp_path / "run", tmp_path / "out", adapter=True, original_base=True)


def test_original_base_is_refused_where_there_is_none(tmp_path):
    save_random(tmp_path / "base")
    with pytest.raises(InputError, match=r"no effect: the run had no model\.quantize"):
        export(untrained(tmp_path), tmp_path / "out", original_base=True)
    run = make_run(model={"num_layers": 1, "quantize": "nf4"}, lora={"rank": 2})
    with pytest.raises(InputError, match="holds only the rounded one"):
        export(save_checkpoint(tmp_path / "scratch", run), tmp_path / "out", original_base=True)


LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}


@pytest.mark.parametrize(
    ("args", "changes"),
    [
        ({}, {}),
        ({"rms_norm_eps": 0.1}, {"rms_norm_eps": 0.1}),
        ({"rope_parameters": LINEAR}, {"rope_parameters": LINEAR, "rope_scaling": LINEAR, "rope_theta": 100}),
    ],
)
def test_the_config_is_the_bases_with_only_what_the_run_changed(tmp_path, args, changes):
    save_random(tmp_path / "base", "olmo2")
    edit_config(tmp_path / "base", ["rope_parameters"], rope_theta=500000, rope_scaling=None, of_a_server=1)
    export(untrained(tmp_path, {"args": args}), tmp_path / "out")
    before, after = (read(tmp_path / name / "config.json") for name in ("base", "out"))
    assert after == before | changes | {"torch_dtype": "float32"}


def test_layers_for_speculative_decoding_are_copied(tmp_path):
    save_tiny("glm4_moe", tmp_path / "base")
    edit_config(tmp_path / "base", num_nextn_predict_layers=1)
    weights = load_file(file := tmp_path / "base/model.safetensors")
    weights |= {name.replace("layers.1.", "layers.2."): x.clone() for name, x in weights.items()}
    save_file(weights, file)
    export(untrained(tmp_path), tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), weights, rtol=0, atol=0)


def test_no_file_keeps_the_template_that_the_run_replaced(tmp_path):
    save_random(tmp_path / "base")
    write_tokenizer(tmp_path / "base", config={"chat_template": "the old one"})
    (tmp_path / "new.jinja").write_text("the new one")
    export(untrained(tmp_path, data={"chat_template": str(tmp_path / "new.jinja")}), tmp_path / "out")
    assert read(tmp_path / "out/tokenizer_config.json")["chat_template"] == "the new one"
    assert not any(b"the old one" in file.read_bytes() for file in (tmp_path / "out").iterdir())


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_auto_tokenizer_gives_the_trained_ids(tmp_path, is_pretrained):
    """It would build Qwen's tokenizer, for the type qwen2 in the one case and by its class in the other."""
    model = {"pretrained": str(tmp_path / "base")} if is_pretrained else {"qkv_bias": True, "num_layers": 1}
    save_random(tmp_path / "base")
    save_tokenizer(tmp_path / "base", eos_token="<end>", bos_token="?")
    file = tmp_path / "base/tokenizer_config.json"
    file.write_text(json.dumps(read(file) | {"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": True}))
    run = make_run(model=model, data={} if is_pretrained else {"tokenizer": str(tmp_path / "base")})
    export(save_checkpoint(tmp_path / "run", run), tmp_path / "out")
    trained = Tokenizer.from_file(str(tmp_path / "base/tokenizer.json")).encode("a b a").ids
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("a b a") == [0, *trained]
    logits = load(tmp_path / "out")(tokens()).logits
    torch.testing.assert_close(logits, materialize(run)(tokens()), rtol=0, atol=1e-4)


def test_a_tokenizer_that_the_models_type_overrides_is_refused(tmp_path):
    save_random(tmp_path / "base", "qwen2")
    save_tokenizer(tmp_path / "other")
    run = untrained(tmp_path, data={"tokenizer": str(tmp_path / "other")})
    with pytest.raises(HyperlaunchError, match=r"AutoTokenizer .* add --no-check"):
        export(run, tmp_path / "out")
    export(run, tmp_path / "out", check=False)


def test_the_export_says_what_it_checked(tmp_path, capsys, monkeypatch):
    save_random(tmp_path / "base")
    write_tokenizer(tmp_path / "base")
    run = untrained(tmp_path, lora={"rank": 2})
    for name, loader in (("model", "LlamaForCausalLM"), ("adapter", "PEFT on LlamaForCausalLM")):
        export(run, tmp_path / name, adapter=name == "adapter")
        said = capsys.readouterr().out
        for claim in (
            "AutoTokenizer gives the ids",
            f"{loader} takes every tensor",
            f"{loader} has the loss",
        ):
            assert claim in said
    monkeypatch.setattr(checks, "available_memory_bytes", lambda *_: 1000)
    export(run, tmp_path / "large")
    assert "Not checked: the loss" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("config", "has the loss .* and the run's model"),
        ("merge", "has the loss .* and the run's model"),
        ("layers", "no place for model.layers.1"),
        ("targets", "the adapter disagree on"),
        ("scale", "PEFT on LlamaForCausalLM has the loss"),
    ],
)
def test_a_faulty_export_is_caught_and_leaves_nothing(tmp_path, monkeypatch, fault, message):
    save_random(tmp_path / "base")
    run = make_run(model={"pretrained": str(tmp_path / "base")}, lora={"rank": 2})
    model = materialize(run)
    torch.nn.init.normal_(model.model.layers[0].mlp.up_proj.lora_b)
    save_checkpoint(tmp_path / "run", run, model)
    write_configs, write_settings = command.write_configs, adapter.write_settings

    def write_changed(*args, **fields):
        write_configs(*args)
        edit_config(args[-1], **fields)

    faults = {
        "config": (command, "write_configs", lambda *args: write_changed(*args, rms_norm_eps=0.1)),
        "merge": (TrainedWeights, "merged", TrainedWeights.unmerged),
        "layers": (command, "write_configs", lambda *args: write_changed(*args, num_hidden_layers=1)),
        "targets": (adapter, "_target_names", lambda *_: ["q_proj"]),
        "scale": (adapter, "write_settings", lambda lora: write_settings(lora) | {"lora_alpha": 1}),
    }
    monkeypatch.setattr(*faults[fault])
    with pytest.raises(HyperlaunchError, match=f"Nothing was exported: .*{message}"):
        export(tmp_path / "run", tmp_path / "out", adapter=fault in ("targets", "scale"))
    assert not (tmp_path / "out").exists()
