"""Adapters on their way to PEFT and back."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file

from hyperlaunch.config.stored import load_run
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from tests.models.hub_folders import materialize, save_random, tokens
from tests.train.runs import column
from tests.train.test_export import save_checkpoint
from tests.train.tuning import assert_same_logits, load_model, save_peft_adapter, tune, tuning_run

pytestmark = [pytest.mark.usefixtures("eager"), pytest.mark.long]
TIED, UNTIED = "llama3", "qwen3"


def with_adapter(base, adapter):
    return peft.PeftModel.from_pretrained(load_model(base), adapter)


@pytest.mark.filterwarnings("error::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "keys", "whole"),
    [
        (TIED, ["lora.alpha=5", "lora.rank_stabilized=true"], None),
        (TIED, ["lora.also_train=[lm_head]", "lora.targets=[layers.1.mlp]"], "lm_head model.embed_tokens"),
        (UNTIED, ["lora.also_train=[embed_tokens,norm]"], "model.embed_tokens model.norm"),
    ],
)
def test_peft_loads_the_adapter_and_a_new_run_goes_on_from_it(tmp_path, family, keys, whole):
    base = save_random(tmp_path / "base", family)
    tune(tmp_path, "run", "lora.rank=3", *keys)
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    export(tmp_path / "run", tmp_path / "merged")
    adapted, merged = with_adapter(tmp_path / "base", tmp_path / "adapter"), load_model(tmp_path / "merged")
    assert_same_logits(adapted, merged, tokens())
    assert (merged(tokens()).logits - base(tokens()).logits).abs().max() > 0.1
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert config["modules_to_save"] == (whole and whole.split())
    assert config["base_model_name_or_path"] == str(tmp_path / "base")

    tune(tmp_path, "again", f"lora.init_from={tmp_path / 'adapter'}", "train.steps=0")
    export(tmp_path / "again", tmp_path / "same", adapter=True)
    before, after = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("adapter", "same"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert json.loads((tmp_path / "same/adapter_config.json").read_text()) == config


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (TIED, {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1}),
        (TIED, {"target_modules": r".*\.0\..*_proj", "modules_to_save": ["embed_tokens"], "tie": True}),
        (UNTIED, {"target_modules": ["v_proj", "nothing"], "layers_to_transform": [1], "lora_alpha": 3}),
        (UNTIED, {"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["embed_tokens", "score"]}),
    ],
)
def test_a_run_starts_from_an_adapter_that_peft_wrote(tmp_path, family, settings):
    save_random(tmp_path / "base", family)
    settings = dict(settings)
    theirs = save_peft_adapter(
        tmp_path / "base",
        tmp_path / "adapter",
        r=2,
        ensure_weight_tying=settings.pop("tie", False),
        **settings,
    )
    keys = (f"lora.init_from={tmp_path / 'adapter'}",)
    assert "Starting from the adapter" in tune(tmp_path, "run", *keys, "train.steps=0")
    assert load_run(tmp_path / "run").lora.dropout == settings.get("lora_dropout", 0)
    shutil.rmtree(tmp_path / "adapter")  # The run no longer needs it.
    export(tmp_path / "run", tmp_path / "merged")
    assert_same_logits(load_model(tmp_path / "merged"), theirs, tokens())
    export(tmp_path / "run", tmp_path / "ours", adapter=True)
    assert_same_logits(with_adapter(tmp_path / "base", tmp_path / "ours"), theirs, tokens())
    assert "Resuming after step 0" in tune(tmp_path, "run", *keys, "train.steps=1")


def test_an_adapter_for_another_base_is_refused(tmp_path):
    save_random(tmp_path / "base")
    save_peft_adapter(tmp_path / "base", tmp_path / "theirs", r=2, target_modules=["q_proj"])
    tune(tmp_path, "first", "lora.rank=2", "train.steps=0")
    export(tmp_path / "first", tmp_path / "ours", adapter=True)
    shutil.copytree(tmp_path / "base", tmp_path / "copy")
    twin = load_model(tmp_path / "base")
    twin.model.layers[1].self_attn.q_proj.weight.data[3, 3] += 0.5
    twin.save_pretrained(tmp_path / "twin")
    for name, fields in {"wider": {"hidden_size": 64}, "deeper": {"num_hidden_layers": 3}}.items():
        save_random(tmp_path / name, **fields)

    for adapter in ("theirs", "ours"):

        def start(model, *keys, adapter=adapter):
            given = (f"lora.init_from={tmp_path / adapter}", f"model.pretrained={tmp_path / model}", *keys)
            return tune(tmp_path, f"{adapter}-{model}", "train.steps=0", *given)

        start("copy")
        with pytest.raises(InputError, match=r"does not fit this model: .* is \[2, 32\] there and \[2, 64\]"):
            start("wider")
        with pytest.raises(InputError, match=r"does not fit this model: it has nothing for model\.layers\.2"):
            start("deeper")
        with pytest.raises(InputError, match=f"was made for {tmp_path / 'base'}, and this run has"):
            start("twin")
        assert "was made for" in start("twin", "checkpoint.allow_changes=true")


def test_a_base_that_is_not_at_hand_is_compared_by_name(tmp_path):
    save_random(tmp_path / "base")
    save_peft_adapter(tmp_path / "base", tmp_path / "adapter", r=2, target_modules=["q_proj"])
    keys = (f"lora.init_from={tmp_path / 'adapter'}", "train.steps=0")
    edit_adapter(tmp_path, base_model_name_or_path="someone/base-instruct")
    with pytest.raises(InputError, match="was made for someone/base-instruct"):
        tune(tmp_path, "run", *keys)
    edit_adapter(tmp_path, base_model_name_or_path="someone/Base")
    assert "is taken for it by its name" in tune(tmp_path, "run", *keys)


def edit_adapter(folder, **fields):
    file = folder / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def test_what_cannot_be_honoured_is_refused(tmp_path):
    save_random(tmp_path / "base")
    adapter = tmp_path / "adapter"
    save_peft_adapter(tmp_path / "base", adapter, r=2, target_modules=["q_proj"])
    original = (adapter / "adapter_config.json").read_text()

    def refused(message, *keys):
        with pytest.raises(InputError, match=message):
            tune(tmp_path, "run", f"lora.init_from={adapter}", *keys)

    for field, value in {
        "use_dora": True,
        "bias": "all",
        "peft_type": "IA3",
        "init_lora_weights": "pissa",
        "alpha_pattern": {"q_proj": 4},
        "a_later_invention": 1,
        "r": "two",
    }.items():
        edit_adapter(tmp_path, **{field: value})
        refused(f"adapter_config.json.* {field}=")
        (adapter / "adapter_config.json").write_text(original)
    refused("lora.rank=4, and the adapter .* was made with 2", "lora.rank=4")
    refused("has nothing for", "lora.targets=[q_proj,v_proj]")
    refused("there is no such folder", f"lora.init_from={tmp_path / 'absent'}")
    refused("has no adapter_config.json", f"lora.init_from={tmp_path / 'base'}")
    (adapter / "adapter_model.safetensors").write_text("version https://git-lfs")
    refused("cut short, or a Git LFS pointer")
    for whole in (["lm_head"], ["lm_head", "embed_tokens"]):
        save_peft_adapter(tmp_path / "base", adapter, r=2, target_modules=["q_proj"], modules_to_save=whole)
        refused("apart, and this model ties them")
    assert not (tmp_path / "run/checkpoints").exists() or not any((tmp_path / "run/checkpoints").iterdir())


def test_an_adapter_names_its_base_only_if_the_frozen_weights_are_its(tmp_path, capsys):
    def base_of(name):
        export(tmp_path / name, tmp_path / f"{name}-adapter", adapter=True)
        config = json.loads((tmp_path / f"{name}-adapter/adapter_config.json").read_text())
        return config["base_model_name_or_path"], config["modules_to_save"]

    save_random(tmp_path / "base")
    tune(tmp_path, "full", "train.steps=1")
    with pytest.raises(InputError, match="trained no adapter"):
        base_of("full")
    tune(tmp_path, "on-top", "lora.rank=2", f"checkpoint.init_from={tmp_path / 'full'}")
    assert base_of("on-top") == (None, None)
    assert "The adapter names no base" in capsys.readouterr().out
    assert column(tmp_path / "on-top")[0] < column(tmp_path / "full")[0]

    # As in format 1, this checkpoint holds the frozen weights too, rounded for compute.
    run = tuning_run(tmp_path, "whole", "lora.rank=2")
    save_checkpoint(tmp_path / "whole", run, materialize(run).bfloat16())
    assert base_of("whole") == (str(tmp_path / "base"), None)
