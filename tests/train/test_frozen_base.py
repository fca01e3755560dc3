"""A checkpoint holds what trains, and refers to the pretrained model for the rest."""

import io
import json
import shutil

import pytest
import torch
from huggingface_hub import snapshot_download

from hyperlaunch.config.stored import load_run
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.models.pretrained import tensors
from hyperlaunch.models.pretrained.tensors import TensorFiles
from hyperlaunch.run_folder.checkpoint.read import open_weights
from hyperlaunch.train.evaluate import evaluate_run
from hyperlaunch.train.trainer import train
from tests.data.making import write_tokenizer
from tests.hub_server import NAME, serving_hub
from tests.models.hub_folders import edit_config, save_random, tokens
from tests.ranks import on_ranks
from tests.train.runs import column, job_of, run_here
from tests.train.tuning import assert_same_logits, load_model, tune, tuning_run

LORA = "lora.rank=2"


def held(run_dir):
    """The names of the weights in the newest checkpoint's own files."""
    index = json.loads((open_weights(run_dir).folder / "index.json").read_text())
    return {name for name in index if not name.startswith("optimizer/")}


@pytest.mark.usefixtures("eager")
@pytest.mark.long
def test_only_what_trains_is_held_and_other_runs_start_from_it(tmp_path):
    base = save_random(tmp_path / "base")
    everything = dict(base.named_parameters()).keys()
    tune(tmp_path, "part", "model.freeze=[layers.0]")
    assert held(tmp_path / "part") == {name for name in everything if "layers.0" not in name}
    assert open_weights(tmp_path / "part").shapes.keys() == everything
    export(tmp_path / "part", tmp_path / "trained")

    start = (f"checkpoint.init_from={tmp_path / 'part'}", "train.steps=0")
    tune(tmp_path, "thawed", *start)
    assert held(tmp_path / "thawed") == everything and open_weights(tmp_path / "thawed").base is None
    tune(tmp_path, "adapted", *start, LORA)
    assert open_weights(tmp_path / "adapted").base == open_weights(tmp_path / "part").base
    # Another model.pretrained of the same shape lends its config, and none of its weights.
    save_random(tmp_path / "other", dtype=torch.bfloat16)
    shown = tune(tmp_path, "elsewhere", *start, LORA, f"model.pretrained={tmp_path / 'other'}")
    assert f"The frozen weights are those of {tmp_path / 'base'}" in shown
    for name in ("thawed", "adapted", "elsewhere"):
        export(tmp_path / name, tmp_path / f"{name}-out")
        logits = [load_model(tmp_path / each)(tokens()).logits for each in (f"{name}-out", "trained")]
        assert torch.equal(*logits)


@pytest.mark.usefixtures("eager")
@pytest.mark.long
def test_a_base_that_has_changed_is_never_loaded_and_one_that_has_moved_is(tmp_path):
    base, copy = tmp_path / "base", tmp_path / "copy"
    model = save_random(base)
    held_out = f"data.eval_path={tmp_path / 'train.npy'}"
    tune(tmp_path, "whole", LORA, "train.steps=5")
    tune(tmp_path, "run", LORA, held_out)
    model.save_pretrained(copy, max_shard_size="20KB")  # The same tensors, in other files.
    export(tmp_path / "run", tmp_path / "before")

    def refused(message, allowed=("false", "true")):
        for allow in allowed:
            with pytest.raises(InputError, match=message):
                tune(tmp_path, "run", LORA, "train.steps=5", f"checkpoint.allow_changes={allow}")
        with pytest.raises(InputError, match=message):
            run_here(evaluate_run, load_run(tmp_path / "run"))
        with pytest.raises(InputError, match=message):
            tune(tmp_path, "new", LORA, f"checkpoint.init_from={tmp_path / 'run'}")
        for adapter in (False, True):
            with pytest.raises(InputError, match=f"{message}|that folder is gone"):
                export(tmp_path / "run", tmp_path / "out", adapter=adapter)
        assert [each.name for each in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000003"]

    edit_config(base, rms_norm_eps=0.5)
    refused("its config.json has changed", allowed=("false",))
    model.model.norm.weight.data[5] += 1e-3
    model.save_pretrained(base)
    refused("its model.norm.weight has changed")
    shutil.rmtree(base)
    refused("there is no such folder")

    export(tmp_path / "run", tmp_path / "after", base=copy)
    assert_same_logits(load_model(tmp_path / "after"), load_model(tmp_path / "before"), tokens())
    tune(tmp_path, "run", LORA, "train.steps=5", f"model.pretrained={copy}", "checkpoint.allow_changes=true")
    assert column(tmp_path / "run") == column(tmp_path / "whole")
    assert open_weights(tmp_path / "run").base.name == str(copy)


@pytest.mark.usefixtures("eager")
@pytest.mark.long
def test_a_base_on_the_hub_is_named_by_its_commit(tmp_path, monkeypatch):
    save_random(tmp_path / "repo")
    keys = (f"model.pretrained={NAME}", LORA)
    with serving_hub(tmp_path / "cache", monkeypatch) as hub:
        commit = hub.push(tmp_path / "repo")
        tune(tmp_path, "whole", *keys, "train.steps=5")
        tune(tmp_path, "run", *keys)
        export(tmp_path / "run", tmp_path / "adapter", adapter=True)
        save_random(tmp_path / "repo", dtype=torch.bfloat16)
        # The next commit has other weights, and the adapter beside them.
        hub.push(shutil.copytree(tmp_path / "adapter", tmp_path / "repo", dirs_exist_ok=True))
        snapshot_download(NAME)
        tune(tmp_path, "run", *keys, "train.steps=5")
        with pytest.raises(InputError, match="was made for other weights"):
            tune(tmp_path, "new", *keys, f"lora.init_from={NAME}")
        tune(tmp_path, "new", *keys, f"lora.init_from={NAME}", f"model.revision={commit}", "train.steps=0")
    assert column(tmp_path / "run") == column(tmp_path / "whole")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, commit)


