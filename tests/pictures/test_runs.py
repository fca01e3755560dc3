"""All else holds with pictures: kept features, LoRA, DPO, evaluation, resuming, verify, plan and chat."""

import copy
import io
import json
import math
import os
import shutil
import sys

import peft
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from hyperlaunch.cli import chat
from hyperlaunch.config.job import Job
from hyperlaunch.data.pictures.processor import ProcessorSpec, load_processor
from hyperlaunch.engine.graph import tower as runner
from hyperlaunch.engine.graph.feature_cache import FeatureCache
from hyperlaunch.export.command import write_export
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.machine import cache as bound
from hyperlaunch.models.vision.tower import encode, without_padding
from hyperlaunch.plan.estimate import make_plan
from hyperlaunch.plan.machine import machine_for
from hyperlaunch.plan.text import tower_text
from hyperlaunch.plan.tower import picture_work
from hyperlaunch.tasks.build import model_of
from hyperlaunch.tasks.pictures import with_pictures_settled
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.resolve import after_trial
from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify
from tests.pictures.reference import (
    RATE,
    assert_same_updates,
    encoded,
    encoded_chats,
    is_of_text,
    load_whole,
    log_probability,
    own_processor,
    picture_run,
    text,
    write_chats,
    write_records,
)
from tests.pictures.test_families import assert_as_alone, train_each
from tests.ranks import on_ranks
from tests.train.runs import column, rows, run_here

pytestmark = pytest.mark.slow


@pytest.fixture
def go(tmp_path, checkpoint):
    data = write_chats(tmp_path)

    def go(family, name, *overrides):
        run = picture_run(checkpoint(family), data, tmp_path / name, *overrides)
        return run_here(train, preflight(Job(run), 1))

    return go


@torch.no_grad()
def mean_loss(model, chats):
    total = sum(log_probability(model.eval(), *each).item() for each in chats)
    return -total / sum(int((labels >= 0).sum()) for _, labels in chats)


def test_a_frozen_tower_sees_each_picture_once_and_no_padding(go, tmp_path, monkeypatch, own_cache):
    seen = []
    monkeypatch.setattr(runner, "encode", lambda body, inputs: seen.append(inputs) or encode(body, inputs))
    go("gemma4", "kept")
    assert len(seen) == 7 and all((each["image_position_ids"] >= 0).all() for each in seen)
    first, *_ = (file for file in (own_cache / "features").rglob("*") if file.is_file())
    first.write_bytes(bytes(first.stat().st_size))
    go("gemma4", "again")
    assert len(seen) == 8  # the damaged one
    go("gemma4", "anew", "data.feature_cache_gib=0")
    assert len(seen) == 8 + 14
    assert column(tmp_path / "kept") == column(tmp_path / "again") == column(tmp_path / "anew")


def test_kept_features_follow_the_scale_of_a_frozen_adapter(go, tmp_path):
    go("llava", "run", "lora.rank=4", "model.train_vision=true", "optimizer.lr=1")
    write_export(tmp_path / "run", tmp_path / "adapter", adapter=True, check=False)
    keys, file = (
        [f"lora.init_from={tmp_path}/adapter", "train.epochs=1"],
        tmp_path / "adapter/adapter_config.json",
    )
    go("llava", "as_trained", *keys)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"lora_alpha": 100}))
    go("llava", "kept", *keys)
    go("llava", "anew", *keys, "data.feature_cache_gib=0")
    assert column(tmp_path / "kept") == column(tmp_path / "anew") != column(tmp_path / "as_trained")


