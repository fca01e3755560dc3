import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.places import group_files, recipe_files
from hyperlaunch.config.schema.checks import check_layout, usable_node_counts
from hyperlaunch.config.schema.hardware import known_hardware
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.errors import InputError

MESHES = {
    "tiny": [Mesh(fsdp=size) for size in (1, 2, 3, 4, 6)],
    "tiny_moe": [Mesh(fsdp=2)],
    "qwen3_30b_a3b": [Mesh(fsdp=2, ep=8)],
    "deepseek_v3": [Mesh(pp=8, ep=32)],
    "shift": [Mesh(cp=2)],
    "smollm2_135m": [Mesh(), Mesh(fsdp=2)],
    "llama1b": [Mesh(), Mesh(fsdp=8)],
    "llama8b": [Mesh(), Mesh(fsdp=8)],
    "llama8b_sft": [Mesh(fsdp=8)],
    "smollm2_135m_dpo": [Mesh(), Mesh(fsdp=2)],
    "llama8b_dpo": [Mesh(fsdp=8)],
    "llama8b_lora": [Mesh(), Mesh(fsdp=8)],
    "llama8b_qlora": [Mesh(), Mesh(fsdp=2)],
    "qwen3_4b_grpo": [Mesh(fsdp=8)],
    "qwen3_5_4b_lora": [Mesh(), Mesh(fsdp=8)],
    "qwen3_5_35b_a3b": [Mesh(ep=8)],
    "gemma3_4b_pictures": [Mesh(fsdp=size) for size in (1, 2, 4, 8)],
    "gemma4_e4b_lora": [Mesh(), Mesh(fsdp=8)],
    "gpt_oss_20b_lora": [Mesh(), Mesh(fsdp=8)],
    "llama70b": [Mesh(pp=4, fsdp=16), Mesh(pp=4, fsdp=128)],
}


@pytest.mark.long
def test_every_recipe_fits_the_machines_that_it_is_for():
    assert set(recipe_files()) == set(MESHES)
    for name, meshes in MESHES.items():
        run = compose([f"+recipe={name}"])
        assert [check_layout(run, mesh.world_size) for mesh in meshes] == meshes


def test_the_70b_recipe_keeps_its_pipeline_busy_on_64_nodes():
    run = compose(["+recipe=llama70b"])
    pp, count = run.pass_config.pp, run.batch_shape(packed=False).num_micro_batches(check_layout(run, 512))
    assert (pp.stages - 1) / (count * pp.chunks) < 0.1


def test_the_tiny_recipe_has_every_pass_at_work():
    run = compose(["+recipe=tiny"])
    config = run.pass_config
    assert config.fsdp.reshard_after_forward and config.overlap.enabled and config.bucketing.enabled
    assert (config.inductor.mode, config.passes.disable) == ("auto", ())
    assert run.batch_shape(packed=False).num_micro_batches(check_layout(run, 2)) > 1


@pytest.mark.parametrize(
    ("overrides", "world_size", "message"),
    [
        ("pp.stages=5", 5, "needs 5 layers, and the model has 4. Use 4 or less."),
        ("pp.stages=2 pp.chunks=3 pp.schedule=interleaved", 2, "Use a product of 4 or less."),
        ("pp.stages=4 train.global_batch_size=2", 4, "Use 4 or more, or pp.schedule=gpipe."),
        ("pp.stages=2", 3, "needs a multiple of 2 ranks, and there are 3. Use 2 or 4 ranks"),
        ("train.global_batch_size=12 train.micro_batch_size=2", 4, "Use 8 or 16."),
        ("tp.size=2", 10**15 + 1, "product is one of 1, 7, 11, 13,"),
        ("tp.size=3", 3, "model.num_heads=4 does not divide by tp.size=3"),
        ("model=llama8b tp.size=3", 3, "Use a tp.size among 1, 2, 4, 8, 16, 32."),
    ],
)
def test_an_impossible_layout_is_refused_with_values_that_work(overrides, world_size, message):
    with pytest.raises(InputError) as refusal:
        check_layout(compose(overrides.split()), world_size)
    assert message in str(refusal.value)


@pytest.mark.parametrize("model", ["model.pretrained=org/name", "model._target_=my.Net"])
def test_the_default_shape_says_nothing_about_other_models(model):
    assert check_layout(compose([model, "tp.size=3", "pp.stages=8"]), 24) == Mesh(pp=8, tp=3)


def test_a_range_keeps_the_node_counts_that_share_the_batch():
    run = compose(["launch.nnodes=1:6", "train.global_batch_size=8", "train.micro_batch_size=1"])
    assert usable_node_counts(run, 2) == [1, 2, 4]
    with pytest.raises(InputError, match="global_batch_size=8"):
        usable_node_counts(run, 3)


def test_known_devices():
    names = {"a100": "A100-SXM4-80GB", "h100": "H100 80GB HBM3", "h200": "H200", "b200": "B200"}
    alone = {"t4": "T4", "l4": "L4", "rtx4090": "GeForce RTX 4090", "rtx5090": "GeForce RTX 5090"}
    assert set(group_files("hardware")) == {*names, *alone, "cpu"}
    for name, device in (names | alone).items():
        hardware = known_hardware(f"NVIDIA {device}")
        assert hardware == compose([f"hardware={name}"]).hardware
        assert (hardware.name, hardware.device) == (name, "cuda")
        assert hardware.devices_per_node == (1 if name in alone else 8)
    for other in ("H100 PCIe", "H200 NVL", "GH200 480GB", "GB200", "H100 80GB HBM3 MIG 1g.10gb", "RTX A1000"):
        assert known_hardware(f"NVIDIA {other}") is None
