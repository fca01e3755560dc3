import ast
from pathlib import Path

import jsonschema
import pytest
import yaml

import hyperlaunch
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import DataSpec, ModelSpec, OptimizerSpec, TaskSpec
from hyperlaunch.config.places import recipe_files
from hyperlaunch.config.reference import json_schema, markdown
from hyperlaunch.config.schema.keys import Section, keys_of
from hyperlaunch.config.schema.table import KEYS, is_section, run_to_tree

PACKAGE = Path(hyperlaunch.__file__).parent
SPECS = {
    spec.__annotations__["config"]: spec.__name__ for spec in (DataSpec, ModelSpec, OptimizerSpec, TaskSpec)
}


def test_the_reference_page_is_the_schemas():
    page = (PACKAGE.parent / "docs/keys.md").read_text()
    assert page == markdown(), "Run: hyperlaunch schema --markdown > docs/keys.md"
    assert [name for name in KEYS if f"| `{name}` |" not in page] == []


def test_the_json_schema_accepts_what_hyperlaunch_accepts():
    jsonschema.Draft7Validator.check_schema(json_schema())
    validator = jsonschema.Draft7Validator(json_schema())
    for file in recipe_files().values():
        validator.validate(yaml.safe_load(file.read_text()))
    validator.validate(run_to_tree(compose(["+recipe=shift", "hardware=h100"])))
    validator.validate({"model": "tiny", "eval.every": "${train.steps}", "data": {"fields": {"text": "a"}}})
    validator.validate({"passes": {"extra": [{"_target_": "a.B", "after": "dce"}]}})


@pytest.mark.parametrize(
    "recipe",
    [
        {"trian": {}},
        {"train": {"stpes": 1}},
        {"train": {"steps": "many"}},
        {"train.seq_len": None},
        {"pp": {"stages": 0}},
        {"pp": {"schedule": "fast"}},
        {"model": "lama"},
        {"passes": {"extra": [{"target": "a.B"}]}},
    ],
)
def test_the_json_schema_refuses_mistakes(recipe):
    assert not jsonschema.Draft7Validator(json_schema()).is_valid(recipe)


def last_name(node):
    return getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "arg", None)


def names_for(section, nodes):
    """What a module calls a section: its own name, and whatever is annotated with it or assigned from it."""
    names = {section.prefix.rpartition(".")[2] or "pass_config"}
    for node in nodes:
        if getattr(node, "annotation", None):
            kinds = set(map(last_name, ast.walk(node.annotation))) - {None}
            if section.__name__ in kinds:
                names.add(last_name(getattr(node, "target", node)))
            if SPECS.get(section) in kinds:
                names.add("config")
    for node in nodes:
        if isinstance(node, ast.Assign | ast.NamedExpr | ast.For | ast.comprehension):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            value = node.value if hasattr(node, "value") else node.iter
            pairs = zip(getattr(target, "elts", [target]), getattr(value, "elts", [value]), strict=False)
            for new, old in pairs:
                if {last_name(part) for part in getattr(old, "values", [old])} & names:
                    names.add(last_name(new))
    return names - {None}


def unread_keys(section, modules):
    """Keys that only their own section's checks look at. One that feeds a property in use counts as read."""
    read, properties = set(), {}
    for nodes in modules:
        names = names_for(section, nodes)
        read |= {n.attr for n in nodes if isinstance(n, ast.Attribute) and last_name(n.value) in names}
        calls = (n for n in nodes if isinstance(n, ast.Call) and last_name(n.func) == "getattr")
        if any(last_name(call.args[0]) in names for call in calls):
            read |= {node.value for node in nodes if isinstance(node, ast.Constant)}
        for node in nodes:
            if isinstance(node, ast.ClassDef) and node.name == section.__name__:
                properties = {f.name: f for f in node.body if isinstance(f, ast.FunctionDef)}
    for name in read & set(properties):
        read |= {last_name(node) for node in ast.walk(properties[name])}
    return [k.name for k in keys_of(section).values() if not is_section(k.kind) and k.attribute not in read]


def relevant_nodes(source):
    kinds = (ast.Attribute, ast.arg, ast.AnnAssign, ast.Assign, ast.NamedExpr, ast.For, ast.comprehension)
    others = (ast.ClassDef, ast.Call, ast.Constant)
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, (*kinds, *others))]


@pytest.mark.long
def test_every_key_is_read():
    modules = [relevant_nodes(file.read_text()) for file in PACKAGE.rglob("*.py")]
    sections = [
        section for section in Section.__subclasses__() if section.__module__.startswith("hyperlaunch.")
    ]
    assert {key.name for section in sections for key in keys_of(section).values()} >= set(KEYS)
    unread = [name for section in sections for name in unread_keys(section, modules)]
    assert not unread, f"Nothing reads {', '.join(unread)}"


def test_a_key_that_nothing_reads_is_found():
    from hyperlaunch.config.schema.training import LogConfig

    source = "mine = run.log\nprint(mine.every, run.log.tensorboard, other.wandb_project)"
    unread = unread_keys(LogConfig, [relevant_nodes(source)])
    assert "log.wandb_project" in unread and not {"log.every", "log.tensorboard"} & set(unread)
