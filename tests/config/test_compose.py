from pathlib import Path

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.errors import InputError


def refusal(*overrides):
    with pytest.raises(InputError) as caught:
        compose(overrides)
    return str(caught.value)


def test_overrides_win_over_the_recipe_wherever_they_stand():
    run = compose(["train.seq_len=64", "+recipe=llama8b", "fsdp.reshard_after_forward=off"])
    assert (run.train.seq_len, run.model.num_layers, run.optimizer.weight_decay) == (64, 32, 0.1)
    assert run.pass_config.fsdp.reshard_after_forward is False
    assert run.hardware is None


def test_each_launch_gets_a_new_folder_unless_one_is_named(tmp_path):
    first, second = compose(["recipe=tiny"]), compose(["recipe=tiny", "run.dir=x", "run.dir=null"])
    assert first.run.dir != second.run.dir
    assert Path(first.run.dir).parent == tmp_path / "runs" and second.dir_is_generated
    assert not compose(["run.dir=x"]).dir_is_generated
    assert not list(tmp_path.iterdir())


def test_recipes_extend_recipes_in_order(write):
    write("defaults: [tiny]\ntrain: {steps: 1, seq_len: 8}\nrun.seed: 1\n", "team/base.yaml")
    write("train: {steps: 2}\nlog.every: 5\n", "shared.yml")
    run = compose([write("defaults: [base, ../shared.yml]\nrun.seed: 3\n", "team/mine.yaml")])
    assert (run.train.steps, run.train.seq_len, run.run.seed, run.log.every) == (2, 8, 3, 5)
    assert run.launch.nproc_per_node == 2
    assert compose(["+recipe=shared", "+recipe=team/base"]).train.steps == 1


def test_hydras_spellings_of_defaults(write):
    recipe = (
        "defaults:\n- _self_\n- /recipe/tiny\n- override /model: llama1b\n- /optimizer: sgd\ntrain.steps: 1\n"
    )
    run = compose([write(recipe)])
    assert (run.train.steps, run.model.dim, run.optimizer.kind) == (80, 2048, "sgd")


def test_the_working_folders_recipes_come_first_and_may_extend_their_namesake(write):
    write("defaults: [llama8b]\ntrain.steps: 7\noptimizer.weight_decay: 0.5\n", "recipes/llama8b.yml")
    run = compose(["recipe=llama8b"])
    assert (run.train.steps, run.model.dim) == (7, 4096)
    assert compose(["recipe=llama70b"]).optimizer.weight_decay == 0.1


def test_choosing_a_model_replaces_the_recipes(write):
    recipe = write("defaults: [llama8b]\nmodel: {num_layers: 2, qk_norm: true, freeze: lm_head}\n")
    assert compose([recipe]).model.num_layers == 2
    assert compose([recipe, "model=tiny"]).model == ModelConfig(freeze=("lm_head",))
    assert compose(["model.num_layers=3", recipe, "model=llama1b"]).model.num_layers == 3
    assert compose(["+recipe=llama8b_sft", "model=tiny"]).model == ModelConfig()


def test_a_pretrained_model_or_a_class_replaces_an_earlier_shape():
    assert compose(["+recipe=shift", "model._target_=a.B"]).model == ModelConfig(target="a.B")
    assert compose(["model=llama8b", "model.pretrained=org/name"]).model == ModelConfig(pretrained="org/name")
    assert "no effect with model.pretrained" in refusal("+recipe=llama8b_sft", "model.num_layers=4")


def test_choosing_an_optimizer_keeps_the_rate(write):
    optimizer = compose([write("optimizer: {lr: 0.5, betas: [0.8, 0.9]}"), "optimizer=sgd"]).optimizer
    assert (optimizer.kind, optimizer.lr, optimizer.momentum) == ("sgd", 0.5, 0)


def test_choosing_a_record_format_keeps_the_files_and_the_tokenizer(write):
    recipe = write("data: {path: /a.jsonl, tokenizer: org/name, fields: {text: body}}")
    data = compose([recipe, "data=alpaca"]).data
    assert (data.path, data.tokenizer) == (("/a.jsonl",), "org/name")
    assert (data.fields.text, data.fields.completion) == ((), ("output",))
    assert compose([recipe, "data=stdlib"]).data == compose([]).data


def test_hardware_by_name_by_file_and_by_key(write):
    assert compose(["hardware=h100", "hardware.memory_gib=96"]).hardware.memory_gib == 96
    write("devices_per_node: 3\nlink_gb_per_s: 2e1\n", "my box.yaml")
    hardware = compose(["hardware=my box.yaml"]).hardware
    assert (hardware.name, hardware.devices_per_node, hardware.link_gb_per_s) == ("my box", 3, 20)
    assert compose([write("hardware: a100"), "hardware=null"]).hardware is None
    write("name: x\nmemroy_gib: 3\n", "bad.yaml")
    assert refusal("hardware=bad.yaml").startswith("bad.yaml:2: unknown key hardware.memroy_gib. Did you")


