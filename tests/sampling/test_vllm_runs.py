"""Whole runs, and other kinds of models, on the test server."""

import json
import socket
import threading
from dataclasses import replace
from unittest.mock import patch

import pytest
import transformers
from PIL import Image

from hyperlaunch.config.compose import compose
from hyperlaunch.config.stored import run_to_evaluate
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.launch.cluster.server import server_beside
from hyperlaunch.sampling.sampler import Request
from hyperlaunch.train.evaluate import evaluate_run
from hyperlaunch.train.trainer import train
from tests.launch.kills import run_trials
from tests.launch.launchers import Launcher, losses, train_command
from tests.pictures.families import save_family
from tests.pictures.reference import own_processor, picture_run, write_chats
from tests.ranks import on_ranks
from tests.sampling.served_kills import SHAPE, ServedTrial, write_inputs
from tests.sampling.standing import Standing, ids_of
from tests.sampling.test_vllm import AT_ONE, assert_is_policy, move_weights, standing_on
from tests.sampling.vllm_server import Server, serving
from tests.tiny_families import save_tiny
from tests.train.runs import column, rows, run_here


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERLAUNCH_CACHE", str(tmp_path / "cache"))


def overrides_of(folder, url, *overrides, pretrained=False):
    """Steps that are large enough for the gap to show weights that are one step old."""
    recipe, model = write_inputs(folder)
    if pretrained:
        recipe = [f"model.pretrained={model}", *(key for key in recipe if not key.startswith("model."))]
    keys = ["train.seq_len=32", "train.global_batch_size=2", "train.micro_batch_size=1", "train.steps=3"]
    keys += ["optimizer.lr=0.05", "lr_schedule.kind=constant", "lr_schedule.warmup_steps=0"]
    keys += ["inductor.mode=none", f"run.dir={folder / 'run'}", f"generation.server={url}"]
    merged = dict(override.split("=", 1) for override in (*recipe, *keys, *overrides))
    return [f"{key}={value}" for key, value in merged.items()]


@pytest.mark.long
@pytest.mark.parametrize(
    "overrides",
    [
        ["lora.rank=4", "generation.temperature=0.8"],
        pytest.param(["data.eval_fraction=0.1", "eval.every=1", "eval.prompts=[Hi]"], marks=pytest.mark.slow),
        pytest.param(["lora.rank=4", "model.quantize=nf4"], marks=pytest.mark.slow),
    ],
)
def test_a_run_samples_each_step_from_its_present_weights(tmp_path, overrides):
    flags = server_beside(
        compose(overrides_of(tmp_path, "http://localhost:8000", *overrides, pretrained=True))
    )
    with Server([*flags.command[1:], "--port=0"], flags.environment) as server:
        run_here(train, compose(overrides_of(tmp_path, server.url, *overrides, pretrained=True)))
    gaps = column(tmp_path / "run", "sampler_gap")
    assert len(gaps) == 3 and max(gaps) < 1e-4
    assert not list((tmp_path / "run" / "server").glob("*-rank0"))


@pytest.mark.slow
def test_ahead_the_server_is_exactly_one_update_behind(tmp_path):
    with serving(write_inputs(tmp_path)[1]) as server:
        run_here(train, compose(overrides_of(tmp_path, server.url, "generation.ahead=true")))
    first, *later = column(tmp_path / "run", "sampler_gap")
    assert first < 1e-4 < 1e-2 < min(later)
    steps = [rows(tmp_path / "run" / "rollouts", f"step-{step}")[0]["weights_of_step"] for step in (1, 2, 3)]
    assert steps == [0, 0, 1]


@pytest.mark.slow
def test_an_evaluation_leaves_the_runs_server_alone(tmp_path):
    keys, folder = ["data.eval_fraction=0.1", "train.steps=1", "generation.ahead=true"], str(tmp_path / "run")
    with serving(write_inputs(tmp_path)[1]) as server:
        run_here(train, compose(overrides_of(tmp_path, server.url, *keys)))
        server.calls.clear()
        assert "reward" in run_here(evaluate_run, run_to_evaluate(folder, [])) and not server.calls
        with pytest.raises(InputError, match=r"needs generation\.server_dir"):
            run_to_evaluate(folder, [named := f"generation.server={server.url}"])
        run_here(evaluate_run, run_to_evaluate(folder, [named, f"generation.server_dir={tmp_path}"]))
        assert "/v1/completions" in server.calls


@pytest.mark.slow
@pytest.mark.ranks
def test_a_run_in_a_bucket_sends_its_weights_through_a_local_folder(tmp_path, bucket):
    with serving(write_inputs(tmp_path)[1]) as server:
        keys = overrides_of(tmp_path, server.url, f"run.dir={bucket.url}/run")
        with Launcher(train_command(*keys)) as launcher:
            assert launcher.wait() == 2 and "generation.server_dir" in launcher.output
        with Launcher(train_command(*keys, f"generation.server_dir={tmp_path}")) as launcher:
            assert launcher.wait() == 0
    assert server.calls.count("/collective_rpc") == 3
    assert "run/metrics.jsonl" in bucket.keys("run") and not bucket.keys("run/server")


