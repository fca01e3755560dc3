"""Checkpoints in FP8 and MXFP4 load, train and export."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from hyperlaunch.config.compose import compose
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import write_export
from hyperlaunch.models.pretrained.tensors import TensorFiles
from hyperlaunch.nn.slices import slices
from tests.models.hub_folders import edit_config, materialize, save_random
from tests.models.quantizing import in_fp4, in_fp8, in_mxfp4, rewrite
from tests.published import save_published
from tests.train.runs import column
from tests.train.tuning import load_model, tune

pytestmark = pytest.mark.long

BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
BY_ROW = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": {"weights": {"strategy": "channel", "block_structure": None}}},
}
EXPERTS = {"num_experts_per_tok": 2, "head_dim": 8}
# The family, its fields, the quantization_config, and how a tensor is stored.
PUBLISHED = {
    "qwen": (
        "qwen3_moe",
        {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 16},
        BLOCKS,
        in_fp8((16, 16)),
    ),
    # The last block is cut short. 24 rows would also divide into two even blocks, of 12.
    "cut_short": ("llama2", {"intermediate_size": 24}, BLOCKS, in_fp8((16, 16))),
    "ministral": (
        "mistral",
        {},
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        in_fp8((None, None), more=["activation_scale"]),
    ),
    "glm": ("llama2", {}, BY_ROW, in_fp8((1, None), "_scale", ["input_scale"])),
    "gpt_oss": (
        "gpt_oss",
        {**EXPERTS, "num_local_experts": 4, "intermediate_size": 64, "sliding_window": 4},
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
        in_mxfp4,
    ),
}


def publish(folder, name):
    """Writes base/, quantized, and plain/, which has the same values."""
    family, fields, settings, encode = PUBLISHED[name]
    for each in ("base", "plain"):
        save_random(folder / each, family, **fields)
    values = rewrite(folder / "base", settings, encode)
    save_file({k: x.contiguous() for k, x in values.items()}, folder / "plain/model.safetensors")
    return values


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_box_has_the_values_that_the_codes_stand_for(name, tmp_path):
    values = publish(tmp_path, name)
    files = TensorFiles("test", [tmp_path / "base/model.safetensors"])
    assert len(files.quantized) >= 4 and sorted(files.stored_names) == sorted(values)
    for stored in files.quantized:
        offsets = [size // 3 for size in values[stored].shape]
        box = torch.empty([size // 2 for size in values[stored].shape])
        files.fill(stored, offsets, box)
        assert box.equal(values[stored][slices(offsets, box.shape)])
        assert files.whole(stored).equal(values[stored])


@pytest.mark.parametrize("name", ["qwen", "gpt_oss"])
def test_the_model_is_the_one_that_transformers_loads(name, tmp_path):
    publish(tmp_path, name)
    ours = materialize(compose([f"model.pretrained={tmp_path}/base"])).state_dict()
    theirs = {name: x.float() for name, x in load_model(tmp_path / "base").state_dict().items()}
    torch.testing.assert_close(dict(ours), theirs, rtol=0, atol=0)


def test_experts_in_four_bits_beside_fp8(tmp_path):
    """As DeepSeek V4 has them."""
    pairs, exponents, values = in_fp4(torch.randn(6, 64, generator=torch.Generator().manual_seed(0)))
    stored = {
        "w1.weight": pairs.flatten(1).view(torch.int8),
        "w1.scale": exponents.view(torch.float8_e8m0fnu),
    }
    save_file(stored, tmp_path / "model.safetensors")
    files = TensorFiles("test", [tmp_path / "model.safetensors"])
    assert files.read("w1.weight", (1, 7), (4, 40)).equal(values[1:5, 7:47])


@pytest.mark.parametrize("name", [pytest.param("cut_short", marks=pytest.mark.slow), "gpt_oss"])
def test_a_run_resumes_and_exports_as_from_plain_weights(name, tmp_path):
    publish(tmp_path, name)
    said = tune(tmp_path, "run", "lora.rank=2", "lr_schedule.kind=constant", "train.steps=1")
    tune(tmp_path, "run", "lora.rank=2", "lr_schedule.kind=constant")
    tune(tmp_path, "other", "lora.rank=2", "lr_schedule.kind=constant", f"model.pretrained={tmp_path}/plain")
    assert "expanded as they are read" in said
    assert column(tmp_path / "run") == column(tmp_path / "other")
    for out, adapter in (("merged", False), ("adapter", True)):
        assert "has the loss" in write_export(tmp_path / "run", tmp_path / out, adapter=adapter)[-1]
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    plain, merged = (load_file(tmp_path / each / "model.safetensors") for each in ("plain", "merged"))
    assert merged.keys() == plain.keys()


@pytest.mark.slow
def test_a_layer_that_is_only_copied_is_exported_in_the_type_of_the_rest(tmp_path):
    """DeepSeek's for speculative decoding has 11 billion weights."""
    save_published("DeepSeek-V3", tmp_path / "base")
    values = rewrite(tmp_path / "base", BLOCKS, lambda name, x: in_fp8((16, 16))(name, x.float()))
    tune(tmp_path, "run", "lora.rank=2", "train.steps=1")
    write_export(tmp_path / "run", tmp_path / "out", dtype="bf16")
    name = "model.layers.2.eh_proj.weight"
    copied = load_file(tmp_path / "out/model.safetensors")[name]
    torch.testing.assert_close(copied, values[name].bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq"}, "of awq, and only FP8"),
        (BY_ROW | {"format": "pack-quantized"}, "pack-quantized"),
        (BY_ROW | {"transform_config": {"config_groups": {}}}, "transformed"),
        (BLOCKS | {"weight_block_size": [8, 8]}, "weight_block_size in config.json does not explain"),
    ],
)
def test_what_cannot_be_read_is_refused(settings, message, tmp_path):
    publish(tmp_path, "cut_short")
    edit_config(tmp_path / "base", quantization_config=settings)
    with pytest.raises(InputError, match=message):
        materialize(compose([f"model.pretrained={tmp_path}/base"]))
