"""The client of vLLM, against a server that samples from the weights which it was really sent."""

import json
import signal
import socket
import threading
from dataclasses import replace

import pytest
import torch
import transformers

from hyperlaunch.config.compose import compose
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.sampling.build import check_sampler
from hyperlaunch.sampling.sampler import Request
from hyperlaunch.sampling.vllm import connection, weights_folder
from tests.sampling.standing import Standing, assert_are_answers_of, ids_of, some_requests
from tests.sampling.vllm_engine import Failure
from tests.sampling.vllm_server import HangUp, serving
from tests.tiny_families import with_random_weights
from tests.train.runs import token_file

pytestmark = pytest.mark.long
PROCESSED, LORA = "--logprobs-mode=processed_logprobs", "lora.rank=4"
COMPLETIONS, RELOAD = "/v1/completions", "/collective_rpc"
REQUESTS = some_requests(lengths=(5, 1), max_tokens=(3, 2))
AT_ONE = [replace(request, temperature=1.0) for request in REQUESTS]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(connection, "_PAUSE_S", 0.01)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its makers advise sampling from a part of the distribution, as most do."""
    folder = tmp_path_factory.mktemp("base")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=33, **sizes))
    with_random_weights(model).save_pretrained(folder)
    advice = {"top_k": 3, "top_p": 0.5, "min_p": 0.2, "repetition_penalty": 1.5, "temperature": 0.3}
    (folder / "generation_config.json").write_text(json.dumps(advice | {"eos_token_id": list(range(16))}))
    return folder


def standing_on(base, folder, *overrides):
    keys = [f"model.pretrained={base}", f"data.path={token_file(folder / 'train.npy', 40)}", "engine=eager"]
    keys += ["train.seq_len=24", "train.global_batch_size=2", "launch.device=cpu", "train.steps=1"]
    return Standing.of(compose([*keys, f"run.dir={folder / 'run'}", *overrides]))


@torch.no_grad()
def move_weights(standing):
    """Move the weights far from where they were."""
    for name, spec in standing.engine.layout.state.items():
        if spec.trainable:
            standing.engine.shards[name].tensor.add_(0.2 * torch.randn(spec.shape))


def assert_is_policy(standing, sampler, requests=REQUESTS):
    """The embedded sampler has its own way to the engine's weights, and its own tests."""
    groups, greedy = sampler.sample(requests), [replace(x, temperature=0.0) for x in requests]
    found, expected = sampler.sample(greedy), standing.sampler().sample(greedy)
    assert ids_of(found) == ids_of(expected)
    for ours, theirs in zip(sum(found, []), sum(expected, []), strict=True):  # noqa: RUF017
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
    return groups


def once(server, path, action, skip=0):
    """Run `action` before one of the calls of `path`."""
    count = iter(range(10**6))
    server.before = lambda called: action() if called == path and next(count) == skip else None


def fail(error):
    raise error


@pytest.mark.parametrize("temperature", [0.7, 1.0, 0.0])
def test_answers_come_from_the_whole_distribution_whatever_the_model_advises(base, tmp_path, temperature):
    requests = some_requests(temperature=temperature)
    with serving(base, *[PROCESSED] * (temperature == 0.7)) as server:
        sampler = standing_on(base, tmp_path).sampler(server=f"{server.url}/v1/")
        groups = sampler.sample(requests)
        assert server.calls.count(COMPLETIONS) == len(requests) + (temperature == 0.7)
        assert ids_of(sampler.sample(requests[::-1])) == ids_of(groups[::-1])
    assert_are_answers_of(transformers.LlamaForCausalLM.from_pretrained(base), requests, groups)
    assert all(answer.is_cut_off for answers in groups for answer in answers)
    assert len({tuple(answer.ids) for answer in groups[0]}) == (3 if temperature else 1)


def test_an_answer_ends_with_the_runs_end_token(base, tmp_path, monkeypatch):
    monkeypatch.setattr("hyperlaunch.sampling.vllm.sampler.end_tokens", lambda *_: [20, 21, 22, 23])
    with serving(base) as server:
        sampler = standing_on(base, tmp_path).sampler(server=server.url)
        (answers,) = sampler.sample([Request([1, 2], 12, 6, 1.0, 2**64 - 1)])
    assert {answer.is_cut_off for answer in answers} == {True, False}
    for answer in answers:
        ends = [20 <= token <= 23 for token in answer.ids]
        assert ends == [False] * (len(ends) - 1) + [not answer.is_cut_off]