@pytest.mark.slow
def test_an_adapter_on_another_base_stops_the_run(tmp_path):
    config = transformers.LlamaConfig(**SHAPE, initializer_range=0.5)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "other")
    keys = ["lora.rank=4", "generation.max_tokens=16"]
    with serving(tmp_path / "other") as server, pytest.raises(HyperlaunchError, match="from another model"):
        run_here(train, compose(overrides_of(tmp_path, server.url, *keys, pretrained=True)))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "qwen3_5", "gemma3", "phi3"])
@pytest.mark.parametrize("overrides", [[], ["lora.rank=4"]], ids=["whole", "lora"])
def test_the_names_fit_the_published_class(tmp_path, family, overrides):
    save_tiny(family, tmp_path / "base")
    standing = standing_on(tmp_path / "base", tmp_path, *overrides)
    move_weights(standing)
    with serving(tmp_path / "base") as server:
        assert_is_policy(standing, standing.sampler(server=server.url), AT_ONE)


@pytest.mark.slow
def test_with_added_tokens_the_server_starts_from_the_runs_weights(tmp_path):
    base, data = save_family("llava", tmp_path / "base"), write_chats(tmp_path, counts=(0, 0))
    added = f"data.add_tokens={json.dumps([f'<own{n}>' for n in range(40)])}"
    run = picture_run(base, data, tmp_path / "run", "engine=eager", "lora.rank=4", added)
    standing, requests = Standing.of(run), [Request([5, 300, 7], 2, 3, 1.0, 0)]
    move_weights(standing)
    with serving(base) as server:
        sampler = standing.sampler(server=server.url)
        with pytest.raises(HyperlaunchError, match=r"another shape.*vllm serve \S+/latest"):
            sampler.sample(requests)
        server.options.model, server.options.skip_tokenizer_init = f"{tmp_path}/run/server/latest", True
        server.restart()
        assert_is_policy(standing, sampler, requests)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [("idefics3", ["lora.rank=4"]), ("gemma3", []), ("qwen3_vl", ["lora.rank=4", "model.train_vision=true"])],
)
def test_pictures(tmp_path, family, overrides):
    base, data = save_family(family, tmp_path / "base"), write_chats(tmp_path, counts=(1, 0, 2))
    standing = Standing.of(picture_run(base, data, tmp_path / "run", "engine=eager", *overrides))
    move_weights(standing)
    processor, gallery = own_processor(base), standing.data.gallery
    numbers, requests = iter(range(len(gallery))), []
    for seed, record in enumerate(map(json.loads, data.read_text().splitlines())):
        options = {"tokenize": False, "add_generation_prompt": True}
        text = processor.tokenizer.apply_chat_template(record["messages"][:1], **options)
        images = [Image.open(tmp_path / name) for name in record["images"]]
        given = {"images": [images]} if images else {}
        ids = processor(text=[text], add_special_tokens=False, return_tensors="pt", **given)["input_ids"]
        requests.append(Request(ids[0].tolist(), 2, 3, 1.0, seed, [gallery[next(numbers)] for _ in images]))
    with serving(base) as server:
        sampler = standing.sampler(server=server.url)
        assert_is_policy(standing, sampler, requests)
        if family == "idefics3":
            server.options.mm_processor_kwargs = {"do_image_splitting": False}
            with pytest.raises(HyperlaunchError, match=r"tokens of a prompt.*data.processor_args"):
                sampler.sample(requests)


def _sample_on_a_node_of_its_own(world, overrides):
    with patch.object(socket, "gethostname", lambda: f"node{world.rank}"):
        standing = Standing.of(compose(overrides), world)
        with serving(write_inputs(standing.job.folder.parent)[1]) as server:
            sampler = standing.sampler(server=server.url)
            greedy = [replace(request, temperature=0.0) for request in AT_ONE]
            return sampler.ranks, ids_of(sampler.sample(greedy)), ids_of(standing.sampler().sample(greedy))


@pytest.mark.slow
@pytest.mark.ranks
def test_each_node_samples_from_its_own_server(tmp_path):
    overrides = overrides_of(tmp_path, "null", "tp.size=2")
    for ranks, found, expected in on_ranks(2, _sample_on_a_node_of_its_own, overrides):
        assert ranks == [0, 1] and found == expected


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("ahead", ["false", "true"])
def test_sigterm_while_the_server_hangs_saves_the_finished_steps(tmp_path, ahead):
    hangs, is_over = threading.Event(), threading.Event()

    def hang(path):
        if path == "/v1/completions" and server.calls.count("/collective_rpc") > 2:
            hangs.set()
            is_over.wait()

    with serving(write_inputs(tmp_path)[1]) as server:
        server.before, folder = hang, tmp_path / "run"
        keys = ["train.steps=100", "checkpoint.every=0", "launch.timeout_s=20", f"generation.ahead={ahead}"]
        with Launcher(train_command(*overrides_of(tmp_path, server.url, *keys))) as launcher:
            launcher.until(hangs.is_set)
            launcher.process.terminate()
            assert launcher.wait() == 143 and "Traceback" not in launcher.output
        is_over.set()
    last_step, _ = losses(folder)[-1]
    assert last_step >= 2 and [x.name for x in (folder / "checkpoints").iterdir()] == [
        f"step-{last_step:08d}"
    ]


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.fresh
def test_kills_lose_and_repeat_no_step(tmp_path):
    overrides = ["train.steps=16", "launch.nproc_per_node=1"]
    kills, failures = run_trials(tmp_path, 2, 2, 1, overrides, ServedTrial)
    assert not failures, failures[0]
    assert {victim for victim, _ in kills} == {"server", "rank"}
