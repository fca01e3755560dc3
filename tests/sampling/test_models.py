"""Each kind of model samples what `transformers`, or its own plain forward, computes."""

import json

import pytest
import torch
from PIL import Image
from torch import nn

from hyperlaunch.errors import InputError
from hyperlaunch.models.build import build_model
from hyperlaunch.sampling.sampler import Request
from hyperlaunch.sampling.twin import has_cache
from tests.pictures.families import FAMILIES, save_family
from tests.pictures.reference import load_whole, own_processor, picture_run, write_chats
from tests.recurrent.hybrids import FIELDS, save_hybrid
from tests.sampling.standing import Standing, assert_are_answers_of, some_requests
from tests.tiny_families import save_tiny
from tests.train.runs import small_run
from tests.train.tuning import load_model, tuning_run

DENSE = [
    "gemma3_text",
    "gemma2",
    "gemma4_text",
    "gpt2",
    "gpt_neox",
    "opt",
    "bloom",
    "phi3",
    "falcon",
    "mistral",
]
MIXTURES = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text"]
SHAPES = {
    "qwen2": ["model.qkv_bias=true", "model.tie_embeddings=true"],
    "yarn": ["model.rope_scaling=yarn", "model.rope_factor=4", "model.rope_original_len=8"],
    "mixtral": ["model.num_experts=4", "model.experts_per_token=2"],
    "deepseek": [
        *("model.num_experts=4", "model.experts_per_token=2", "model.router=sigmoid"),
        *("model.num_shared_experts=1", "model.kv_rank=8", "model.rope_dim=4"),
    ],
    "no class": ["model.qkv_bias=true", "model.qk_norm=true"],
    "own": ["model._target_=tests.recurrent.hybrids.OwnHybrid"],
}


def quick(names, *chosen):
    return [pytest.param(x, marks=pytest.mark.long if x in chosen else pytest.mark.slow) for x in names]


@pytest.mark.parametrize("family", quick([*DENSE, *MIXTURES, *FIELDS], "gemma3_text", "qwen3_next"))
def test_a_pretrained_family(tmp_path, family):
    (save_hybrid if family in FIELDS else save_tiny)(family, tmp_path / "base")
    (tmp_path / "base/generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    standing = Standing.of(tuning_run(tmp_path, "run", "engine=eager", "train.seq_len=24"))
    assert has_cache(standing.model)
    requests = some_requests()
    groups = standing.sampler().sample(requests)
    assert_are_answers_of(
        load_model(tmp_path / "base"), requests, groups, arguments=lambda *_: {"use_cache": False}
    )


@pytest.mark.parametrize("shape", quick(SHAPES, "own"))
def test_a_model_from_scratch(tmp_path, shape):
    keys = ["engine=eager", "train.seq_len=24", *SHAPES[shape]]
    run = (
        tuning_run(tmp_path, "run", *keys, "model.pretrained=null")
        if shape == "own"
        else small_run(tmp_path, "run", *keys)
    )
    standing, requests = Standing.of(run), some_requests()
    torch.manual_seed(0)
    for shard in standing.engine.shards.values():
        if shard.persistent:
            shard.tensor.detach().add_(torch.randn_like(shard.tensor), alpha=0.2)
    assert has_cache(standing.model) == (shape not in ("no class", "own"))
    plain = build_model(standing.job.model).module
    buffers = {name: shard.tensor for name, shard in standing.engine.shards.items() if not shard.persistent}
    plain.load_state_dict(standing.engine.state_dict(), assign=True)
    if buffers:
        plain.model.frequencies = buffers["model.frequencies"]
    assert_are_answers_of(plain, requests, standing.sampler().sample(requests))


class OfOneLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(33, 33), nn.Parameter(torch.zeros(8, 33))

    def forward(self, tokens):
        return self.tokens(tokens) + self.positions


def test_a_model_that_cannot_continue_a_text_gets_a_message(tmp_path):
    keys = ["engine=eager", "model.pretrained=null", f"model._target_={__name__}.OfOneLength"]
    with pytest.raises(InputError, match=r"test_models.py:\d+: the model fails in sampling"):
        Standing.of(tuning_run(tmp_path, "run", *keys)).sampler().sample([Request([1, 2], 1, 2, 1, 0)])


@pytest.mark.parametrize("family", quick(FAMILIES, "qwen3_vl"))
def test_prompts_with_pictures(tmp_path, monkeypatch, family):
    monkeypatch.setenv("HYPERLAUNCH_CACHE", str(tmp_path / "cache"))
    folder, data = save_family(family, tmp_path / "base"), write_chats(tmp_path, counts=(1, 0, 2, 1))
    standing = Standing.of(picture_run(folder, data, tmp_path / "run", "engine=eager"))
    processor, gallery = own_processor(folder), standing.data.gallery
    numbers, requests, inputs = iter(range(len(gallery))), [], []
    for seed, record in enumerate(map(json.loads, data.read_text().splitlines())):
        text = processor.tokenizer.apply_chat_template(
            record["messages"][:1], tokenize=False, add_generation_prompt=True
        )
        images = [Image.open(tmp_path / name) for name in record["images"]]
        given = {"images": [images]} if images else {}
        inputs.append(dict(processor(text=[text], add_special_tokens=False, return_tensors="pt", **given)))
        pictures = [gallery[next(numbers)] for _ in images]
        requests.append(Request(inputs[-1].pop("input_ids")[0].tolist(), 2, 3 + seed, 1.0, seed, pictures))

    def arguments(request, length):
        own = {name: x for name, x in inputs[request.seed].items() if name != "attention_mask"}
        longer = {
            name: nn.functional.pad(x, (0, length - x.shape[1])) for name, x in own.items() if "type" in name
        }
        return own | longer | {"use_cache": False}

    groups = standing.sampler().sample(requests)
    assert_are_answers_of(load_whole(folder), requests, groups, arguments=arguments)