def test_kept_features_stay_within_their_bound_and_old_ones_make_way(own_cache):
    features = torch.ones(1, 250, 1)

    def keep(keys):
        bound._holds = None  # The last run has ended.
        for file in own_cache.glob("features/*/*"):
            os.utime(file, (0, file.stat().st_mtime - 10))
        cache = FeatureCache(3500)
        for key in keys:
            if cache.read(key, features.shape, features.dtype) is None:
                cache.write(key, features)
        assert sum(file.stat().st_size for file in own_cache.glob("features/*/*")) <= 3500
        return [key for key in keys if cache.read(key, features.shape, features.dtype) is not None]

    assert keep([b"a", b"b", b"c", b"d"]) == [b"a", b"b", b"c"]
    assert keep([b"c", b"e", b"f", b"g"]) == [b"c", b"e", b"f"]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("idefics3", ["model.train_vision=true", "recompute.policy=full"]),
        ("gemma3", ["model.train_vision=true", "lora.targets=[q_proj,v_proj]"]),
        ("qwen2_5_vl", []),
    ],
)
def test_an_adapter_loads_on_the_checkpoints_class_and_can_be_continued(
    go, tmp_path, checkpoint, family, keys
):
    held_out = write_chats(tmp_path, (2, 0, 1), "held")
    go(family, "run", "lora.rank=4", f"data.eval_path={held_out}", *keys)
    write_export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    write_export(tmp_path / "run", tmp_path / "merged")
    adapted = peft.PeftModel.from_pretrained(load_whole(checkpoint(family)), tmp_path / "adapter")
    moved = [name for name, x in adapted.named_parameters() if "lora_B" in name and x.any()]
    assert any(not is_of_text(name) for name in moved) == bool(keys)
    evaluated = pytest.approx(rows(tmp_path / "run", "eval")[-1]["eval_loss"], rel=1e-5)
    chats = encoded_chats(tmp_path / "merged", held_out)
    assert (
        mean_loss(adapted, chats) == evaluated
        and mean_loss(load_whole(tmp_path / "merged"), chats) == evaluated
    )
    assert (tmp_path / "adapter/preprocessor_config.json").exists()

    go(family, "further", f"lora.init_from={tmp_path}/adapter", f"data.path={held_out}", "train.epochs=1")
    assert column(tmp_path / "further")[0] == evaluated  # also where the tower's factors are now frozen


def test_qlora_leaves_the_tower_as_it_is_and_exports_what_it_trained(go, tmp_path, checkpoint):
    go("llava", "run", "lora.rank=4", "model.quantize=nf4", f"data.eval_path={tmp_path}/chats.jsonl")
    write_export(tmp_path / "run", tmp_path / "out")
    model, start = load_whole(tmp_path / "out"), load_whole(checkpoint("llava")).state_dict()
    assert all(x.equal(start[name]) for name, x in model.state_dict().items() if not is_of_text(name))
    loss = mean_loss(model, encoded_chats(tmp_path / "out", tmp_path / "chats.jsonl"))
    assert loss == pytest.approx(rows(tmp_path / "run", "eval")[-1]["eval_loss"], rel=1e-5)


def test_the_projector_trains_alone(go, tmp_path, checkpoint):
    go("llava", "run", "model.train_vision=true", "model.freeze=[vision_tower,language_model,lm_head]")
    write_export(tmp_path / "run", tmp_path / "out", check=False)
    model, start = load_whole(tmp_path / "out"), load_whole(checkpoint("llava")).state_dict()
    moved = {name.split(".")[1] for name, x in model.state_dict().items() if not x.equal(start[name])}
    assert moved == {"multi_modal_projector"} and column(tmp_path / "run")[1] < column(tmp_path / "run")[0]