def test_a_path_is_relative_to_where_it_is_written(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    write("data: {path: [a.txt, ~/b.txt], tokenizer: words}", "x ${y}/base.yaml")
    write("", "x ${y}/words/tokenizer.json")
    recipe = write("defaults: ['../x ${y}/base']\nmodel.pretrained: org/name\nrun.dir: ../out", "z/my.yaml")
    run = compose([recipe, "data.eval_path=held/*.txt"])
    assert run.data.path == (f"{tmp_path}/x ${{y}}/a.txt", "/home/someone/b.txt")
    assert run.data.tokenizer == f"{tmp_path}/x ${{y}}/words"
    assert run.data.eval_path == (f"{tmp_path}/held/*.txt",)
    assert (run.run.dir, run.model.pretrained) == (f"{tmp_path}/out", "org/name")
    assert run.search_path == (f"{tmp_path}/z", f"{tmp_path}/x ${{y}}", str(tmp_path))


def test_mappings_merge_and_lists_do_not(write):
    recipe = write("tp.plan: {layers.*.q: column}\npasses.disable: [dce, audit]\naudit.allow.cp: permute")
    config = compose(
        [recipe, "tp.plan.layers.*.o=row", "passes.disable=overlap", "audit.allow={}"]
    ).pass_config
    assert config.tp.plan == {"layers.*.q": "column", "layers.*.o": "row"}
    assert (config.passes.disable, config.audit.allow) == (("overlap",), {})


def test_references(write, monkeypatch, tmp_path):
    monkeypatch.setenv("CORPUS", "texts")
    recipe = """
eval.every: ${train.steps}
data.eval_path: ${data.path}
data.chat_template: ${oc.env:CORPUS}/${oc.env:NOT_SET,chat}.jinja
run.dir: lr${optimizer.lr}-${now:%Y}
log.wandb_project: \\${kept}
"""
    run = compose([write(recipe, "sub/my.yaml"), "train.steps=7", "data.path=a.txt", "optimizer.lr=0.5"])
    assert (run.eval.every, run.log.wandb_project) == (7, "${kept}")
    assert run.data.eval_path == (f"{tmp_path}/a.txt",)
    assert run.data.chat_template == f"{tmp_path}/sub/texts/chat.jinja"
    assert run.run.dir.startswith(f"{tmp_path}/sub/lr0.5-2")
    assert compose([write("data.path: ???"), "data.path=/a"]).data.path == ("/a",)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (
            "\nfsdp:\n  reshard_after_foward: true",
            "my.yaml:3: unknown key fsdp.reshard_after_foward. Did you mean fsdp.reshard_after_forward?",
        ),
        ("trian:\n  steps: 1", "my.yaml:1: unknown key trian. Did you mean train?"),
        ("train:\n  lr: 1", "my.yaml:2: unknown key train.lr. Did you mean optimizer.lr?"),
        (
            "train:\n  steps: many",
            "my.yaml:2: train.steps=many has the wrong type. Use a whole number, or null.",
        ),
        ("train:\n  seq_len:", "my.yaml:2: train.seq_len=null has the wrong type"),
        ("train:\n  steps:1", "my.yaml:1: train=steps:1: train is a section"),
        ("log.every: 1\npp:\n  chunks: 2", "my.yaml:3: pp.chunks=2 needs pp.schedule=interleaved"),
        ("passes:\n  extra: [{target: a.B}]", "my.yaml:2: unknown key passes.extra.target"),
        ("defaults: [tyni]", "my.yaml:1: there is no recipe tyni."),
        ("defaults:\n- modle: tiny", "my.yaml:2: defaults has no group modle. Did you mean model?"),
        ("defaults:\n- model: lama8b", "my.yaml:2: model=lama8b is not known. Did you mean llama8b?"),
        ("defaults: [_self_, tiny, _self_]", "my.yaml:1: defaults has _self_ more than once"),
        ("defaults: [[tiny]]", "my.yaml:1: defaults cannot hold [tiny]"),
        ("defaults: [./my.yaml]", "extend each other: my.yaml -> my.yaml"),
        ("defaults: [" + "tiny," * 20 + "]", "limit of 16 recipes"),
        ("data.path: ???", "my.yaml:1: data.path needs a value"),
        ("eval.every: ${train.step}", "refers to no key. Did you mean train.steps?"),
        ("eval.every: ${precision}", "my.yaml:1: eval.every=auto has the wrong type"),
        ("eval.every: ${eval.every}", "refers to a key itself"),
        ("run.dir: ${oc.env:NOT_SET}", "'NOT_SET' not found"),
        ("run.dir: ${run.seed", "a reference is"),
        ("run.dir: " + "${run.seed}" * 101, "limit of 100 references"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_in_a_recipe_names_its_line(recipe, message, write):
    assert message in refusal(write(recipe))


def test_the_limit_on_values_counts_every_layer(write):
    many = "[" + "a," * 1500 + "]"
    assert "limit of 2000 values in all" in refusal(write(f"lora.targets: {many}"), f"model.freeze={many}")


def test_hydra_is_left_as_it_was_found():
    from hydra.core.config_store import ConfigStore
    from hydra.core.global_hydra import GlobalHydra

    compose([])
    assert not GlobalHydra.instance().is_initialized()
    assert "hyperlaunch" not in ConfigStore.instance().repo