@pytest.mark.parametrize(
    ("overrides", "merge", "num_reloads", "num_adapters"),
    [
        ([], False, 2, 0),
        ([LORA], False, 0, 2),
        ([LORA, "lora.rank_stabilized=true", "model.quantize=nf4"], False, 1, 2),
        ([LORA], True, 2, 0),
        ([LORA, "lora.also_train=[norm]"], False, 2, 0),
        ([LORA, "lora.targets=[q_proj,lm_head]"], False, 2, 0),
    ],
)
def test_each_version_reaches_the_server(
    base, tmp_path, monkeypatch, overrides, merge, num_reloads, num_adapters
):
    monkeypatch.setattr(weights_folder, "SHARD_BYTES", 4000)
    standing = standing_on(base, tmp_path, *overrides)
    with serving(base, PROCESSED, whole=num_reloads > 0, adapters=num_adapters > 0) as server:
        sampler = standing.sampler(server=server.url, merge_adapter=merge)
        before = assert_is_policy(standing, sampler)
        move_weights(standing)
        sampler.load_weights(0)  # as for the average of the same step
        assert assert_is_policy(standing, sampler) != before
    assert (server.calls.count(RELOAD), server.calls.count("/v1/load_lora_adapter")) == (
        num_reloads,
        num_adapters,
    )
    assert len(server.routes.adapters) == (num_adapters > 0)
    folder = tmp_path / "run" / "server"
    assert len(list(folder.glob("*-rank0"))) == (num_adapters > 0) + (num_reloads > 0)
    sampler.close()
    assert not list(folder.glob("*-rank0"))


def test_the_prefix_cache_does_not_outlive_its_weights_even_if_it_is_not_cleared(base, tmp_path):
    standing = standing_on(base, tmp_path)
    with serving(base, PROCESSED) as server:
        server.routes.table["POST /pause"] = lambda **_: None
        sampler = standing.sampler(server=server.url)
        assert_is_policy(standing, sampler)
        move_weights(standing)
        sampler.load_weights(1)
        assert_is_policy(standing, sampler)


@pytest.mark.parametrize(
    "overrides", [[], [LORA], pytest.param([LORA, "model.quantize=int8"], marks=pytest.mark.slow)]
)
def test_a_restart_before_any_call_leaves_the_answers_as_they_were(base, tmp_path, overrides):
    standing = standing_on(base, tmp_path, *overrides)
    move_weights(standing)
    with serving(base) as server:
        expected = standing.sampler(server=server.url).sample(AT_ONE)
        calls = [path for path in server.calls if path != "/health"]
        assert_is_policy(standing, standing.sampler(server=server.url), AT_ONE)
        for index, path in enumerate(calls):
            server.restart()
            old = server.routes
            once(server, path, server.restart, skip=calls[:index].count(path))
            assert standing.sampler(server=server.url).sample(AT_ONE) == expected, path
            assert server.routes is not old


@pytest.mark.slow
@pytest.mark.parametrize("error", [HangUp(), Failure(503, "Busy"), Failure(500, "Once")])
@pytest.mark.parametrize("path", [RELOAD, COMPLETIONS])
def test_only_what_has_failed_is_asked_again(base, tmp_path, path, error):
    standing = standing_on(base, tmp_path)
    move_weights(standing)
    with serving(base) as server:
        once(server, path, lambda: fail(error))
        sampler = standing.sampler(server=server.url)
        groups = sampler.sample(AT_ONE)
        assert server.calls.count(COMPLETIONS) == 2 + (path == COMPLETIONS)
        assert assert_is_policy(standing, sampler, AT_ONE) == groups


def test_weights_whose_loading_fails_after_a_restart_are_sent_again(base, tmp_path):
    """The server has their label by then, and still its first weights."""
    standing = standing_on(base, tmp_path)
    move_weights(standing)
    with serving(base) as server:
        sampler = standing.sampler(server=server.url, server_timeout_s=3)
        expected = sampler.sample(AT_ONE)
        server.restart()
        once(server, RELOAD, lambda: fail(HangUp()))
        assert sampler.sample(AT_ONE) == expected


def test_a_healthy_server_that_always_hangs_up_is_not_asked_for_ever(base, tmp_path):
    with serving(base) as server, pytest.raises(HyperlaunchError, match=r"it hung up.*4 times in a row"):
        server.before = lambda path: fail(HangUp()) if path == COMPLETIONS else None
        standing_on(base, tmp_path).sampler(server=server.url).sample(AT_ONE)


def test_an_aborted_answer_is_not_taken_for_a_whole_one(base, tmp_path):
    def abort(path, answer):
        if path == COMPLETIONS and server.calls.count(path) == 1:
            answer["choices"][0] |= {"finish_reason": "abort", "token_ids": [], "logprobs": None}
        return answer

    with serving(base) as server:
        server.after = abort
        (answers,) = standing_on(base, tmp_path).sampler(server=server.url).sample(AT_ONE[:1])
    assert [len(answer.ids) for answer in answers] == [3, 3, 3]