@pytest.mark.parametrize(
    ("family", "engine"),
    [("qwen3_vl", "graph"), ("gemma3", "graph"), ("qwen3_5", "graph"), ("gemma3", "eager")],
)
def test_dpo_on_pairs_with_pictures(go, tmp_path, checkpoint, family, engine):
    pairs = []
    for record in map(json.loads, (tmp_path / "chats.jsonl").read_text().splitlines()):
        *prompt, chosen = record["messages"]
        rejected = {"role": "assistant", "content": [text("Not at all.")]}
        pairs.append(
            {"prompt": prompt, "chosen": [chosen], "rejected": [rejected], "images": record["images"]}
        )
    file = write_records(tmp_path / "pairs.jsonl", pairs)
    go(family, "run", "objective=dpo", f"data.path={file}", "model.train_vision=true", f"engine={engine}")

    model, processor = load_whole(checkpoint(family)), own_processor(checkpoint(family))

    def answer(pair, name):
        images = [Image.open(tmp_path / each) for each in pair["images"]]
        inputs, labels = encoded(processor, pair["prompt"] + pair[name], images)
        labels[0, : int((labels[0] < 0).nonzero().max())] = -100  # Earlier answers are of the prompt.
        return log_probability(model, inputs, labels)

    def margins():
        return torch.stack([answer(pair, "chosen") - answer(pair, "rejected") for pair in pairs])

    start, reference, losses = copy.deepcopy(model.state_dict()), margins().detach(), []
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(2):
        losses.append(-F.logsigmoid(0.1 * (margins() - reference)).mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert column(tmp_path / "run") == pytest.approx([loss.item() for loss in losses], rel=1e-4)
    write_export(tmp_path / "run", tmp_path / "out", check=False)
    assert_same_updates(load_whole(tmp_path / "out").state_dict(), model.state_dict(), start)


@pytest.mark.parametrize("keys", [[], ["model.train_vision=true", "lora.rank=4", "lora.dropout=0.2"]])
def test_a_resume_is_exact_with_or_without_kept_features(go, tmp_path, own_cache, keys):
    keys = [*keys, "optimizer=adamw", "optimizer.lr=0.01", "train.global_batch_size=1", "train.seq_len=128"]
    go("mistral3", "whole", *keys)
    go("mistral3", "parts", *keys, "train.epochs=1")
    shutil.rmtree(own_cache)
    go("mistral3", "parts", *keys)
    assert column(tmp_path / "parts") == column(tmp_path / "whole")


@pytest.mark.ranks
def test_a_trained_tower_resumes_on_other_layouts(tmp_path, checkpoint):
    data, folder = write_chats(tmp_path), checkpoint("qwen3_vl")
    keys = ["model.train_vision=true", "optimizer=adamw", "optimizer.lr=0.001", "optimizer.weight_decay=0.1"]
    layouts = ["fsdp.enabled=true", "pp.stages=2", "tp.size=2", "engine=eager"]
    runs = [
        picture_run(folder, data, tmp_path / "parts", *keys, f"train.epochs={number}", layout)
        for number, layout in enumerate(layouts, 1)
    ]
    on_ranks(2, train_each, runs)
    for name in ("parts", "whole"):
        run_here(train, picture_run(folder, data, tmp_path / name, *keys, "train.epochs=5"))
    assert column(tmp_path / "parts") == pytest.approx(column(tmp_path / "whole"), rel=1e-5)


@pytest.mark.ranks
@pytest.mark.parametrize(
    "keys",
    [
        ["pp.stages=2", "pp.schedule=zero_bubble", "tp.size=2"],
        [
            "cp.size=2",
            "fsdp.replicas=2",
            "offload.weights=true",
            "offload.optimizer=true",
            "recompute.policy=full",
        ],
    ],
)
def test_axes_combine(tmp_path, checkpoint, keys):
    data, folder = write_chats(tmp_path), checkpoint("qwen3_vl")
    on_ranks(4, train_each, [picture_run(folder, data, tmp_path / "run", "model.train_vision=true", *keys)])
    assert_as_alone(folder, data, tmp_path / "run", train_vision=True)


def test_a_compiled_step_trains_as_transformers_does(go, tmp_path, checkpoint):
    go("qwen3_vl", "run", "model.train_vision=true", "inductor.mode=regional")
    assert_as_alone(checkpoint("qwen3_vl"), tmp_path / "chats.jsonl", tmp_path / "run", train_vision=True)


def verified(world, run):
    supervisor = Supervisor(io.StringIO())
    verify(after_trial(Job(run)), world, supervisor)
    return supervisor.console.getvalue()


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "keys"),
    [("gemma3", ["cp.size=2", "precision=bf16"]), ("qwen2_5_vl", ["precision=fp16"]), ("llava_next", [])],
)
def test_verify_holds_a_layout_to_the_plain_model(tmp_path, checkpoint, family, keys):
    run = picture_run(
        checkpoint(family), write_chats(tmp_path), tmp_path / "run", "model.train_vision=true", *keys
    )
    assert "computes what one process would" in on_ranks(2, verified, run)[0]


