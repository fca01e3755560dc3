import pytest
import torch

from hyperlaunch.errors import InputError
from tests.models.hub_folders import make_run, materialize, model_from, tokens


def frozen(**sections):
    parameters = model_from(make_run(**sections)).module.named_parameters()
    return {name for name, parameter in parameters if not parameter.requires_grad}


def test_a_pattern_matches_whole_parts_of_a_name():
    names = frozen(model={"num_layers": 12, "freeze": ["layers.1", "norm"]})
    assert {name.split(".")[2] for name in names - {"model.norm.weight"}} == {"1"}
    assert len(names) == 10
    assert frozen(model={"freeze": "layers.[02].*.q_proj"}) == {
        f"model.layers.{number}.self_attn.q_proj.weight" for number in (0, 2)
    }


def test_a_tied_weight_freezes_under_either_name():
    assert frozen(model={"tie_embeddings": True, "freeze": "lm_head"}) == {"model.embed_tokens.weight"}


def test_lora_starts_from_the_base_model_and_trains_only_adapters():
    model = materialize(make_run(model={"qkv_bias": True}, lora={"rank": 4, "alpha": 2}))
    assert torch.equal(model(tokens()), materialize(make_run(model={"qkv_bias": True}))(tokens()))
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert len(trainable) == 4 * 7 * 2
    assert all(name.endswith((".lora_a", ".lora_b")) for name in trainable)
    linear, x = model.model.layers[0].self_attn.k_proj, torch.randn(3, 128)
    assert (linear.lora_a.shape, linear.lora_b.shape) == ((4, 128), (64, 4))
    assert linear.lora_a.std().item() == pytest.approx(384**-0.5, rel=0.1)
    torch.nn.init.normal_(linear.lora_b)
    torch.nn.init.normal_(linear.bias)
    merged = linear.weight + 0.5 * linear.lora_b @ linear.lora_a
    torch.testing.assert_close(linear(x), x @ merged.T + linear.bias)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"freeze": ["mlp", "embed_token"]}}, "embed_token, which .* Did you mean embed_tokens"),
        ({"model": {"freeze": "*"}}, "leaves no parameter to train"),
        ({"lora": {"rank": 2, "also_train": "lm_haed"}}, "lora.also_train .* Did you mean lm_head"),
        ({"lora": {"rank": 2, "also_train": "layers"}}, "leaves no module to adapt"),
        ({"lora": {"rank": 2, "dropout": 1}}, "would drop everything"),
        ({"lora": {"dropout": 0.1}}, "no effect with lora.rank=0"),
        ({"lora": {"rank": 2, "targets": "embed_tokens"}}, "matches no nn.Linear module"),
        ({"model": {"tie_embeddings": True}, "lora": {"rank": 2, "targets": "lm_head"}}, "is tied"),
    ],
)
def test_refusals(sections, message):
    with pytest.raises(InputError, match=message):
        model_from(make_run(**sections))


def test_lora_drops_only_the_adapters_input_and_only_in_training():
    lora = {"rank": 4, "alpha": 3, "rank_stabilized": True, "dropout": 0.25}
    linear, x = (
        materialize(make_run(model={"num_layers": 1}, lora=lora)).model.layers[0].mlp.up_proj,
        torch.ones(9, 128),
    )
    torch.nn.init.normal_(linear.lora_b)
    torch.manual_seed(0)
    kept = torch.nn.functional.dropout(x, 0.25)
    torch.manual_seed(0)
    for mode, given in ((True, kept), (False, x)):
        expected = x @ linear.weight.T + 1.5 * given @ linear.lora_a.T @ linear.lora_b.T
        torch.testing.assert_close(linear.train(mode)(x), expected)


def test_a_module_that_trains_whole_gets_no_adapter():
    model = {"num_layers": 1, "tie_embeddings": True}
    module = model_from(
        make_run(model=model, lora={"rank": 2, "also_train": ["lm_head", "self_attn"]})
    ).module
    trainable = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    assert [name.split(".")[-2] for name in trainable if name.endswith("weight")] == [
        *("embed_tokens", "q_proj", "k_proj", "v_proj", "o_proj")
    ]
    assert {name.split(".")[3] for name in trainable if "lora" in name} == {"mlp"}
