import json
import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import pytest

from hyperlaunch.cli.main import main
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.places import shipped, yaml_files
from hyperlaunch.plan import search
from hyperlaunch.plan.known_models import with_known_shape
from hyperlaunch.tasks.build import model_of
from tests.pairwise import slow
from tests.plan.planning import SMALL, WIDE


@pytest.mark.long
def test_json_is_alone_on_standard_output_and_has_the_fixed_shape(call, tmp_path):
    (tmp_path / "noisy_pass.py").write_text(
        "from hyperlaunch import GraphPass\nclass Noisy(GraphPass):\n    name = 'noisy'\n"
        "    def run(self, step):\n        print('hello')\n"
    )
    extra = "passes.extra=[{_target_:noisy_pass.Noisy,after:dce}]"
    plan = json.loads(
        call("plan", *WIDE, "pp.stages=2", extra, "--json", "--dump", "a/graphs", "--html", "b/p.html")
    )
    assert list(plan)[:7] == ["world_size", "mesh", "parameters", "fits", "step_s", "passes", "ranks"]
    assert list(plan)[7:] == ["uncosted_ops", "parallel_plan", "experts", "recompute", "step_range_s"]
    assert plan["uncosted_ops"] == []
    assert plan["mesh"] == {"pp": 2, "replica": 1, "fsdp": 4, "cp": 1, "tp": 1}
    assert [rank["rank"] for rank in plan["ranks"]] == [0, 4]
    first = plan["ranks"][0]
    assert list(first)[:5] == ["rank", "peak_bytes", "exposed_comm_s", "bubble", "collectives"]
    assert list(first)[5:] == ["reserved_bytes", "needed_bytes", "host_bytes"]
    assert {"kind": "send", "axis": "pp", "count": 2, "bytes": 2 * 8192 * 4096 * 2} in first["collectives"]
    dumped = sorted(file.stem for file in (tmp_path / "a/graphs").iterdir())
    assert [name[3:] for name in dumped] == [each["name"] for each in plan["passes"]]
    assert (tmp_path / "b/p.html").is_file() and not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_terminal_shows_what_is_known_while_the_json_stays_clean():
    terminal, device = pty.openpty()
    command = [sys.executable, "-m", "hyperlaunch", "plan", "+recipe=llama8b", "hardware=rtx4090", "--json"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "300"}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=device, env=environment)
    os.close(device)
    shown = b""
    with suppress(OSError):  # The other end has closed.
        while part := os.read(terminal, 4096):
            shown += part
    os.close(terminal)
    assert not json.loads(process.communicate()[0])["fits"]
    for words in ("Loading PyTorch", "8,030,261,248 parameters on 1 x rtx4090", "It cannot fit", "Lowering"):
        assert words in shown.decode()


@pytest.mark.long
def test_a_layout_that_does_not_fit_is_told_what_to_change(call):
    text = call("plan", *WIDE, "hardware.name='[bold]x'", "hardware.memory_gib=24", "fsdp.enabled=false")
    assert "on 8 x [bold]x: replica=8" in text
    assert "It does not fit" in text and "Try fsdp.enabled=true (needs" in text


@pytest.mark.long
@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ("hardware.memory_gib=16 launch.nproc_per_node=2", "launch.nproc_per_node="),
        slow("hardware.memory_gib=16 hardware.devices_per_node=1", "offload.optimizer=true"),
    ],
)
def test_each_change_that_the_advice_names_closes_the_gap(call, keys, named):
    tight = [*WIDE, "model.num_layers=1", *keys.split()]
    ways = re.findall(r"(?:Try|; or) (.*?) \(needs", call("plan", *tight))
    assert any(named in way for way in ways), ways
    for way in ways:
        assert json.loads(call("plan", *tight, *way.split(), "--json"))["fits"], way


@pytest.mark.slow
def test_no_change_is_named_where_none_closes_the_gap(call):
    text = call("plan", *SMALL, "hardware=h100", "launch.nproc_per_node=2", "hardware.memory_gib=0.5")
    assert "No simple change was found" in text and "Try" not in text


@pytest.mark.slow
def test_spare_memory_is_offered_for_speed(call):
    wasteful = [*WIDE, "recompute.policy=full"]
    (changes,) = re.findall(r"could buy speed. Plan it with (.*?)\. --search", call("plan", *wasteful))
    before, after = (json.loads(call("plan", *wasteful, *keys, "--json")) for keys in ([], changes.split()))
    assert after["fits"] and after["step_s"] < 0.98 * before["step_s"]
    assert "could buy speed" not in call("plan", *wasteful, *changes.split())


@pytest.mark.long
@pytest.mark.parametrize("recipe", [x for x in yaml_files(shipped("recipes")) if "pictures" not in x])
def test_no_built_in_recipe_for_text_needs_the_hub(recipe):
    run = compose([f"+recipe={recipe}"])
    known = with_known_shape(Job(run)).recipe
    assert known.model.pretrained is None and known.lora == run.lora
    if run.model.pretrained:
        revised = Job(compose([f"+recipe={recipe}", "model.revision=v2"]))
        assert with_known_shape(revised).recipe.model.pretrained