def test_a_checksum_does_not_depend_on_the_parts_that_it_is_read_in(tmp_path, monkeypatch):
    save_random(tmp_path)
    files = TensorFiles("model.pretrained", [tmp_path / "model.safetensors"])
    whole = [files.sha256(name) for name in files.shapes]
    monkeypatch.setattr(tensors, "_ELEMENTS_AT_ONCE", 100)
    assert [files.sha256(name) for name in files.shapes] == whole and len(set(whole)) == len(whole)


def train_in_turn(world, runs):
    """The tensors whose checksums this rank computed, in each run."""
    summed, sha256 = [], TensorFiles.sha256

    def noting(files, name):
        summed[-1].append(name)
        return sha256(files, name)

    TensorFiles.sha256 = noting
    try:
        for run in runs:
            summed.append([])
            train(job_of(run), world, Supervisor(io.StringIO()))
    finally:
        TensorFiles.sha256 = sha256
    return summed


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize("layouts", [("tp.size=2", "pp.stages=2"), ("fsdp.enabled=true", "cp.size=2")])
def test_other_layouts_resume_with_dropout_and_added_tokens(tmp_path, layouts):
    write_tokenizer(tmp_path / "base")
    size = len(json.loads((tmp_path / "base/tokenizer.json").read_text())["model"]["vocab"])
    save_random(tmp_path / "base", vocab_size=size)
    records = [json.dumps({"text": f"<a> the cat {number} <b>"}) for number in range(18)]
    (tmp_path / "text.jsonl").write_text("\n".join(records))
    keys = [
        *(
            LORA,
            "lora.dropout=0.3",
            "lora.also_train=[embed_tokens]",
            "lora.targets=[0.*.q_proj,1.*.down_proj]",
        ),
        *("data.add_tokens=['<a>','<b>']", f"data.path={tmp_path / 'text.jsonl'}", "data.pack=false"),
        *("train.seq_len=12", "train.steps=null", "train.epochs=1.4"),
    ]

    def run(name, *more):
        return tuning_run(tmp_path, name, *keys, *more)

    run_here(train, run("whole"))
    stops = ["train.steps=3", "train.steps=null"]  # An epoch has 5 steps.
    first, second = on_ranks(
        2, train_in_turn, [run("parts", *each) for each in zip(layouts, stops, strict=True)]
    )
    assert len(column(tmp_path / "whole")) == 7
    assert column(tmp_path / "parts") == pytest.approx(column(tmp_path / "whole"), rel=1e-5)
    frozen = sorted(open_weights(tmp_path / "parts").base.tensors)
    assert all(
        sorted(one + other) == frozen and one and other for one, other in zip(first, second, strict=True)
    )
