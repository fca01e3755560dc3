import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from hyperlaunch.config.stored import to_plain
from hyperlaunch.config.yaml_file import dump_yaml
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.export import weights as exporting
from hyperlaunch.export.command import export
from hyperlaunch.run_folder.checkpoint.manifest import Progress
from hyperlaunch.run_folder.checkpoint.saver import Saver
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot, TensorSlice
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from tests.models.hub_folders import FAMILIES, SHAPE, edit_config, make_run, materialize, save_random, tokens
from tests.run_folder.saving import alone


def save_checkpoint(folder, run, model=None, precision="fp32"):
    """A run folder as training leaves it, with no process started."""
    model = model or materialize(run)
    folder.mkdir()
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    boxes = {
        name: [TensorSlice(tuple(tensor.shape), (0,) * tensor.ndim, tensor.detach())]
        for name, tensor in tensors.items()
        if name in model.state_dict()
    }
    progress, files = (
        Progress(3, 24, "data", {}, precision=precision),
        {"config.yaml": dump_yaml(to_plain(run))},
    )
    snapshot = Snapshot(progress, tensors=boxes, files=files)
    Saver(CheckpointStore(folder), 0, alone()).save(snapshot, background=False)
    return folder


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def save_tokenizer(folder, **settings):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "<end>": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings).save_pretrained(folder)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.long
def test_import_then_export_gives_the_same_tensors(tmp_path, family):
    source, out = tmp_path / "source", tmp_path / "out"
    reference = save_random(source, family, torch.bfloat16)
    export(save_checkpoint(tmp_path / "run", make_run(model={"pretrained": str(source)})), out)
    before, after = load_file(source / "model.safetensors"), load_file(out / "model.safetensors")
    torch.testing.assert_close(
        after, {name: tensor.float() for name, tensor in before.items()}, rtol=0, atol=0
    )
    model = load(out)
    assert torch.equal(model(tokens()).logits, reference(tokens()).logits)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == reference.config.tie_word_embeddings
    assert {file.name for file in out.iterdir()} == {"README.md", *(file.name for file in source.iterdir())}
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1


@pytest.mark.parametrize(
    "shape",
    [
        {"tie_embeddings": True, "rope_factor": 4, "rope_original_len": 32},
        {"rope_factor": 4, "rope_scaling": "yarn", "rope_original_len": 32},
        {"rope_factor": 4, "rope_scaling": "linear"},
        {"qkv_bias": True, "head_dim": 8},
        {"qk_norm": True},
        {"dim": 50, "head_dim": 8},
    ],
)
@pytest.mark.long
def test_transformers_computes_what_a_built_in_shape_does(tmp_path, shape):
    run = make_run(model={"dim": 32, "num_layers": 2, **shape})
    model = materialize(run)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float("norm" in name), 0.2)
    export(save_checkpoint(tmp_path / "run", run, model), tmp_path / "out")
    torch.testing.assert_close(load(tmp_path / "out")(tokens()).logits, model(tokens()), rtol=0, atol=1e-4)
    again = materialize(make_run(model={"pretrained": str(tmp_path / "out")}))
    assert torch.equal(again(tokens()), model(tokens()))


def test_a_transformers_class_exports_with_its_config(tmp_path):
    run = make_run(model={"_target_": "transformers.GemmaForCausalLM", "args": SHAPE})
    export(save_checkpoint(tmp_path / "run", run), tmp_path / "out")
    model = load(tmp_path / "out")
    assert model.config.use_cache
    assert torch.equal(model(tokens()).logits, materialize(run)(tokens()).logits)


def test_adapters_are_merged_and_large_models_are_sharded(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "SHARD_BYTES", 40_000)
    base = save_random(tmp_path / "source", "qwen2")
    run = make_run(model={"pretrained": str(tmp_path / "source")}, lora={"rank": 3, "alpha": 1})
    model = materialize(run)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_b"):
            torch.nn.init.normal_(parameter)
    export(save_checkpoint(tmp_path / "run", run, model), tmp_path / "out")
    logits = load(tmp_path / "out")(tokens()).logits
    torch.testing.assert_close(logits, model(tokens()), rtol=0, atol=1e-4)
    assert (logits - base(tokens()).logits).abs().max() > 0.1
    sizes = [sum(t.nbytes for t in load_file(file).values()) for file in tmp_path.glob("out/*.safetensors")]
    assert len(sizes) > 1
    assert max(sizes) <= 40_000


