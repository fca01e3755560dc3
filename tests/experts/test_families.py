"""Mixtures of `transformers` and the built-in ones, on their way in and out."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from hyperlaunch.objectives.next_token import NEXT_TOKEN
from hyperlaunch.tasks.build import model_of
from tests.family_trial import EXPERT_LAYOUTS, MIXTURES, try_family
from tests.models.hub_folders import edit_config, tokens
from tests.pairwise import slow, slow_except
from tests.tiny_families import save_tiny
from tests.train.runs import rows
from tests.train.tuning import assert_same_logits, load_model, save_peft_adapter, tune

pytestmark = pytest.mark.long

EVERY_PART = "model=tiny_moe model.num_dense_layers=1 model.num_expert_groups=2 model.routed_scale=2"
BUILT_IN = {
    "mixtral": "model.num_experts=4",
    "qwen3_moe": "model.num_experts=4 model.qk_norm=true model.num_dense_layers=1",
    "glm4_moe": f"{EVERY_PART} model.qkv_bias=true moe.bias_rate=0.1",
    "deepseek_v3": f"{EVERY_PART} model.kv_rank=8 model.query_rank=8 model.rope_dim=4 model.num_kv_heads=4",
}


def our_logits(run_keys, batch):
    """Of the model that these keys build, through the plain statement of the routed experts."""
    built = model_of(Job(compose(run_keys)))
    model_with_loss = type(NEXT_TOKEN)(lambda model, batch: model(batch)).beside(built.module)
    state = {name: torch.empty_like(x, device="cpu") for name, x in model_with_loss.named_state().items()}
    for name, x in state.items():
        built.fill(name, (0,) * x.dim(), x)
    output = model_with_loss.call(state, batch)
    return getattr(output, "logits", output)


@pytest.mark.parametrize("family", slow_except(MIXTURES, "qwen2_moe"))
def test_a_family_loads_as_it_lies_on_disk_and_is_exported_so(tmp_path, family):
    save_tiny(family, tmp_path / "base")
    batch = tokens(length=12)
    found = our_logits([f"model.pretrained={tmp_path / 'base'}"], batch)
    torch.testing.assert_close(found, load_model(tmp_path / "base")(batch).logits, rtol=0, atol=1e-5)
    tune(tmp_path, "run", "optimizer.lr=0", "train.steps=1", "moe.aux_loss_weight=0.1")
    export(tmp_path / "run", tmp_path / "out")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "out"))
    assert any(".experts.7." in name for name in before) == (family != "gpt_oss")
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.slow
def test_the_routers_loss_that_a_config_asks_for_is_the_default(tmp_path):
    save_tiny("mixtral", tmp_path / "base")
    edit_config(tmp_path / "base", output_router_logits=True, router_aux_loss_coef=0.5)
    assert "moe.aux_loss_weight is 0.5" in tune(tmp_path, "default", "train.steps=1")
    tune(tmp_path, "off", "train.steps=1", "moe.aux_loss_weight=0")
    (default,), (off,) = rows(tmp_path / "default"), rows(tmp_path / "off")
    assert "moe_aux_loss" not in off and default["moe_aux_loss"] > 0.9
    assert default["loss"] == pytest.approx(off["loss"] + 0.5 * default["moe_aux_loss"])
    with pytest.raises(InputError, match=r"give its weight as moe.aux_loss_weight"):
        tune(tmp_path, "named", "+objective.aux_losses.aux_loss=0.01")


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layouts"),
    [("gpt_oss", ["ep_packed"]), *((family, list(EXPERT_LAYOUTS)) for family in MIXTURES)],
)
def test_a_family_trains_as_in_transformers(family, layouts):
    assert try_family(family, layouts) == {
        "reference": ("attention", ""),
        **dict.fromkeys(layouts, ("yes", "")),
    }


@pytest.mark.parametrize("family", slow_except(BUILT_IN, "deepseek_v3"))
def test_a_built_in_mixture_is_exported_as_its_family(tmp_path, family):
    keys = [*BUILT_IN[family].split(), "model.dim=32", "model.num_layers=2", "model.expert_dim=8"]
    tune(tmp_path, "run", "model.pretrained=null", *keys)
    export(tmp_path / "run", tmp_path / "out")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert model.config.model_type == family and not any(report.values())
    built, batch = model_of(Job(compose(keys))).module.to_empty(device="cpu"), tokens(length=12)
    built.load_state_dict(model.state_dict())
    built.model.frequencies = model.model.rotary_emb.inv_freq
    torch.testing.assert_close(built(batch), model(batch).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("family", "keys"), [slow("glm4_moe", ["moe.bias_rate=0.1"]), ("gpt_oss", [])])
def test_lora_adapts_the_experts_and_peft_loads_that(tmp_path, family, keys):
    save_tiny(family, tmp_path / "base")
    assert "does not adapt" not in tune(tmp_path, "run", "lora.rank=2", *keys)
    export(tmp_path / "run", tmp_path / "merged")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    merged, base = load_model(tmp_path / "merged"), load_model(tmp_path / "base")
    for name in ("gate_up_proj", "down_proj"):
        before, after = (getattr(x.model.layers[1].mlp.experts, name) for x in (base, merged))
        assert (after - before).flatten(1).norm(dim=1).count_nonzero() > 4
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), merged, tokens(length=8))
    tune(tmp_path, "again", f"lora.init_from={tmp_path / 'adapter'}", "optimizer.lr=0", "train.steps=1")
    export(tmp_path / "again", tmp_path / "same")
    assert_same_logits(load_model(tmp_path / "same"), merged, tokens(length=8))


@pytest.mark.slow
def test_an_adapter_of_experts_that_peft_wrote_is_continued(tmp_path):
    save_tiny("qwen3_moe", tmp_path / "base")
    stacks = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
    theirs = save_peft_adapter(
        tmp_path / "base", tmp_path / "theirs", r=2, target_modules=["q_proj"], target_parameters=stacks
    )
    tune(tmp_path, "run", f"lora.init_from={tmp_path / 'theirs'}", "optimizer.lr=0", "train.steps=1")
    export(tmp_path / "run", tmp_path / "merged")
    assert_same_logits(load_model(tmp_path / "merged"), theirs, tokens(length=8))


@pytest.mark.parametrize(
    ("targets", "is_skipped"), [("[q_proj]", True), ("[w1,w3]", False), slow("[up_proj]", False)]
)
def test_lora_says_so_if_it_leaves_the_experts_out(tmp_path, targets, is_skipped):
    keys = (
        "model.pretrained=null",
        "model.num_experts=4",
        "model.dim=16",
        "model.num_layers=2",
        "train.steps=1",
    )
    said = tune(tmp_path, "run", *keys, "lora.rank=2", f"lora.targets={targets}")
    assert ("LoRA does not adapt the routed experts of 2 layers" in said) == is_skipped
    index = json.loads(next(tmp_path.glob("run/checkpoints/*/index.json")).read_text())
    assert ("model.layers.0.mlp.experts.gate_up_proj_lora_b" in index) != is_skipped
