"""Families of `transformers` that train by `model.pretrained` alone, also from inside a multimodal model."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from hyperlaunch.models.vocabulary import grow_vocabulary
from hyperlaunch.tasks.build import model_of
from tests.family_trial import try_family
from tests.models.hub_folders import edit_config, tokens
from tests.pairwise import slow, slow_except
from tests.published import save_published
from tests.tiny_families import save_tiny
from tests.train.tuning import assert_same_logits, load_model, tune, tuning_run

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


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        *(slow(name, "whole lora") for name in ("Llama 4 Scout", "Gemma 4 26B-A4B")),
        *(slow(name, "lora") for name in ("Gemma 3n", "Mistral Small 3")),
        *(slow(name, "compiled lora") for name in ("Phi-4-mini", "Qwen3.5", "Nemotron 3 Nano")),
        slow("Llama 4 Maverick", "ep"),
        slow("Gemma 4 26B-A4B", "tp cp"),
        slow("Phi-4-mini", "tp cp"),
        ("Ministral 3", "lora"),
    ],
)
def test_a_published_model_trains_packed_and_loads_again_on_its_own_class(name, layouts):
    outcomes = try_family(name, layouts.split())
    assert [outcomes.get(layout, outcomes["reference"]) for layout in layouts.split()] == [
        ("yes", "") for _ in layouts.split()
    ]


@pytest.mark.slow
def test_new_tokens_are_refused_where_they_would_be_read_as_sound(tmp_path):
    save_published("Gemma 3n", tmp_path / "base")
    built = model_of(Job(tuning_run(tmp_path, "run")))
    with pytest.raises(InputError, match="as pictures or sound"):
        grow_vocabulary(built, built.vocab_size + 1)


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
