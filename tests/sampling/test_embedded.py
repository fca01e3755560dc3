"""The embedded sampler, on one process and a built-in model."""

import json
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch

from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.models import llama
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.sampling.draw import draw
from hyperlaunch.sampling.embedded import EmbeddedSampler
from hyperlaunch.sampling.end_tokens import end_tokens
from hyperlaunch.sampling.memory import BatchCost
from hyperlaunch.sampling.rows import CachedRows
from hyperlaunch.sampling.sampler import Request
from tests.pictures.families import FAMILIES, ID, save_processor
from tests.sampling.standing import Standing, assert_are_answers_of, ids_of, some_requests
from tests.train.runs import small_run


@pytest.fixture(scope="module")
def standing(tmp_path_factory):
    standing = Standing.of(small_run(tmp_path_factory.mktemp("run"), "run", "engine=eager"))
    torch.manual_seed(0)
    for name, shard in standing.engine.shards.items():
        if shard.trainable:
            shard.tensor.detach().normal_(float("norm" in name), 0.3)
    return standing


def plain(standing):
    model = llama.Llama(standing.model.shape)
    model.load_state_dict(standing.engine.state_dict())
    return model


def calls_of(sampler):
    """The shape of the tokens of each forward from now on."""
    shapes = []
    sampler._model.get_input_embeddings().register_forward_hook(lambda _, x, y: shapes.append(x[0].shape))
    return shapes


@pytest.mark.parametrize("temperature", [0, 0.7, 1])
def test_answers_have_the_models_log_probabilities(standing, temperature):
    requests = some_requests(temperature=temperature, max_tokens=(7, 80, 4, 7))  # One outgrows its cache.
    groups = standing.sampler().sample(requests)
    assert_are_answers_of(plain(standing), requests, groups)
    assert all(answer.is_cut_off for answers in groups for answer in answers)
    assert len({tuple(ids) for ids in ids_of(groups)[1]}) == (3 if temperature else 1)


def test_answers_follow_from_the_seed_and_not_from_the_batch(standing):
    sampler, requests = standing.sampler(), some_requests()
    requests[3] = replace(requests[3], temperature=1.3)
    together = ids_of(sampler.sample(requests))
    assert together == [ids_of(sampler.sample([request]))[0] for request in requests]
    assert together != ids_of(sampler.sample([replace(x, seed=x.seed + 2**40) for x in requests]))

    narrow = standing.sampler(cache_gib=1e-9)
    shapes = calls_of(narrow)
    assert ids_of(narrow.sample(requests)) == together
    assert {shape[0] for shape in shapes} == {1}


def test_a_prompt_is_computed_once_and_finished_rows_leave(standing):
    sampler = standing.sampler()
    shapes = calls_of(sampler)
    sampler.sample(some_requests(lengths=(6, 4), max_tokens=(2, 4)))
    assert shapes == [(2, 6), (6, 1), (3, 1), (3, 1)]


def test_a_short_prompt_is_not_padded_to_a_far_longer_one(standing):
    sampler = standing.sampler()
    shapes = calls_of(sampler)
    sampler.sample(some_requests(lengths=(60, 2, 3), max_tokens=(1, 1, 1)))
    assert shapes == [(2, 3), (1, 60)]


@pytest.mark.parametrize("cache_gib", [None, 2e-4])
def test_the_cache_stays_within_its_estimate(standing, monkeypatch, cache_gib):
    sizes, append = [], CachedRows.append

    def noting(rows, tokens):
        append(rows, tokens)
        held = (x for layer in rows._cache.layers for x in (layer.keys, layer.values))
        sizes.append(sum(x.untyped_storage().nbytes() for x in held))

    monkeypatch.setattr(CachedRows, "append", noting)
    standing.sampler(cache_gib=cache_gib).sample(some_requests(lengths=[8] * 4, max_tokens=[70] * 4))
    whole = BatchCost.of(standing.model, torch.float32).num_bytes(4, 12, 8, 70)
    bound = cache_gib * 2**30 if cache_gib else whole
    assert bound / 3 < max(sizes) <= bound <= whole


def test_an_answer_ends_with_its_end_token(standing):
    requests, ends = some_requests(), {3, 4, 5, 6}
    endless = ids_of(standing.sampler().sample(requests))
    sampler = EmbeddedSampler(standing.job, standing.model, standing.engine, ends, Supervisor())
    sampler.load_weights(0)
    answers = [answer for group in sampler.sample(requests) for answer in group]
    for answer, whole in zip(answers, (ids for group in endless for ids in group), strict=True):
        end = next((place + 1 for place, token in enumerate(whole) if token in ends), None)
        assert (answer.ids, answer.is_cut_off) == (whole[:end], end is None)
    assert {answer.is_cut_off for answer in answers} == {False, True}


def test_a_row_that_has_ended_does_not_run_past_its_limit(standing, monkeypatch):
    """A model with a table of positions may have none beyond it."""
    sampler = standing.sampler()
    requests = [Request([1, 2, 3], 1, 3, 1.0, 0), Request([1, 2], 15, 5, 1.0, 1)]
    monkeypatch.setattr(sampler, "_has_ended", lambda draft: draft.request is requests[0])
    shapes = calls_of(sampler)
    sampler.sample(requests)
    assert shapes[1:] == [(16, 1), (16, 1), (15, 1), (15, 1)]


def test_one_process_shares_its_weights(standing):
    own = {shard.tensor.data_ptr() for shard in standing.engine.shards.values()}
    assert {x.data_ptr() for x in standing.sampler()._model.parameters()} <= own


def test_a_signal_ends_sampling(standing):
    supervisor = Supervisor()
    supervisor.stop_signal = signal.SIGTERM
    with pytest.raises(Stopped):
        standing.sampler(supervisor).sample(some_requests())


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_has_diverged_says_so(standing, temperature):
    sampler = standing.sampler()
    sampler._model.lm_head.register_forward_hook(lambda _, x, logits: logits * torch.nan)
    with pytest.raises(HyperlaunchError, match="logits that are not finite"):
        sampler.sample([Request([1], 2, 3, temperature, 0)])


def test_tokens_are_drawn_as_often_as_they_are_likely():
    logits, count = torch.tensor([0.0, 2, -torch.inf, 1, -1, 0.5, 1.5, 0, -2, 1, 2.5]), 20_000
    tokens, logprobs = draw(logits.expand(count, -1), 1.5, [np.random.default_rng(0)] * count)
    expected = (logits / 1.5).softmax(0)
    deviation = (expected * (1 - expected) / count).sqrt()
    assert ((tokens.bincount() / count - expected).abs() <= 4 * deviation).all()
    torch.testing.assert_close(logprobs, expected[tokens].log())


def test_the_end_tokens_are_the_tokenizers_the_templates_and_the_models(tmp_path):
    save_processor(FAMILIES["llava"], tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<pad>"}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7], "top_k": 1}))
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}<start>{{ m.role }} {{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant {% endif %}"
    )
    model = BuiltModel(torch.nn.Identity(), {}, None, 288, pretrained_dir=tmp_path)
    assert set(end_tokens(DataConfig(), model)) == {ID["<pad>"], ID["<end>"], 7}
    assert end_tokens(DataConfig(tokenizer="bytes"), model) == []
    assert end_tokens(DataConfig(), replace(model, pretrained_dir=None)) == []
