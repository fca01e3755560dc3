"""Checkpoints whose tensors `transformers` joins, splits or transposes while it loads them."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from hyperlaunch.models.pretrained import pieces
from hyperlaunch.models.pretrained.tensors import TensorFiles
from tests.models.hub_folders import tokens
from tests.pairwise import slow_except
from tests.published import load_as_named, save_published
from tests.tiny_families import save_tiny, tiny_config, with_random_weights
from tests.train.runs import column
from tests.train.tuning import assert_same_logits, tune

A, B = torch.arange(48.0).view(2, 6, 4), -torch.arange(24.0).view(2, 3, 4)
OF_A, OF_B = pieces.all_of("a", A.shape), pieces.all_of("b", B.shape)
FORMS = {
    "joined": (pieces.joined([OF_A, OF_B], 1), torch.cat([A, B], 1)),
    "split": (pieces.split(OF_A, [1, 3, 2], 1)[1], A[:, 1:4]),
    "transposed": (pieces.transposed(OF_A, 1, 2), A.mT),
    "interleaved": (pieces.evens_then_odds(OF_A[0], 1), torch.cat([A[:, ::2], A[:, 1::2]], 1)),
    "all at once": (
        pieces.split(
            pieces.transposed(pieces.joined([pieces.evens_then_odds(OF_A[0], 1), OF_B], 1), 0, 1), [2, 7], 0
        )[1],
        torch.cat([A[:, ::2], A[:, 1::2], B], 1).transpose(0, 1)[2:],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_box_is_read_by_the_name_of_the_pieces(tmp_path, form):
    save_file({"a": A, "b": B}, tmp_path / "file")
    files, name, expected = (
        TensorFiles("", [tmp_path / "file"]),
        pieces.name_of(FORMS[form][0]),
        FORMS[form][1],
    )
    files.assemble(name)
    assert files.shapes[name] == expected.shape
    for offsets in ((0, 0, 0), (1, 1, 1), (0, 1, 3)):
        box = expected[tuple(slice(start, None) for start in offsets)]
        files.fill(name, offsets, found := torch.full(box.shape, torch.nan))
        assert torch.equal(found, box)


def save_olmo_hybrid(folder):
    """As published, its values are wider than its keys. `save_pretrained` would cut three equal parts."""
    config = tiny_config("olmo_hybrid")
    with_random_weights(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    names = [f"model.layers.0.linear_attn.{part}_conv1d.weight" for part in "qkv"]
    whole, keys = (
        torch.cat([tensors[x] for x in names]),
        config.linear_num_key_heads * config.linear_key_head_dim,
    )
    assert len(whole) > 3 * keys
    tensors |= {name: x.clone() for name, x in zip(names, whole.tensor_split([keys, 2 * keys]), strict=True)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


CHECKPOINTS = {
    "joined": save_olmo_hybrid,
    "split": lambda folder: save_tiny("hrm_text", folder),
    "transposed": lambda folder: save_published("Qwen3-VL MoE", folder),
}


@pytest.fixture
def base(request, tmp_path):
    pytest.importorskip("transformers", "5.27", reason="older releases load these families in other ways")
    CHECKPOINTS[request.param](tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.long
@pytest.mark.parametrize("base", slow_except(CHECKPOINTS, "transposed"), indirect=True)
def test_it_loads_as_in_the_library_and_is_exported_as_it_was_stored(tmp_path, base, capsys):
    tune(tmp_path, "run", "optimizer.lr=0", "train.steps=1")
    export(tmp_path / "run", tmp_path / "out")
    assert "has the loss" in capsys.readouterr().out  # The export's own check has compared the two.
    before, after = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "out"))
    torch.testing.assert_close(after, before, rtol=0, atol=0, check_dtype=False)


@pytest.mark.slow
@pytest.mark.parametrize("base", ["joined", "transposed"], indirect=True)
def test_a_run_with_adapters_refers_to_it_resumes_and_exports(tmp_path, base):
    peft = pytest.importorskip("peft")
    tune(tmp_path, "straight", "lora.rank=2")
    tune(tmp_path, "run", "lora.rank=2", "train.steps=2")
    tune(tmp_path, "run", "lora.rank=2")
    assert column(tmp_path / "run") == column(tmp_path / "straight")
    assert "] dims " in max(tmp_path.glob("run/checkpoints/*/manifest.json")).read_text()
    export(tmp_path / "run", tmp_path / "merged")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    adapted = peft.PeftModel.from_pretrained(load_as_named(base), tmp_path / "adapter")
    assert_same_logits(adapted, load_as_named(tmp_path / "merged"), tokens(length=8))


@pytest.mark.long
@pytest.mark.parametrize("base", ["split"], indirect=True)
def test_a_joined_tensor_of_the_wrong_size_is_refused(tmp_path, base):
    tensors = load_file(base / "model.safetensors")
    name = min(name for name in tensors if "gqkv" in name)
    save_file(tensors | {name: tensors[name][4:].clone()}, base / "model.safetensors")
    with pytest.raises(InputError, match=rf"converts {name} .* belong together"):
        tune(tmp_path, "run")
