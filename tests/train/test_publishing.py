"""An export has a model card and nothing private, and `--push` publishes nothing unasked."""

import json
import re

import pytest
import yaml
from huggingface_hub import ModelCard

from hyperlaunch.cli.main import main
from hyperlaunch.export.command import export
from hyperlaunch.export.private import public_name
from hyperlaunch.export.push import push
from tests.data.making import chat, write_records
from tests.heads.bases import labelled, save_base
from tests.heads.bases import tune as tune_head
from tests.hub_server import NAME, TOKEN, serving_hub
from tests.models.hub_folders import edit_config, save_random
from tests.train.runs import rows, token_file
from tests.train.tuning import tune

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("eager")]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path / "home", monkeypatch) as hub:
        yield hub


def block(text, language):
    return re.search(rf"^(`{{3,}}){language}\n(.*?)^\1$", text, re.S | re.M)[2]


def test_the_card_has_the_base_the_data_the_recipe_and_the_results_of_its_step(tmp_path, hub):
    save_random(tmp_path / "base")
    commit, held_out = hub.push(tmp_path / "base"), token_file(tmp_path / "held_out.npy", 4)
    keys = f"model.pretrained={NAME} lora.rank=2 data.eval_path={held_out} eval.every=1 checkpoint.every=2"
    tune(tmp_path, "run", *keys.split())
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--step", "2", "--adapter"]) == 0
    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.base_model, card.data.library_name) == (NAME, "peft")
    assert (
        commit in card.text
        and "It trained on `./train.npy`. It was evaluated on `./held_out.npy`." in card.text
    )
    for file, name in (("metrics", "loss"), ("eval", "eval_loss")):
        assert f"| `{name}` | {rows(tmp_path / 'run', file)[1][name]:.6g} | 2 |" in card.text
    recipe = yaml.safe_load(block(card.text, "yaml"))
    assert (recipe["lora"]["rank"], recipe["optimizer"]) == (2, {"lr": 0.02})
    assert f"from_pretrained({NAME!r}, revision={commit!r})" in block(card.text, "python")


@pytest.mark.slow
def test_the_cards_code_gives_an_adapter_the_end_tokens_of_its_training(tmp_path, monkeypatch):
    save_base(tmp_path / "base", "llama", eos_token_id=None)
    write_records(tmp_path / "data.jsonl", [chat("ab", "cd")] * 8)
    held_out = f"data.eval_path={tmp_path / 'data.jsonl'}"
    tune_head(tmp_path, "run", "lora.rank=2 train.epochs=1 train.steps=null", held_out)
    export(tmp_path / "run", tmp_path / "out", adapter=True)
    text, loaded = (tmp_path / "out/README.md").read_text(), {}
    monkeypatch.chdir(tmp_path)
    exec(block(text, "python").replace('"."', '"out"'), loaded)
    ends = json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"]
    assert ends and loaded["model"].generation_config.eos_token_id == ends
    assert text.count("`epoch`") == 1


