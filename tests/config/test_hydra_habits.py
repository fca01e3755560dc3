"""What a user of Hydra types or writes without looking it up."""

import time

import pytest

from hyperlaunch.cli.commands import Parser
from hyperlaunch.config.compose import compose, compose_sweep, environment_variables
from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.config.sweeps import sweep_values
from hyperlaunch.errors import InputError


def refusal(*overrides):
    with pytest.raises(InputError) as caught:
        compose(overrides)
    return str(caught.value)


def test_a_choice_comes_from_the_working_folders_configs(write, tmp_path):
    write("dim: 64\nnum_layers: 3\n", "configs/model/mine.yaml")
    write("path: ../../a.txt", "configs/data/mine.yml")
    run = compose(["+recipe=llama8b", "model=mine", "data=mine"])
    assert (run.model, run.data.path) == (ModelConfig(dim=64, num_layers=3), (f"{tmp_path}/a.txt",))
    assert compose([write("defaults:\n- model: mine")]).model == run.model
    assert "Did you mean mine?" in refusal("model=mien")
    write("dim: 64\nnum_layres: 3\n", "configs/model/mine.yaml")
    assert refusal("model=mine").startswith("configs/model/mine.yaml:2: unknown key model.num_layres. Did")


def test_a_file_of_a_group_hides_and_extends_its_built_in_namesake(write):
    write("defaults: [llama8b, _self_]\nnum_layers: 2\n", "configs/model/llama8b.yaml")
    model = compose(["+recipe=llama8b", "model=llama8b"]).model
    assert (model.dim, model.num_layers) == (4096, 2)
    write("defaults: [b]", "configs/model/a.yaml")
    write("defaults: [a]", "configs/model/b.yaml")
    assert "extend each other" in refusal("model=a")


def test_a_built_in_recipe_is_the_same_in_every_folder(write):
    write("net: resnet", "configs/model/llama8b.yaml")
    assert compose(["+recipe=llama8b"]).model.num_layers == 32


@pytest.mark.parametrize("item", ["model/small", "/model/small"])
@pytest.mark.parametrize("recipe", ["my.yaml", "configs/my.yaml"])
def test_a_defaults_list_names_a_groups_file_by_its_path(write, item, recipe):
    write("num_layers: 3", "configs/model/small.yaml")
    assert compose([write(f"defaults: [{item}]", recipe)]).model == ModelConfig(num_layers=3)


def test_a_recipe_in_a_folder_with_a_groups_name_stays_a_recipe(write):
    write("train.steps: 7", "model/tiny.yaml")
    assert compose([write("defaults: [model/tiny]")]).train.steps == 7


@pytest.mark.parametrize(
    ("override", "fix"),
    [
        ("run.dir=${oc.env:NOT_SET,~/runs}", "with quotes around an argument"),
        ("run.dir=${hydra:runtime.cwd}", "use ${oc.env:PWD}"),
        ("model=null", "write '~model'"),
    ],
)
def test_a_habit_that_does_not_work_is_told_what_does(override, fix):
    assert fix in refusal(override)


def test_a_defaults_list_holds_no_reference(write):
    assert "my.yaml:2: defaults cannot hold the reference" in refusal(write("defaults:\n- model: ${vars.m}"))


def test_a_config_folders_main_file_is_not_passed_over(write):
    write("train.steps: 7", "conf/config.yaml")
    with pytest.raises(InputError, match="Add --config-name config"):
        Parser("train").parse(["--config-dir", "conf"])
    assert compose(Parser("train").parse(["-cd", "conf", "-cn", "config"]).overrides).train.steps == 7


def test_any_folder_of_configs_is_a_group(write):
    write("kind: cosine\nmin_ratio: 0.5", "configs/lr_schedule/slow.yaml")
    experiment = "# @package _global_\ndefaults:\n- /recipe/tiny\n- override /model: shift\nrun: {seed: 7}"
    write(experiment, "configs/experiment/one.yaml")
    run = compose(["+experiment=one", "lr_schedule=slow"])
    assert (run.run.seed, run.train.steps, run.model.kind, run.lr_schedule.min_ratio) == (7, 80, "shift", 0.5)
    assert compose(["model=llama1b", "+experiment=one"]).model.dim == 2048


def test_a_later_choice_takes_the_place_of_one_from_an_own_group(write):
    write("# @package _global_\ntrain.steps: 1\nrun.seed: 1", "configs/size/small.yaml")
    write("# @package _global_\ntrain.steps: 2\nlog.every: 2", "configs/size/large.yaml")
    recipe = write("defaults:\n- size: small\n- _self_\nlog.every: 3")
    child = write("defaults:\n- my\n- override size: large", "child.yaml")
    for overrides in ([recipe, "size=large"], [child], [child, "size=small", "size=large"]):
        run = compose(overrides)
        assert (run.train.steps, run.run.seed, run.log.every) == (2, 0, 3)
    assert compose([recipe, "~size"]).train.steps == 100
    assert "use 'override size: large'" in refusal(write("defaults: [my, size: large]", "twice.yaml"))


