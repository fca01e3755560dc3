import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.hub.model_files import resolve_pretrained
from hyperlaunch.models.pretrained.config import builtin_shape
from tests.hub_server import NAME, serving_hub
from tests.layouts import Case
from tests.models.hub_folders import (
    FAMILIES,
    LLAMA3_ROPE,
    edit_config,
    make_run,
    materialize,
    model_from,
    save_random,
    tokens,
)

AUTO = "transformers.AutoModelForCausalLM"


def run_of(folder, seq_len=48, **model):
    return make_run(model={"pretrained": str(folder), **model}, train={"seq_len": seq_len})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama3")
    return folder, save_random(folder)(tokens()).logits


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "my model")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_logits_and_gradients_of_transformers(tmp_path, family):
    reference = save_random(tmp_path, family, torch.bfloat16, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model, batch = materialize(run_of(tmp_path)), tokens(vocab_size=16)
    logits, expected = model(batch), reference(batch).logits
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
    (logits.square().mean() + expected.square().mean()).backward()
    for name, parameter in reference.named_parameters():
        assert (model.get_parameter(name).grad - parameter.grad).norm() <= 1e-4 * parameter.grad.norm(), name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
def test_smollm2_gives_the_logits_of_transformers(name):
    text = "A launcher starts one process for each device, and each process holds a part of the model. " * 8
    batch = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.testing.assert_close(materialize(run_of(name))(batch), reference(batch).logits, rtol=0, atol=1e-4)


def test_a_box_is_a_slice_of_the_stored_tensor(folder):
    name, out = "model.layers.1.mlp.down_proj.weight", torch.empty(5, 7)
    model_from(run_of(folder)).fill(name, (3, 11), out)
    assert torch.equal(out, load_file(folder / "model.safetensors")[name][3:8, 11:18])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_older_config_in_any_encoding_means_the_same(saved, folder, encoding):
    scaling = {"type" if k == "rope_type" else k: v for k, v in LLAMA3_ROPE.items() if k != "rope_theta"}
    edit_config(folder, ["rope_parameters", "head_dim"], rope_scaling=scaling, rope_theta=100)
    file = folder / "config.json"
    file.write_text(file.read_text(), encoding=encoding)
    torch.testing.assert_close(materialize(run_of(folder))(tokens()), saved[1], rtol=0, atol=1e-4)


def rope_without(field):
    return {name: value for name, value in LLAMA3_ROPE.items() if name != field}


UNSIZED_ROPE = rope_without("original_max_position_embeddings")


@pytest.mark.parametrize(
    "fields",
    [
        {"original_max_position_embeddings": 16},
        {"original_max_position_embeddings": 16, "rope_scaling": LLAMA3_ROPE, "remove": ["rope_parameters"]},
        {"original_max_position_embeddings": 16, "rope_parameters": UNSIZED_ROPE},
        {"max_position_embeddings": 64, "rope_parameters": UNSIZED_ROPE},
        {"remove": ["max_position_embeddings"], "rope_parameters": UNSIZED_ROPE | {"rope_theta": 1e4}},
        {"rope_theta": 7.0},
        {"rope_theta": 7.0, "rope_parameters": rope_without("rope_theta")},
        {"rope_scaling": rope_without("rope_theta") | {"factor": 2.0}},
        {"rope_scaling": {}, "factor": 2.0, "rope_type": "default"},
        {"rope_parameters": LLAMA3_ROPE | {"type": "default"}},
        {"sliding_window": 8},
        {"model_type": "mistral", "sliding_window": 8, "layer_types": ["full_attention"] * 2},
        {"transformers_weights": "model.safetensors"},
    ],
)
def test_fields_that_overlap_rank_as_in_transformers(folder, fields):
    edit_config(folder, **fields)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens()).logits
    torch.testing.assert_close(materialize(run_of(folder))(tokens()), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gemma"}, 'model_type="gemma"'),
        ({"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ({"mlp_bias": True}, "mlp_bias=true"),
        ({"attention_bias": True}, "attention_bias=true"),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "RoPE scaling .*dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": None}}, "RoPE scaling .*yarn"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 16}}, "beta_fast=16"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        (
            {"model_type": "mistral", "sliding_window": 47},
            "sliding_window=47 is shorter than train.seq_len=48",
        ),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
            "sliding_window=8",
        ),
    ],
)
def test_what_the_built_in_llama_lacks_needs_transformers(folder, fields, message, monkeypatch):
    edit_config(folder, **fields)
    assert builtin_shape(run_of(folder).model, folder, 48) is None
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=rf"{message}.*hyperlaunch\[transformers\]"):
        model_from(run_of(folder))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "lama"}, "has no model_type lama. Upgrade"),
        ({"remove": ["model_type"]}, "model_type is missing"),
        ({"model_type": "bert"}, "does not run as a causal language model"),
        ({"model_type": "bert-generation"}, "does not run as a causal language model"),
        ({"model_type": "bart"}, "does not run as a causal language model"),
        ({"model_type": "vit"}, "does not run as a causal language model"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"transformers_weights": "tuned.safetensors"}, "names tuned.safetensors in transformers_weights"),
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "comes with a model is never run"),
        ({"hidden_size": "wide"}, "config.json: hidden_size=wide has the wrong type"),
        ({"remove": ["vocab_size"]}, "config.json: vocab_size is missing"),
        ({"intermediate_size": 64}, r"gate_proj.weight is \[48, 32\], not \[64, 32\]"),
        ({"num_hidden_layers": 3}, "model.layers.2.* is missing"),
        ({"num_hidden_layers": 1}, "no place for model.layers.1"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
    ],
)
def test_what_would_change_the_maths_is_refused(folder, fields, message):
    edit_config(folder, **fields)
    with pytest.raises(InputError, match=message):
        model_from(run_of(folder))


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 3.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 300, "beta_fast": 32},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 6},
        {"rope_type": "yarn", "factor": 2.0, "rope_theta": 50.0},
    ],
)
def test_the_built_in_llama_scales_rope_as_transformers_does(folder, scaling):
    edit_config(folder, ["rope_parameters"], rope_scaling=scaling)
    assert builtin_shape(run_of(folder).model, folder, 48).rope_factor == scaling["factor"]
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens()).logits
    torch.testing.assert_close(materialize(run_of(folder))(tokens()), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["llama3", "gemma"])