def test_a_new_launch_clears_up_after_a_killed_one(base, tmp_path):
    standing = standing_on(base, tmp_path, LORA, "model.quantize=nf4")
    with serving(base) as server:
        standing.sampler(server=server.url).sample(AT_ONE)
        server.routes.pause()
        server.routes.adapters["of-someone-else"] = {}
        move_weights(standing)
        assert_is_policy(standing, standing.sampler(server=server.url), AT_ONE)
    assert len(server.routes.adapters) == 2 and "of-someone-else" in server.routes.adapters
    assert len(list((tmp_path / "run" / "server").glob("*-rank0"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "flags", "gates", "message"),
    [
        ([], [PROCESSED], {"whole": False}, "takes no whole weights.*VLLM_SERVER_DEV_MODE=1 vllm serve"),
        ([LORA], [PROCESSED], {"adapters": False}, "takes no adapters.*UPDATING=1 vllm serve.*--enable-lora"),
        (["lora.rank=20"], [PROCESSED], {}, "greater than max_lora_rank.*merge_adapter.*--max-lora-rank=32"),
        ([], [], {}, "without the temperature. Start it with --logprobs-mode=processed_logprobs"),
        ([], ["--logprobs-mode=processed_logits"], {}, "--logprobs-mode=processed_logprobs"),
        ([], [PROCESSED, "--max-model-len=6"], {}, "maximum context length.*--max-model-len=24"),
    ],
)
def test_a_server_with_the_wrong_flags_is_told_the_right_ones(
    base, tmp_path, overrides, flags, gates, message
):
    with serving(base, *flags, **gates) as server, pytest.raises(HyperlaunchError, match=message):
        standing_on(base, tmp_path, *overrides).sampler(server=server.url).sample(REQUESTS)


@pytest.mark.parametrize("overrides", [[], [LORA]])
def test_a_folder_that_the_server_does_not_see_is_named(base, tmp_path, overrides):
    with serving(base) as server:
        sampler = standing_on(base, tmp_path, *overrides).sampler(server=server.url)
        (tmp_path / "run").rename(tmp_path / "elsewhere")
        with pytest.raises(
            HyperlaunchError, match=r"see .*/run/server under that path \(generation.server_dir"
        ):
            sampler.sample(AT_ONE)


def test_a_folder_that_cannot_be_written_is_named(base, tmp_path):
    (tmp_path / "file").touch()
    with (
        serving(base) as server,
        pytest.raises(HyperlaunchError, match=r"Cannot write.*generation.server_dir"),
    ):
        standing_on(base, tmp_path).sampler(server=server.url, server_dir=f"{tmp_path}/file").sample(AT_ONE)


def test_two_runs_on_one_server_never_get_each_others_answers(base, tmp_path):
    for name in "abc":
        (tmp_path / name).mkdir()
    with serving(base) as server:
        first, second = (standing_on(base, tmp_path / name).sampler(server=server.url) for name in "ab")
        first.sample(AT_ONE)
        second.sample(AT_ONE)
        with pytest.raises(HyperlaunchError, match="Give each run its own server"):
            first.sample(AT_ONE)
        with pytest.raises(HyperlaunchError, match="would lie on the wrong base. Restart it"):  # noqa: RUF043
            standing_on(base, tmp_path / "c", LORA).sampler(server=server.url).sample(AT_ONE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_versions": None}, "does not say which weights answered"),
        ({"token_ids": [3], "logprobs": {"token_logprobs": [-1.0]}}, "cuts answers off after 1 tokens"),
        ({"finish_reason": "stop"}, "ends answers at other tokens"),
        ({"prompt_token_ids": [0]}, "makes 1 tokens of a prompt that has 5"),
        ({"logprobs": None}, "otherwise than vLLM"),
    ],
)
def test_an_answer_that_is_not_what_was_asked_for_is_refused(base, tmp_path, change, message):
    with serving(base) as server, pytest.raises(HyperlaunchError, match=message):
        server.after = lambda path, answer: (
            {"choices": [choice | change for choice in answer["choices"]]} if path == COMPLETIONS else answer
        )
        standing_on(base, tmp_path).sampler(server=server.url).sample(AT_ONE[:1])