def test_a_file_that_is_replaced_takes_its_choices_along(write):
    for number, name in enumerate(("a", "b"), start=1):
        write(f"seed: {number}", f"configs/run/{name}.yaml")
        write(f"defaults:\n- /run: {name}", f"configs/experiment/{name}.yaml")
    recipe = write("defaults:\n- experiment: a")
    assert [compose([recipe, *typed]).run.seed for typed in ([], ["experiment=b"])] == [1, 2]


def test_a_defaults_list_may_leave_a_choice_open(write):
    recipe = write("defaults:\n- model: ???\n- hardware: null\nmodel.num_layers: 2")
    assert refusal(recipe) == "my.yaml:2: model needs a choice. Add model=NAME."
    run = compose([recipe, "model=llama1b"])
    assert (run.model.dim, run.model.num_layers, run.hardware) == (2048, 2, None)


def test_an_optional_file_is_used_if_it_is_there(write):
    items = ("llama1b", "optional model: mine", "optional local: default", "optional recipe: extra.yaml")
    recipe = write("defaults:\n" + "".join(f"- {item}\n" for item in items))
    run = compose([recipe])
    assert (run.model.dim, run.run.seed, run.train.steps) == (2048, 0, 1000)
    write("dim: 64", "configs/model/mine.yaml")
    write("# @package _global_\nrun.seed: 5", "configs/local/default.yaml")
    write("train.steps: 6", "extra.yaml")
    run = compose([recipe])
    assert (run.model.dim, run.run.seed, run.train.steps) == (64, 5, 6)
    write("train.stpes: 6", "extra.yaml")
    assert refusal(recipe).startswith("extra.yaml:1: unknown key")
    assert "Did you mean model?" in refusal(write("defaults:\n- optional modle: tiny"))


def test_a_removed_key_goes_back_to_its_default(write):
    recipe = write("defaults: [llama8b, hardware: h100]\ntp.plan: {a.*: row, b: column}\nmodel.freeze: x")
    run = compose([recipe, "~train.seq_len", "~fsdp", "~tp.plan.a.*", "~model", "~hardware"])
    assert (run.train.seq_len, run.train.steps, run.pass_config.tp.plan) == (256, 1000, {"b": "column"})
    assert (run.model, run.hardware, run.pass_config.fsdp.reshard_after_forward) == (
        ModelConfig(),
        None,
        False,
    )
    run = compose([recipe, "~train", "train.steps=3", "~tp.plan", "tp.plan.c=row", "run.seed=1", "~run.seed"])
    assert (run.train.seq_len, run.train.steps, run.run.seed) == (256, 3, 0)
    assert run.pass_config.tp.plan == {"c": "row"}
    assert "removes nothing" in refusal(recipe, "~tp.plan.c")
    assert "Use ~train.steps." in refusal("~train.steps=3")


def test_hydras_folders_stand_for_run_dir(write, tmp_path):
    def folders(*overrides):
        runs = compose(overrides), *compose_sweep([overrides])
        return [None if run.dir_is_generated else run.run.dir.removeprefix(f"{tmp_path}/") for run in runs]

    both = write("hydra:\n  run:\n    dir: one\n  sweep:\n    dir: many\n", "a/both.yaml")
    assert folders(both) == ["a/one", "a/many"]
    assert folders(write("hydra.sweep.dir: many")) == [None, "many"]
    assert folders("hydra.run.dir=x=1", "hydra.sweep.dir=y,z") == ["x=1", "y,z"]
    for key in ("run.dir", "hydra.run.dir", "hydra.sweep.dir"):
        assert folders(both, f"{key}=typed") == ["typed", "typed"]


def test_the_runs_of_a_sweep_see_one_time():
    first, second = compose_sweep([["hydra.sweep.dir=${now:%S.%f}"]] * 2)
    assert first.run.dir == second.run.dir != compose(["run.dir=${now:%S.%f}"]).run.dir


def test_references_chain_and_may_be_relative(write, tmp_path):
    write("data.path: ['${vars.corpus.name}.txt', b.txt]\nvars.corpus: {name: a, year: 1}", "sub/base.yaml")
    recipe = """
defaults: [sub/base]
log.every: ${eval.every}
eval.every: ${train.steps}
train:
  steps: ${.seq_len}
  seq_len: ${..vars.length}
data.eval_path: ${.path}
vars: {length: 010, corpus: {name: "text${.year}"}}
"""
    run = compose([write(recipe), "vars.corpus.year=2"])
    assert (run.log.every, run.eval.every, run.train.steps, run.train.seq_len) == (10,) * 4
    assert run.data.eval_path == run.data.path == (f"{tmp_path}/sub/text2.txt", f"{tmp_path}/sub/b.txt")


def test_resolvers_nest(write, monkeypatch):
    monkeypatch.setenv("BETAS", "[0.5, 0.6]")
    recipe = """
optimizer.betas: ${oc.decode:${oc.env:${vars.name}}}
run.seed: ${oc.select:vars.seed,${train.steps}}
vars.name: BETAS
"""
    overrides = [write(recipe), "train.steps=${oc.decode:${oc.env:NOT_SET,7}}"]
    run = compose(overrides)
    assert (run.optimizer.betas, run.run.seed) == ((0.5, 0.6), 7)
    assert compose([*overrides, "vars.seed=3"]).run.seed == 3
    assert environment_variables(overrides) == ["BETAS", "NOT_SET"]


