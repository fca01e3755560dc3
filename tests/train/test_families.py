"""Families of `transformers` that train by `model.pretrained` alone, also from inside a multimodal model."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from tests.family_trial import try_family
from tests.models.hub_folders import edit_config, tokens
from tests.pairwise import slow, slow_except
from tests.tiny_families import save_tiny
from tests.train.tuning import assert_same_logits, load_model, tune

pytestmark = pytest.mark.long

MULTIMODAL = ["gemma3", "qwen3_5"]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "layouts"),
    [slow("gpt_neox", "tp"), slow("gpt2", "packed tp"), slow("gemma2", "packed cp"), ("gemma3", "pp")],
)
def test_a_family_trains_as_in_transformers(family, layouts):
    expected = {"reference": ("attention", ""), **dict.fromkeys(layouts.split(), ("yes", ""))}
    assert try_family(family, layouts.split()) == expected


@pytest.mark.slow
@pytest.mark.ranks
def test_a_family_with_state_trains_unpacked_and_says_why():
    outcomes = try_family("qwen3_5", ["fsdp", "packed"])
    assert [word for word, _ in outcomes.values()] == ["state", "yes", "off"]
    assert "Packing is off" in outcomes["packed"][1]


@pytest.mark.parametrize("family", slow_except(["gpt_neox", *MULTIMODAL], "gemma3"))
def test_an_export_has_the_names_of_its_base_and_the_other_parts_untouched(tmp_path, family):
    save_tiny(family, tmp_path / "base")
    (tmp_path / "base/preprocessor_config.json").write_text("{}")
    tune(tmp_path, "run", "optimizer.weight_decay=0.1")
    export(tmp_path / "run", tmp_path / "out")
    assert (tmp_path / "out/preprocessor_config.json").exists() == (family in MULTIMODAL)
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "out"))
    assert after.keys() == before.keys()
    for name, tensor in before.items():
        is_text = not any(word in name for word in ("vision", "visual", "multi_modal"))
        assert torch.equal(after[name], tensor) != is_text, name
    configs = [json.loads((tmp_path / name / "config.json").read_text()) for name in ("base", "out")]
    for field in ("model_type", "architectures", "vision_config"):
        assert configs[0].get(field) == configs[1].get(field)


@pytest.mark.parametrize("family", slow_except(MULTIMODAL, "qwen3_5"))
def test_an_adapter_of_the_text_model_loads_in_peft(tmp_path, family):
    save_tiny(family, tmp_path / "base")
    tune(tmp_path, "run", "lora.rank=2")
    export(tmp_path / "run", tmp_path / "merged")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    merged, batch = load_model(tmp_path / "merged"), tokens(length=8)
    assert not torch.allclose(merged(batch).logits, load_model(tmp_path / "base")(batch).logits, atol=1e-2)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    assert_same_logits(peft.PeftModel.from_pretrained(whole, tmp_path / "adapter"), merged, batch)
    if type(merged) is not type(whole):  # No tensor would load, and that must not pass in silence.
        with pytest.raises(ValueError, match="not found"):
            peft.PeftModel.from_pretrained(load_model(tmp_path / "base"), tmp_path / "adapter")


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_layer_too_many_does_not_pass_for_another_part(tmp_path, family):
    save_tiny(family, tmp_path / "base")
    text = transformers.AutoConfig.from_pretrained(tmp_path / "base").text_config.to_diff_dict()
    shallow = {"num_hidden_layers": 1, "layer_types": text["layer_types"][:1]}
    edit_config(tmp_path / "base", text_config=text | shallow)
    with pytest.raises(InputError, match=r"no place for .*layers\.1\."):
        tune(tmp_path, "run")
