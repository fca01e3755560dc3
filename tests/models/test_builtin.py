import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperlaunch.config.compose import compose
from hyperlaunch.config.schema.model import ModelConfig
from hyperlaunch.errors import InputError
from hyperlaunch.models.llama import Llama
from hyperlaunch.models.random_weights import fill_normal
from hyperlaunch.models.shift import KERNEL_SIZE
from tests.models.hub_folders import make_run, materialize, model_from, tokens


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("llama1b", 1_235_814_400),
        ("llama8b", 8_030_261_248),
        ("llama70b", 70_553_706_496),
        ("smollm2_135m", 134_515_008),
    ],
)
def test_shapes_have_the_published_size_and_no_memory(name, count):
    parameters = list(model_from(compose([f"model={name}"])).module.parameters())
    assert sum(parameter.numel() for parameter in parameters) == count
    assert all(parameter.is_meta for parameter in parameters)


def test_tiny_is_the_default():
    assert compose(["model=tiny"]).model == ModelConfig()


@pytest.mark.parametrize(
    "shape", [{}, {"tie_embeddings": True}, {"kind": "shift"}, {"dim": 2048, "num_layers": 1, "ffn_dim": 64}]
)
def test_the_first_loss_is_that_of_a_uniform_guess(shape):
    batch = tokens(length=128)
    logits = materialize(make_run(model=shape))(batch)
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten())
    assert loss.item() == pytest.approx(math.log(256), abs=0.3)


@pytest.mark.parametrize("kind", ["llama", "shift"])
def test_plans_name_modules_and_models_are_causal(kind):
    run = make_run(model={"kind": kind, "num_layers": 1})
    model, batch = materialize(run), tokens()
    for pattern in model_from(run).parallel_plan:
        assert model.get_submodule(pattern.replace("*", "0")).weight.ndim == 2
    other = batch.clone()
    other[:, 20] = (other[:, 20] + 1) % 256
    changed = (model(batch) != model(other)).any(-1).all(0).nonzero().flatten().tolist()
    assert changed == list(range(20, 48 if kind == "llama" else 21 + KERNEL_SIZE))


def test_a_plainly_built_llama_agrees_with_a_filled_one():
    filled, plain = materialize(make_run()), Llama(ModelConfig())
    plain.load_state_dict(filled.state_dict())
    assert torch.equal(plain(tokens()), filled(tokens(), torch.arange(48).expand(2, -1)))


def test_weights_depend_on_seed_and_name_only():
    first, deeper = materialize(make_run()), materialize(make_run(model={"num_layers": 5}))
    reseeded = materialize(make_run(run={"seed": 2**32}))
    for name, parameter in first.named_parameters():
        assert torch.equal(parameter, deeper.get_parameter(name))
        assert torch.equal(parameter, reseeded.get_parameter(name)) == ("norm" in name)
    layers = first.model.layers
    assert not torch.equal(layers[0].mlp.up_proj.weight, layers[1].mlp.up_proj.weight)


@pytest.mark.long
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.sampled_from([(700,), (600, 300), (257, 1, 4)]), st.data())
def test_any_box_is_a_slice_of_the_whole(shape, data):
    whole = torch.empty(shape)
    fill_normal(3, "w", shape, 0.0, 0.02, (0,) * len(shape), whole)
    box = [slice(*sorted(data.draw(st.integers(0, size)) for _ in range(2))) for size in shape]
    out = torch.full_like(whole[tuple(box)], math.nan)
    fill_normal(3, "w", shape, 0.0, 0.02, [part.start for part in box], out)
    assert torch.equal(out, whole[tuple(box)])


def test_tiles_are_normal_and_independent():
    values = torch.empty(512, 512)
    fill_normal(0, "w", (512, 512), 1.0, 0.5, (0, 0), values)
    assert (values.mean().item(), values.std().item()) == pytest.approx((1.0, 0.5), abs=0.005)
    tiles = values.view(2, 256, 2, 256).transpose(1, 2).reshape(4, -1)
    assert (torch.corrcoef(tiles) - torch.eye(4)).abs().max() < 0.02


def test_a_box_of_a_tensor_too_large_for_any_memory():
    out = torch.empty(8, 8, dtype=torch.bfloat16)
    fill_normal(0, "w", (10**9, 10**9), 0.0, 1.0, (10**8, 10**8), out)
    assert 0.5 < out.float().std() < 1.5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.num_kv_heads=3", "model.num_heads=4 does not divide by model.num_kv_heads=3"),
        ("model.dim=100", "Use a multiple of 8"),
        ("model.head_dim=7", "model.head_dim=7 is odd"),
        ("model.padding_idx=256", "model.padding_idx=256 is no token"),
        ("model.rope_original_len=64", "no effect with model.rope_factor=1"),
        ("model.rope_scaling=yarn", "no effect with model.rope_factor=1"),
        ("model=shift model.qk_norm=true", "model.qk_norm has no effect with model.kind=shift"),
        ("model.args.width=3", "model.args needs model._target_"),
        ("model._target_=a.B model.dim=64", "model.dim shapes a built-in model"),
        ("model=llama8b model.pretrained=a/b model.num_layers=2", "model.num_layers shapes a"),
        ("lora.alpha=4", "lora.alpha has no effect with lora.rank=0"),
    ],
)
def test_keys_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        compose(overrides.split())


def test_a_pretrained_model_replaces_a_named_shape():
    model = compose(["model=llama8b", "model.pretrained=owner/name"]).model
    assert (model.pretrained, model.is_builtin) == ("owner/name", False)