def test_verify_finds_positions_that_are_wrong(tmp_path, checkpoint, monkeypatch):
    monkeypatch.setattr(runner, "mrope_of", lambda numbers, positions, _: positions[..., None].repeat(3, -1))
    run = picture_run(checkpoint("qwen2_5_vl"), write_chats(tmp_path), tmp_path / "run")
    with pytest.raises(Exception, match="differs from one plain process"):
        run_here(verify, run)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "gemma4", "qwen2_5_vl", "qwen3_vl", "mistral3"])
def test_a_plan_counts_the_flops_that_a_tower_has(tmp_path, checkpoint, family):
    job = with_pictures_settled(Job(picture_run(checkpoint(family), write_chats(tmp_path), tmp_path / "run")))
    spec, size = ProcessorSpec(checkpoint(family)), (64, 64)
    work = picture_work(model_of(job, weights=False).tower, spec, size)
    outputs = without_padding(load_processor(spec)([Image.new("RGB", size, "grey")]))
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        encode(
            load_whole(checkpoint(family)).base_model,
            {name: torch.from_numpy(x) for name, x in outputs.items()},
        )
    assert work.matmul_flops + work.attention_flops == pytest.approx(counter.get_total_flops(), rel=0.1)


def test_a_plan_has_the_towers_time_and_memory(tmp_path, checkpoint):
    def plan(*keys):
        run = picture_run(
            checkpoint("qwen3_vl"), write_chats(tmp_path), tmp_path / "run", "hardware=h100", *keys
        )
        job = after_trial(Job(run), weights=False)
        return make_plan(job, model_of(job, weights=False), run.batch_shape(True), machine_for(job))

    keys = ["train.global_batch_size=8"]
    frozen, trained = plan(*keys), plan(*keys, "model.train_vision=true")
    assert frozen.tower.pictures_on_a_rank == 320 // 16 and "are frozen" in tower_text(frozen.tower)
    assert 0 < frozen.tower.step_s < frozen.step_s and math.isclose(
        trained.tower.picture_s, 4 * frozen.tower.picture_s
    )
    assert trained.tower.activation_bytes > frozen.tower.activation_bytes > 0
    assert trained.fullest.peak_bytes > frozen.fullest.peak_bytes and "tower" in frozen.to_json()


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_chat_answers_by_the_picture(go, tmp_path, monkeypatch, capsys, family):
    for colour in ("red", "blue"):
        Image.new("RGB", (40, 40), colour).save(tmp_path / f"{colour}.png")
    records = [{"prompt": "?", "completion": colour, "image": f"{colour}.png"} for colour in ("red", "blue")]
    keys = ["optimizer=adamw", "optimizer.lr=0.01", "train.epochs=60", "train.global_batch_size=1"]
    go(
        family,
        "run",
        f"data.path={write_records(tmp_path / 'colours.jsonl', records)}",
        *keys,
        "train.seq_len=96",
    )

    def answer(typed, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        capsys.readouterr()
        chat.main([str(tmp_path / "run"), "--max-new-tokens", "8", *flags])
        return capsys.readouterr().out.strip()

    assert answer("?\n", "--image", f"{tmp_path}/red.png") == "red"
    assert answer(f"/image {tmp_path}/blue.png\n?\n") == "blue"


def test_the_exported_processor_has_the_runs_settings(go, tmp_path):
    go("idefics3", "run", "+data.processor_args.do_image_splitting=false", "train.epochs=1")
    assert any("Checked: the processor" in line for line in write_export(tmp_path / "run", tmp_path / "out"))
    assert own_processor(tmp_path / "out").image_processor.do_image_splitting is False


def test_a_run_on_text_has_no_tower_and_a_run_on_pictures_can_start_from_it(go, tmp_path):
    said = go("idefics3", "text", f"data.path={write_chats(tmp_path, (0, 0), 'texts')}")
    assert "Pictures" not in said and "Packing is off" not in said
    assert "Pictures    7." in go("idefics3", "pictures", f"checkpoint.init_from={tmp_path}/text")