@pytest.mark.parametrize("adapter", [False, True])
def test_no_upload_holds_a_secret_or_a_local_path(tmp_path, hub, monkeypatch, adapter):
    monkeypatch.setenv("PASSWORD", "hush-1")
    base = save_base(tmp_path / "base", "llama")
    edit_config(base, _name_or_path=str(tmp_path / "earlier"))
    settings = json.loads((base / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_file": str(base / "tokenizer.json"), "use_auth_token": "hush-2"}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "template.jinja").write_text("{{ messages }}")
    args = f"{{url: 'https://me:hush-3@example.org/', folder: '{tmp_path}', word: hush-4, pin: 9753186}}"
    tune(
        tmp_path,
        "run",
        *("lora.rank=2", "train.steps=1", f"data.chat_template={tmp_path}/template.jinja"),
        "lr_schedule._target_=tests.train.test_publishing.constant",
        f"+lr_schedule.args={args}",
        "+lr_schedule.args.other=${oc.env:PASSWORD}",
    )
    export(tmp_path / "run", tmp_path / "out", adapter=adapter)
    hub.log_in(monkeypatch)
    push(tmp_path / "out", NAME, is_public=False)
    on_disk = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    uploaded = hub.commits[hub.branches["main"]]
    assert uploaded.keys() == on_disk.keys()
    assert {name for name in on_disk if on_disk[name] != uploaded[name]} <= {"adapter_config.json"}
    for name, content in uploaded.items():
        assert not re.search(f"{tmp_path.name}|hush|9753186".encode(), content), name
    assert "from `./base`" in (tmp_path / "out/README.md").read_text()


def constant(*args, **options):
    return 1.0


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("owner/name", "owner/name"),
        ("/home/me/gpt2/", "./gpt2"),
        (f"/home/me/hub/models--owner--name/snapshots/{'a' * 40}", "owner/name"),
        ("s3://key:se/cret@bucket/folder/part.jsonl?token=a/b", "./part.jsonl"),
        ("s3://bucket", "./"),
    ],
)
def test_a_place_goes_by_its_last_part(place, name):
    assert public_name(place) == name


@pytest.mark.slow
def test_the_cards_code_loads_an_adapter_with_its_classes_which_stay_text(tmp_path, monkeypatch):
    names = ["<img src=x>", "a\n```\n# b", "c`d"]
    write_records(tmp_path / "data.jsonl", [x | {"label": names[x["label"]]} for x in labelled(8)])
    save_base(tmp_path / "base", "bert")
    tune_head(tmp_path, "run", "objective=classify lora.rank=2")
    export(tmp_path / "run", tmp_path / "out", adapter=True)
    text, loaded = (tmp_path / "out/README.md").read_text(), {}
    monkeypatch.chdir(tmp_path)
    exec(block(text, "python").replace('"."', '"out"'), loaded)
    assert loaded["model"].config.id2label == dict(enumerate(names))
    assert yaml.safe_load(block(text, "yaml"))["objective"]["labels"] == names
    assert "`<img src=x>`, ```` a ``` # b ````, `` c`d ``." in text


def test_a_push_is_private_replaces_an_earlier_one_and_spares_a_public_repository(
    tmp_path, hub, monkeypatch, capsys
):
    def pushing(out, *flags, name=NAME):
        status = main(
            ["export", str(tmp_path / "run"), str(tmp_path / out), "--no-check", "--push", name, *flags]
        )
        return status, "".join(capsys.readouterr())

    def files(out):
        return {file.name: file.read_bytes() for file in (tmp_path / out).iterdir()}

    save_random(tmp_path / "base")
    tune(tmp_path, "run", "lora.rank=2", "train.steps=1")
    status, said = pushing("unused", name="https://me:hush@example.org/model")
    assert status and "OWNER/NAME" in said and "hush" not in said and not hub.requests
    status, said = pushing("unused")
    assert status and "not logged in" in said and not (tmp_path / "unused").exists()
    monkeypatch.setenv("HF_TOKEN", "hf_that_may_not_write")
    status, said = pushing("kept")
    assert status and "hf auth login" in said and "config.json" in files("kept") and hub.is_private is None

    hub.log_in(monkeypatch)
    status, said = pushing("adapter", "--adapter")
    assert not status and "which is private" in said and TOKEN not in said
    assert hub.is_private and hub.commits[hub.branches["main"]].keys() == files("adapter").keys()
    hub.commits[hub.branches["main"]]["LICENSE"] = b"mine"
    assert not pushing("merged", "--public")[0] and hub.is_private
    assert hub.commits[hub.branches["main"]] == files("merged") | {"LICENSE": b"mine"}

    hub.is_private, before = False, dict(hub.branches)
    status, said = pushing("refused", "--adapter")
    assert status and "is public" in said and hub.branches == before and not (tmp_path / "refused").exists()
    assert "which is public" in pushing("public", "--adapter", "--public")[1] and hub.branches != before