def test_a_mistyped_own_value_is_refused(write):
    recipe = write("vars: {rate: 0.5}\noptimizer.lr: ${vars.rate}")
    assert "Did you mean vars.rate?" in refusal(recipe, "vars.rtae=1")
    assert "refers to no key. Did you mean vars.rate?" in refusal(recipe, "run.seed=${vars.rtae}")
    assert compose([recipe, "+vars.note=first try"]).optimizer.lr == 0.5


def test_a_mapping_from_a_reference_loses_no_entry(write):
    recipe = write("vars.args: {a: 1, b: 2}\nmodel: {_target_: my.Net, args: '${vars.args}'}")
    assert compose([recipe, "vars.args.b=3"]).model.args == {"a": 1, "b": 3}
    assert "set as a whole to ${vars.args}" in refusal(recipe, "model.args.b=3")
    assert compose([recipe, "~model.args", "model.args.b=3"]).model.args == {"b": 3}


def chain(length, form):
    return "".join(f"vars.v{n}: {form.replace('NEXT', f'${{vars.v{n + 1}}}')}\n" for n in range(length))


def test_a_chain_may_be_as_long_as_the_limit_on_references(write):
    assert compose([write(chain(99, "NEXT") + "vars.v99: 5"), "run.seed=${vars.v0}"]).run.seed == 5


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("vars.a: ${.b}\nvars.b: ${.a}", "my.yaml:2: vars.b=${.a}: vars.a -> vars.b -> vars.a is a circle"),
        (chain(49, "NEXTNEXT") + "vars.v49: x", "grows past the limit"),
        (chain(49, "['NEXT', 'NEXT']") + "vars.v49: x", "limit"),
        ("vars.a: ???", "my.yaml:1: vars.a needs a value"),
        ("vars: 1", "vars is a section"),
        ("\nrun.seed: ${oc.evn:A}", "my.yaml:2: run.seed=${oc.evn:A}: Unsupported interpolation type oc.evn"),
        ("hydra:\n  job:\n    chdir: true", "my.yaml:3: unknown key hydra.job.chdir"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_reference_is_refused_at_once(recipe, message, write):
    started = time.thread_time()
    assert message in refusal(write(recipe))
    assert time.thread_time() - started < 2


@pytest.mark.parametrize(
    ("key", "sweep", "values"),
    [
        ("run.seed", "range(3)", ["0", "1", "2"]),
        ("optimizer.lr", "range(0.25, 1, step=0.5)", ["0.25", "0.75"]),
        ("run.seed", "sort(3,1,2)", ["1", "2", "3"]),
        ("data.path", "choice(a b,'é=1',[c,d])", ["a b", "é=1", "[c,d]"]),
        ("model", "glob(llama*,exclude=*70b)", ["llama1b", "llama8b", "llama_mine"]),
        ("recipe", "glob(llama8b_*)", ["llama8b_dpo", "llama8b_lora", "llama8b_qlora", "llama8b_sft"]),
        ("pp.schedule", "glob(g*)", ["gpipe"]),
        ("launch.nnodes", "1:2,010,1e1", ["1:2", "010", "1e1"]),
        ("run.seed", "${oc.select:vars.a,${train.steps}},1", ["${oc.select:vars.a,${train.steps}}", "1"]),
        ("+vars.repeat", "1,2", ["1", "2"]),
    ],
)
def test_the_values_of_a_sweep(key, sweep, values, write):
    write("dim: 64", "configs/model/llama_mine.yaml")
    assert sweep_values(f"{key}={sweep}") == [f"{key}={value}" for value in values]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.seed=range(0)", "gives no values"),
        ("model=glob(bert*)", "gives no values"),
        ("run.seed=glob(*)", "run.seed has none"),
        ("run.seed=shuffle(range(1000000000000))", "the limit is 256"),
        ("optimizer.lr=interval(0,1)", "Use range("),
        ("run.seed=range(1,5,0)", "no sweep that Hydra can read"),
        ("run.seed=range(a)", "no sweep that Hydra can read"),
        ("run.seed=1,,2", "an item is missing"),
    ],
)
def test_a_sweep_that_cannot_be_listed_is_refused(override, message):
    with pytest.raises(InputError) as caught:
        sweep_values(override)
    assert message in str(caught.value)


@pytest.mark.parametrize("override", ["run.seed=range(3)", "model=glob(*)", "optimizer.betas=[0,0],[0.5,0]"])
def test_a_sweep_needs_its_flag(override):
    assert "add -m" in refusal(override)


def test_a_header_does_not_move_keys_that_are_all_of_the_groups_section(write):
    write("# @package _global_\nmemory_gib: 3", "box.yaml")
    assert compose(["hardware=box.yaml"]).hardware.memory_gib == 3


def test_a_keyword_that_hydra_lacks_is_refused(write):
    assert "overide" in refusal(write("defaults:\n- overide /model: tiny"))