def test_the_api_key_comes_from_the_environment_and_is_never_shown(base, tmp_path, monkeypatch):
    standing = standing_on(base, tmp_path, LORA)
    with serving(base, VLLM_API_KEY="right-key") as server:
        with pytest.raises(InputError, match="asks for an API key. Set VLLM_API_KEY"):  # noqa: RUF043
            standing.sampler(server=server.url).sample(AT_ONE)
        monkeypatch.setenv("VLLM_API_KEY", "wrong-key")
        with pytest.raises(InputError, match="does not take the key") as refusal:
            standing.sampler(server=server.url).sample(AT_ONE)
        assert "wrong-key" not in str(refusal.value)
        monkeypatch.setenv("VLLM_API_KEY", "right-key\n")
        sampler = standing.sampler(server=server.url)
        assert sampler.sample(AT_ONE)
        once(server, COMPLETIONS, lambda: fail(Failure(400, "Bearer right-key is fine, but")))
        with pytest.raises(HyperlaunchError, match=r"Bearer \*\*\* is fine"):
            sampler.sample(AT_ONE)


@pytest.fixture
def port():
    """This test's own, on which nothing answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


@pytest.mark.parametrize(("is_frozen", "message"), [(False, "Connection refused"), (True, "does not answer")])
def test_the_wait_for_a_missing_or_frozen_server_ends(base, tmp_path, port, is_frozen, message):
    if is_frozen:
        port.listen()
    supervisor, url = Supervisor(), f"http://127.0.0.1:{port.getsockname()[1]}"
    sampler = standing_on(base, tmp_path).sampler(supervisor, server=url, server_wait_s=0.5)
    with pytest.raises(HyperlaunchError, match=f"{message}.*generation.server_wait_s.*vllm serve"):
        sampler.sample(AT_ONE)
    assert supervisor.num_beats


@pytest.mark.parametrize("end", ["timeout", "signal", "close"])
def test_the_wait_for_a_slow_server_ends(base, tmp_path, end):
    supervisor, is_over = Supervisor(), threading.Event()

    def hang():
        supervisor.stop_signal = signal.SIGTERM if end == "signal" else None
        if end == "close":
            sampler.close()
        is_over.wait()

    with serving(base, whole=False) as server:
        once(server, COMPLETIONS, hang)
        patience = {"server_timeout_s": 0.5} if end == "timeout" else {}
        sampler = standing_on(base, tmp_path, LORA).sampler(supervisor, server=server.url, **patience)
        with pytest.raises(Stopped if end == "signal" else HyperlaunchError) as raised:
            sampler.sample(AT_ONE)
        is_over.set()
    assert ("generation.server_timeout_s" in str(raised.value)) == (end == "timeout")


def test_a_request_that_a_vanished_server_leaves_open_is_asked_again(base, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "_HEALTH_EVERY_S", 0.01)
    is_over = threading.Event()

    def vanish():
        server.restart()
        once(server, "/health", lambda: fail(Failure(503, "Starting")))
        is_over.wait()

    with serving(base) as server:
        once(server, COMPLETIONS, vanish)
        assert len(standing_on(base, tmp_path).sampler(server=server.url).sample(AT_ONE)) == 2
        is_over.set()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["generation.server=localhost:8000"], "is not a URL such as"),
        (["generation.server=http://localhost:99999"], "is not a URL such as"),
        (["generation.server=http://me:secret@localhost:8000"], "VLLM_API_KEY"),
        (["generation.server=http://localhost:8000?key=secret"], "VLLM_API_KEY"),
        (["generation.server_args=[--api-key,secret]"], "would store a secret"),
        (["generation.temperature=2.5"], "beyond what vLLM takes"),
        (["generation.server=null", "generation.server_wait_s=5"], "no effect with generation.server=null"),
        (["generation.server=http://gpu7:8000", "generation.server_gpus=2"], "which no command starts"),
    ],
)
def test_bad_keys_are_refused(overrides, message):
    keys = dict(
        override.split("=", 1) for override in ("generation.server=http://localhost:8000", *overrides)
    )
    with pytest.raises(InputError, match=message) as refusal:
        compose([f"{key}={value}" for key, value in keys.items()])
    assert "secret" not in str(refusal.value).replace("store a secret", "")


def test_plain_weights_are_not_sent_into_the_places_of_packed_ones(base, tmp_path):
    standing = standing_on(base, tmp_path)
    with serving(base, "--quantization=fp8") as server:
        sampler = standing.sampler(server=server.url)
        sampler._served._is_prequantized = True
        with pytest.raises(HyperlaunchError, match=r"holds the model as fp8.*/server/latest"):
            sampler.sample(AT_ONE)
    assert RELOAD not in server.calls


def test_a_model_that_vllm_cannot_load_is_refused(base, tmp_path):
    standing = standing_on(base, tmp_path)
    generation = replace(standing.job.recipe.generation, server="http://localhost:8000")
    with pytest.raises(InputError, match="needs a model that vLLM can load"):
        check_sampler(
            standing.job.with_sections(generation=generation), replace(standing.model, hub_config=None)
        )