def test_code_that_comes_with_a_known_family_is_reported_and_left_out(tmp_path, family):
    save_random(tmp_path, family)
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "own.Model"})
    built = model_from(run_of(tmp_path))
    assert "has an auto_map, whose code is not run" in built.notes[0]
    assert "auto_map" not in built.hub_config


def test_a_window_as_long_as_the_sequence_changes_nothing(tmp_path):
    expected = save_random(tmp_path, "mistral", sliding_window=48)(tokens()).logits
    torch.testing.assert_close(materialize(run_of(tmp_path))(tokens()), expected, rtol=0, atol=1e-4)


def test_a_stored_copy_of_a_tied_weight_must_be_equal(saved, folder):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, file)
    torch.testing.assert_close(materialize(run_of(folder))(tokens()), saved[1], rtol=0, atol=1e-4)
    save_file(tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]}, file)
    with pytest.raises(InputError, match="Set tie_word_embeddings to false"):
        model_from(run_of(folder))


def test_broken_folders_are_named(folder):
    def refused(message, name=folder):
        with pytest.raises(InputError, match=message):
            model_from(run_of(name))

    weights = folder / "model.safetensors"
    refused("no such folder", folder / "absent")
    refused("is a file", weights)
    weights.write_bytes(weights.read_bytes()[:-100])
    refused("cut short")
    weights.rename(folder / "pytorch_model.bin")
    refused("Convert its .bin files")
    assert model_from(run_of(folder), weights=False).vocab_size == 257
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "../w"}}))
    refused("a file in the same folder")
    (folder / "config.json").write_text('{\n"vocab_size": 3,,\n}')
    refused("config.json:2: not valid JSON")


def test_a_hub_id_downloads_only_what_is_missing(folder, tmp_path, monkeypatch):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).write_text("{}")
    with serving_hub(tmp_path / "cache", monkeypatch) as hub:
        commit = hub.push(folder)
        with pytest.raises(InputError, match="the hub did not give it: 404"):
            resolve_pretrained("owner/absent")
        cache = resolve_pretrained(NAME, weights=False)
        assert cache.name == commit and not (cache / "model.safetensors").exists()
        assert (resolve_pretrained(NAME) / "model.safetensors").exists()
        hub.requests.clear()
        assert resolve_pretrained(NAME) == cache
        assert not hub.requests
        for name in ("tokenizer.json", "chat_template.jinja"):
            (cache / name).unlink()
            assert (resolve_pretrained(NAME) / name).exists()


def test_a_revision_needs_a_hub_id(folder):
    with pytest.raises(InputError, match="is a folder, which has no revisions"):
        model_from(run_of(folder, revision="main"))
    with pytest.raises(InputError, match="revision has no effect"):
        make_run(model={"revision": "main"})


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gpt2", {}),
        ("gpt_neox", {}),  # Its output layer has another name in the files.
        ("llama3", {"mlp_bias": True}),
        ("mistral", {"sliding_window": 8}),
    ],
)
@pytest.mark.parametrize("target", [None, AUTO])
def test_other_models_load_through_the_transformers_code(tmp_path, family, fields, target):
    expected = save_random(tmp_path, family, torch.bfloat16, **fields)(tokens()).logits
    run = run_of(tmp_path, _target_=target)
    model = materialize(run).eval()
    assert torch.equal(model(tokens()).logits, expected)


@pytest.mark.long
def test_attention_that_the_config_wants_written_out_still_packs(tmp_path):
    save_random(tmp_path)
    edit_config(tmp_path, attn_implementation="eager")
    module = model_from(run_of(tmp_path, _target_=AUTO)).module
    step = Case(make=lambda: module, packed=True).graph(until="pack_documents")
    assert [node.args[6] is not None for node in step.nodes() if node.target is ops.attend] == [True] * 2


def test_args_change_the_config_of_a_pretrained_model(folder):
    model = materialize(run_of(folder, args={"hidden_act": "gelu"}))
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, hidden_act="gelu")
    assert torch.equal(model(tokens()).logits, expected(tokens()).logits)
    with pytest.raises(InputError, match="Did you mean hidden_act"):
        model_from(run_of(folder, args={"hiden_act": "gelu"}))


def test_experts_load_whether_they_are_stored_apart_or_stacked(tmp_path):
    reference = save_random(tmp_path / "apart", "mixtral")
    reference.save_pretrained(tmp_path / "stacked", save_original_format=False)
    for name in ("apart", "stacked"):
        torch.testing.assert_close(materialize(run_of(tmp_path / name)).state_dict(), reference.state_dict())