def test_a_plan_with_pictures_reads_the_model_that_has_a_tower():
    pictures = compose(["+recipe=gemma3_4b_pictures"]).data.path[0]
    job = Job(compose(["+recipe=qwen3_5_4b_lora", f"data.path={pictures}"]))
    assert with_known_shape(job).recipe.model.pretrained == "Qwen/Qwen3.5-4B"


@pytest.mark.slow
def test_a_known_shape_is_that_of_the_hubs_config():
    job = Job(compose(["+recipe=smollm2_135m"]))
    known, read = with_known_shape(job).recipe.model, model_of(job, weights=False).shape
    assert replace(known, head_dim=known.head_width) == replace(read, head_dim=read.head_width)


@pytest.mark.long
def test_a_search_shows_its_progress_without_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(search, "_MOST_PLANS", 1)
    assert main(["plan", *SMALL, "hardware=cpu", "--search", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["fits"] and "Planning layout 1 of at most 1: " in err


@pytest.mark.long
def test_ops_that_could_not_be_costed_are_named(call, tmp_path):
    (tmp_path / "spectral.py").write_text(
        "import torch\nfrom torch import nn\nclass Spectrum(nn.Module):\n"
        "    def forward(self, x):\n        return torch.fft.rfft(x).abs()\n"
        "def make():\n    return nn.Sequential(nn.Embedding(256, 8), Spectrum(), nn.Linear(5, 256))\n"
    )
    keys = ["model._target_=spectral.make", "train.seq_len=8", "hardware=cpu"]
    assert json.loads(call("plan", *keys, "--json"))["uncosted_ops"] == ["aten._fft_c2c", "aten._fft_r2c"]
    text = call("plan", *keys, "--html", "plan.html")
    for shown in (text, (tmp_path / "plan.html").read_text()):
        assert "could not be costed, so the step may take longer: aten._fft_c2c, aten._fft_r2c." in shown


def test_without_hardware_the_plan_is_for_this_machine(call):
    text = call("plan", *SMALL, "launch.device=cpu", "pp.stages=2")
    assert "fp32 on 2 x cpu (this machine): pp=2" in text and "It fits" in text


@pytest.mark.long
def test_a_pretrained_model_needs_only_its_config(call, tmp_path):
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 300, **shape}))
    (tmp_path / "chats.jsonl").write_text("never read")
    text = call(
        "plan",
        f"model.pretrained={tmp_path}",
        "data.path=chats.jsonl",
        "hardware=h100",
        "train.global_batch_size=64",
    )
    assert (
        f"{2 * 300 * 16 + 4 * 16 * 16 + 3 * 16 * 32 + 3 * 16:,} parameters" in text
        and "packed sequences" in text
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("data.path=elsewhere.jsonl", "any file of the same kind will do"),
        ("--html .", "no file can be written"),
        ("--html notes.yaml", "would replace a file that is no page"),
        ("--dump notes.yaml/graphs", "no folder can be written"),
        ("hardware=h100 tp.size=2 pp.stages=3", "pp.stages=3"),
        ("hardware=h100 launch.nproc_per_node=16 train.global_batch_size=16", "a node of h100 has 8"),
        ("hardware=cpu inductor.cuda_graphs=true", "needs GPUs"),
        ("hardware=cpu --search tp.size=4", "No layout of 2 ranks suits"),
        ("hardware=cpu --search hardware.memory_gib=0.0001", "No layout of 2 x cpu fits"),
    ],
)
def test_bad_input_gets_one_message(call, tmp_path, args, message):
    (tmp_path / "notes.yaml").write_text("mine")
    assert message in call("plan", *SMALL, *args.split(), status=2)
    assert (tmp_path / "notes.yaml").read_text() == "mine"


@pytest.mark.slow
def test_each_layout_that_a_search_prints_passes_plan(call, monkeypatch):
    monkeypatch.setattr(search, "_MOST_PLANS", 2)
    tight = [*WIDE, "hardware.memory_gib=15", "cp.size=1", "tp.size=1"]
    text = call("plan", *tight, "--search")
    printed = [shlex.split(line)[1:] for line in text.partition("Add to the command:\n")[2].splitlines()]
    plans = [json.loads(call("plan", *tight, *overrides, "--json")) for overrides in printed]
    assert len(plans) > 1 and all(plan["fits"] and plan["mesh"]["cp"] == 1 for plan in plans)
    assert [plan["step_s"] for plan in plans] == sorted(plan["step_s"] for plan in plans)


@pytest.mark.long
def test_a_search_passes_over_axes_that_the_model_refuses(call, monkeypatch, tmp_path):
    monkeypatch.setattr(search, "_MOST_PLANS", 3)
    (tmp_path / "bigram.py").write_text(
        "from torch import nn\ndef make():\n"
        "    return nn.Sequential(nn.Embedding(256, 4096), nn.Linear(4096, 256))\n"
    )
    found = json.loads(
        call("plan", "model._target_=bigram.make", "train.seq_len=8", "hardware=cpu", "--search", "--json")
    )
    assert found["mesh"] == found["layouts"][0]["mesh"]
    assert all(layout["mesh"]["pp"] == 1 for layout in found["layouts"])
