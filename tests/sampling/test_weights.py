"""On any layout, the sampler and a server get the weights that an export of the run has."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from hyperlaunch.sampling.weights import PolicyWeights
from tests.ranks import on_ranks
from tests.sampling.standing import Standing, assert_are_answers_of, ids_of, some_requests
from tests.sampling.trained import TRAINED, trained
from tests.tiny_families import save_tiny
from tests.train.tuning import assert_same_logits, load_model, tuning_run

LAYOUTS = {
    (2, "whole"): [[], ["fsdp.enabled=false"], ["pp.stages=2"], ["cp.size=2"], ["engine=eager"]],
    (2, "qlora"): [["tp.size=2"], ["engine=eager"], ["offload.weights=true", "offload.optimizer=true"]],
    (2, "experts"): [["ep.size=2"], ["engine=eager"]],
    (2, "fused"): [["tp.size=2"], ["engine=eager"]],
    (2, "added tokens"): [["tp.size=2"], ["pp.stages=2"]],
    (3, "frozen"): [["train.global_batch_size=3"]],
    (4, "whole"): [["tp.size=2"], ["pp.stages=2", "tp.size=2"], ["pp.stages=2"]],
}


def sample_and_stream(world, runs, checkpoint):
    found = []
    for run in runs:
        standing = Standing.of(run, world, checkpoint)
        stream = PolicyWeights(standing.model, standing.engine).stored(torch.float32, everything=True)
        tensors = {name: tensor.clone() for name, tensor in stream}
        found.append((standing.sampler().sample(some_requests()), tensors))
    return found


def assert_as_exported(folder, groups, tensors):
    torch.testing.assert_close(tensors, load_file(folder / "export/model.safetensors"), rtol=0, atol=1e-6)
    assert_are_answers_of(load_model(folder / "export"), some_requests(), groups)


@pytest.mark.parametrize(
    "case",
    [pytest.param(x, marks=pytest.mark.long if x == "added tokens" else pytest.mark.slow) for x in TRAINED],
)
def test_one_process(tmp_path, case):
    run = tuning_run(tmp_path, "unused", *trained(tmp_path, case), "engine=eager")
    assert_as_exported(tmp_path, *sample_and_stream(None, [run], tmp_path / "run")[0])


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize(("size", "case"), LAYOUTS)
def test_every_layout_samples_the_same_answers(tmp_path, size, case):
    keys = trained(tmp_path, case)
    runs = [tuning_run(tmp_path, "unused", *keys, *layout) for layout in LAYOUTS[size, case]]
    found = [each for own in on_ranks(size, sample_and_stream, runs, tmp_path / "run") for each in own]
    for groups, tensors in found:
        assert_as_exported(tmp_path, groups, tensors)
        assert ids_of(groups) == ids_of(found[0][0])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qlora", "conv1d"])
def test_peft_puts_the_base_and_the_adapter_together(tmp_path, case):
    run = tuning_run(tmp_path, "unused", *trained(tmp_path, case), "engine=eager")
    standing = Standing.of(run, checkpoint=tmp_path / "run")
    weights = PolicyWeights(standing.model, standing.engine)
    assert weights.trains_only_factors and weights.is_plain_adapter == (case == "conv1d")
    assert not weights.stored_shapes(torch.float32, everything=False, merged=False)
    base = dict(weights.stored(torch.float32, everything=True, merged=False))
    save_file(base, tmp_path / "base/model.safetensors")
    tensors, config = weights.adapter(torch.float32)
    (tmp_path / "adapter").mkdir()
    save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(config))
    together = peft.PeftModel.from_pretrained(load_model(tmp_path / "base"), tmp_path / "adapter")
    assert_same_logits(together, load_model(tmp_path / "export"), torch.arange(8)[None])


@pytest.mark.long
def test_only_what_trains_is_fetched_again(tmp_path):
    save_tiny("llama", tmp_path / "base")
    keys = ["model.freeze=[model.layers.0]", "engine=eager", "precision=bf16"]
    standing = Standing.of(tuning_run(tmp_path, "run", *keys))
    trainable = {name for name, shard in standing.engine.shards.items() if shard.trainable}
    shapes = PolicyWeights(standing.model, standing.engine).stored_shapes(torch.bfloat16, everything=False)
    assert shapes.keys() == trainable

    sampler = standing.sampler()
    before = dict(sampler._model.named_parameters())
    standing.engine.shards["lm_head.weight"].tensor.detach().zero_()
    sampler.load_weights(1)
    assert {name for name, x in sampler._model.named_parameters() if x is not before[name]} == trainable
    answer = sampler.sample(some_requests(max_tokens=[1] * 4))[0][0]
    assert answer.logprobs == pytest.approx([-torch.tensor(256.0).log().item()])
