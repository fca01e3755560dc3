import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.overrides import parse_value
from hyperlaunch.config.schema.pass_config import ExtraPass
from hyperlaunch.config.sweeps import sweep_values
from hyperlaunch.errors import InputError


@pytest.mark.parametrize(
    "name", ["a b", "a=b", "a,b", "[a] b", "a[1]", "é (1)", "a~", "it's", "a#b: c", "a\\b", "010", "$x", "{a"]
)
def test_a_path_needs_no_quotes(name, tmp_path):
    run = compose([f"run.dir={name}", f"data.path={name}"])
    assert (run.run.dir, run.data.path) == (str(tmp_path / name), (str(tmp_path / name),))


def test_a_path_that_looks_like_a_list_is_a_path_if_it_exists(tmp_path):
    assert compose(["data.path=[a,b]"]).data.path == (str(tmp_path / "a"), str(tmp_path / "b"))
    (tmp_path / "[a,b]").touch()
    assert compose(["data.path=[a,b]"]).data.path == (str(tmp_path / "[a,b]"),)


def test_values_take_the_type_of_their_key():
    run = compose(
        [
            *("fsdp.enabled=no", "+overlap.enabled=off", "++checkpoint.async=False", "train.steps=1_000"),
            *("train.max_grad_norm=null", "optimizer.lr=1", "optimizer.betas=[0.8, 9e-1]", "launch.nnodes=2"),
            *("passes.extra=[{_target_:my.Pass,after: dce}]", "log.wandb_project='null'", "tp={size:2}"),
        ]
    )
    config = run.pass_config
    assert (config.fsdp.enabled, config.overlap.enabled, run.checkpoint.background) == (False,) * 3
    assert (run.train.steps, run.train.max_grad_norm, run.launch.nnodes) == (1000, None, "2")
    assert (run.optimizer.lr, run.optimizer.betas, run.log.wandb_project) == (1.0, (0.8, 0.9), "null")
    assert (config.passes.extra, config.tp.size) == ((ExtraPass("my.Pass", "dce"),), 2)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("data.path", '["a,b", c d, é[1].txt, *.txt,]', ["a,b", "c d", "é[1].txt", "*.txt"]),
        ("data.path", '"[a]"', "[a]"),
        ("data.path", "[]", []),
        ("tp.plan", "{*.q_proj:column, 'a:b' : row}", {"*.q_proj": "column", "a:b": "row"}),
        ("audit.allow", "{cp:[permute,send],tp:null}", {"cp": ["permute", "send"], "tp": None}),
        ("launch.rdzv_endpoint", "[fd00::1]", "[fd00::1]"),
    ],
)
def test_lists_and_mappings(name, text, value):
    assert parse_value(name, text) == value


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+train.stpes=1", "unknown key train.stpes. Did you mean train.steps?"),
        ("trian.steps=1", "Did you mean train.steps?"),
        ("steps=1", "Did you mean train.steps or profile.steps?"),
        ("++typo=1", "unknown key typo."),
        ("hydra.job.chdir=true", "unknown key hydra.job.chdir."),
        ("train.steps.x=1", "train.steps is set as a whole"),
        ("train.steps=1.5", "Use a whole number"),
        ("train.steps=1e400", "Use a whole number"),
        ("optimizer.lr=nan", "Use a finite number"),
        ("optimizer.lr=1,2", "add -m"),
        ("fsdp=true", "fsdp is a section. Set fsdp.enabled, "),
        ("pp.schedule=1F1B", "Did you mean 1f1b?"),
        ("data.path=", "has no value"),
        ("run.dir=''", "empty path"),
        ("data.path=[a,,b]", "an item is missing"),
        ("tp.plan={a}", "a needs one value"),
        ("model.args.a=" + "[" * 900 + "]" * 900, "limit of 16 levels"),
        ("~train.stpes", "Did you mean train.steps?"),
        ("my.yaml", "Did you mean +recipe=my.yaml?"),
        ("+recipe=tyny", "Did you mean tiny?"),
        ("+recipe=missing/my.yaml", "there is no file missing/my.yaml"),
        ("+recipe=./", "Is a directory"),
        ("model=org/name", "use model.pretrained"),
        ("model=/", "use model.pretrained"),
        ("data=a.jsonl", "use data.path"),
        ("hardware.memory_gib=4", "Add hardware=NAME"),
        ("hardware.name=h100", "Choose hardware=h100"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_override_is_refused(override, message):
    with pytest.raises(InputError) as refusal:
        compose([override])
    assert message in str(refusal.value)


def test_a_sweep_splits_at_outer_commas_only(tmp_path):
    assert sweep_values("+recipe=a, b") == ["recipe=a", "recipe=b"]
    assert sweep_values("optimizer.betas=[1,2],[3,4]") == ["optimizer.betas=[1,2]", "optimizer.betas=[3,4]"]
    assert sweep_values("data.path='a,b',it's,c's") == ["data.path='a,b'", "data.path=it's", "data.path=c's"]
    (tmp_path / "x,y").touch()
    for whole in ("data.path=x,y", "run.dir=a,b", "train.steps=1"):
        assert sweep_values(whole) == [whole]