@pytest.mark.parametrize(
    ("precision", "asked", "dtype"),
    [("bf16", None, torch.bfloat16), ("bf16", "fp32", torch.float32), ("fp32", "fp16", torch.float16)],
)
def test_the_type_is_the_training_precision_unless_asked(tmp_path, precision, asked, dtype):
    run = make_run(model={"num_layers": 1})
    export(save_checkpoint(tmp_path / "run", run, precision=precision), tmp_path / "out", asked)
    expected = materialize(run).lm_head.weight.to(dtype)
    torch.testing.assert_close(load(tmp_path / "out").lm_head.weight, expected, rtol=0, atol=0)


def test_a_run_on_bytes_gets_a_tokenizer_of_bytes(tmp_path):
    export(save_checkpoint(tmp_path / "run", make_run(model={"num_layers": 1})), tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    text = "".join(map(chr, range(0x200))) + "語 ."
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert (
        tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "user: Hi\n\n"
    )


@pytest.mark.parametrize("replaced", [None, "tokenizer", "chat_template"])
@pytest.mark.long
def test_the_tokenizer_and_template_are_those_of_training(tmp_path, replaced):
    source, out = tmp_path / "source", tmp_path / "out"
    save_random(source, eos_token_id=0)
    save_tokenizer(source, eos_token="?", chat_template="own")
    save_tokenizer(tmp_path / "tokenizer", eos_token="<end>", chat_template="tokenizer")
    (tmp_path / "chat_template").write_text("chat_template")
    data = {replaced: str(tmp_path / replaced)} if replaced else {}
    export(save_checkpoint(tmp_path / "run", make_run(model={"pretrained": str(source)}, data=data)), out)
    tokenizer, end = transformers.AutoTokenizer.from_pretrained(out), 2 if replaced == "tokenizer" else 0
    assert (tokenizer.chat_template, tokenizer.encode("a b")) == (replaced or "own", [1, 0])
    assert tokenizer.eos_token_id == end
    for name in ("config.json", "generation_config.json"):
        assert json.loads((out / name).read_text())["eos_token_id"] == end


@pytest.mark.parametrize("replaced", [None, "tokenizer", "chat_template"])
@pytest.mark.parametrize(("closer", "stops"), [("<end>", [0, 2]), ("?", 0), ("", 0)])
@pytest.mark.long
def test_generation_stops_where_the_template_ends_a_turn(tmp_path, replaced, closer, stops):
    source, out = tmp_path / "source", tmp_path / "out"
    template = "{% for message in messages %}{{ message.content }}" + closer + " {% endfor %}"
    settings = {"eos_token": "?", "additional_special_tokens": ["<end>"]}
    save_random(source, eos_token_id=0)
    save_tokenizer(source, chat_template=None if replaced else template, **settings)
    save_tokenizer(tmp_path / "tokenizer", chat_template=template, **settings)
    (tmp_path / "chat_template").write_text(template)
    data = {replaced: str(tmp_path / replaced)} if replaced else {}
    run = make_run(model={"pretrained": str(source)}, data=data)
    export(save_checkpoint(tmp_path / "run", run), out)
    model = load(out)
    assert model.generation_config.eos_token_id == model.config.eos_token_id == stops


def test_a_model_that_transformers_lacks_exports_its_weights(tmp_path, capsys):
    run = make_run(model={"kind": "shift", "num_layers": 1})
    export(save_checkpoint(tmp_path / "run", run), tmp_path / "out")
    weights = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(weights, dict(materialize(run).state_dict()), rtol=0, atol=0)
    assert "no config.json" in capsys.readouterr().out


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(tmp_path, monkeypatch):
    source, out = tmp_path / "source", tmp_path / "out"
    save_random(source)
    run = make_run(model={"pretrained": str(source)})
    model = materialize(run)
    model.model.norm.weight.data[0] = 1e6
    folder, before = (
        save_checkpoint(tmp_path / "run", run, model),
        (source / "model.safetensors").read_bytes(),
    )
    for occupied in (source, source / "model.safetensors"):
        with pytest.raises(InputError, match="not an empty folder"):
            export(folder, occupied)
    assert (source / "model.safetensors").read_bytes() == before
    with pytest.raises(InputError, match="beyond the range of fp16"):
        export(folder, out, "fp16")
    assert not out.exists()

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    out.mkdir()
    monkeypatch.setattr(exporting, "save_file", full_disk)
    with pytest.raises(HyperlaunchError, match="No space left"):
        export(folder, out)
    assert not any(out.iterdir())
    edit_config(source, num_hidden_layers=1)
    with pytest.raises(InputError, match="no longer matches"):
        export(folder, out)
