"""`data.add_tokens`, from the model's side."""

import json

import peft
import pytest
import torch
import transformers

from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from hyperlaunch.tasks.build import model_of
from tests.data.making import write_tokenizer
from tests.models.hub_folders import materialize, save_random
from tests.train.tuning import assert_same_logits, load_model, tune, tuning_run

pytestmark = [pytest.mark.usefixtures("eager"), pytest.mark.long]
AUTO = "model._target_=transformers.AutoModelForCausalLM"


def prepare(folder, family, num_spare=0):
    """The base model, the size of its tokenizer, and the keys that add two tokens."""
    write_tokenizer(folder / "base", config={"bos_token": "<s>", "added_tokens_decoder": {}})
    size = len(json.loads((folder / "base/tokenizer.json").read_text())["model"]["vocab"])
    (folder / "text.txt").write_text("<think> the cat sat </think> yes " * 40)
    keys = (f"data.path={folder / 'text.txt'}", "data.add_tokens=['<think>','</think>']")
    return save_random(folder / "base", family, vocab_size=size + num_spare), size, keys


@pytest.mark.parametrize(("family", "more"), [("llama3", ()), ("llama2", ()), ("llama3", (AUTO,))])
def test_new_rows_start_as_the_mean_train_and_are_exported(tmp_path, family, more):
    base, size, keys = prepare(tmp_path, family)
    run = tuning_run(tmp_path, "run", *keys, *more)
    model, built = materialize(run), model_of(Job(run))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old, new = base.get_parameter(name), model.get_parameter(name)
        assert torch.equal(new[:size], old)
        torch.testing.assert_close(new[size:], old.mean(0).expand(2, -1))
    for start in (size - 1, size + 1):  # A box across the border, and one beyond it.
        box = torch.empty(size + 2 - start, 5)
        built.fill("model.embed_tokens.weight", (start, 3), box)
        assert torch.equal(box, model.model.embed_tokens.weight[start:, 3:8])
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == base.config.tie_word_embeddings
    if more:
        assert model.config.vocab_size == model.lm_head.out_features == built.hub_config["vocab_size"]
        return

    assert "Warning" not in tune(tmp_path, "run", *keys)
    export(tmp_path / "run", tmp_path / "out")
    tokenizer, trained = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
        load_model(tmp_path / "out"),
    )
    assert tokenizer.encode("<think></think>") == [size, size + 1]
    assert len(tokenizer) == trained.config.vocab_size == size + 2
    assert not torch.allclose(*trained.lm_head.weight[size:])


@pytest.mark.parametrize("also_train", ["", "embed_tokens"])
def test_under_lora_they_train_and_reach_peft(tmp_path, capsys, also_train):
    _, size, keys = prepare(tmp_path, "llama3")
    shown = " ".join(tune(tmp_path, "run", *keys, "lora.rank=2", f"lora.also_train=[{also_train}]").split())
    assert ("those rows of its token tables train" in shown) == (not also_train)
    export(tmp_path / "run", tmp_path / "merged")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    assert f"resize_token_embeddings({size + 2})" in capsys.readouterr().out
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_same_logits(adapted, load_model(tmp_path / "merged"), torch.arange(size - 6, size + 2)[None])


def test_spare_rows_are_used_first_and_a_checkpoints_rows_grow_too(tmp_path):
    _, size, (text, _) = prepare(tmp_path, "qwen3", num_spare=1)
    assert (
        model_of(Job(tuning_run(tmp_path, "run", text, "data.add_tokens=['<think>']"))).vocab_size == size + 1
    )
    tune(tmp_path, "run", text, "train.steps=1")
    export(tmp_path / "run", tmp_path / "before")
    added = "data.add_tokens=['<think>','</think>']"
    tune(tmp_path, "new", text, added, f"checkpoint.init_from={tmp_path / 'run'}", "train.steps=0")
    export(tmp_path / "new", tmp_path / "after")
    before, after = (load_model(tmp_path / name).lm_head.weight for name in ("before", "after"))
    assert torch.equal(after[:-1], before)
    torch.testing.assert_close(after[-1], before.mean(0))
    assert "Resuming after step 1" in tune(tmp_path, "run", text, added, "checkpoint.allow_changes=true")


@pytest.mark.parametrize("key", ["checkpoint.init_from", "lora.init_from"])
def test_a_run_that_goes_on_must_give_added_tokens_their_ids(tmp_path, key):
    _, _, (text, added) = prepare(tmp_path, "llama3", num_spare=4)
    keys = (text, "lora.rank=2", "lora.also_train=[embed_tokens]", "train.steps=1")
    tune(tmp_path, "run", *keys, added)
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    (tmp_path / "adapter/chat_template.jinja").write_text("{{ messages }}")
    keys += (f"{key}={tmp_path / ('adapter' if key == 'lora.init_from' else 'run')}",)
    for tokens in ("[]", "['</think>','<think>']", "['<new>','<think>','</think>']"):
        with pytest.raises(InputError, match=r'Begin data.add_tokens with \["<think>", "</think>"\]'):
            tune(tmp_path, "refused", *keys, f"data.add_tokens={tokens}")
    shown = " ".join(tune(tmp_path, "more", *keys, "data.add_tokens=['<think>','</think>','<new>']").split())
    assert ("another chat template" in shown) == (key == "lora.init_from")
    shown = " ".join(tune(tmp_path, "allowed", *keys, "checkpoint.allow_changes=true").split())
    assert "other added tokens" in shown or "data.add_tokens was" in shown


@pytest.mark.parametrize("key", ["checkpoint.init_from", "lora.init_from"])
def test_a_run_that_goes_on_with_chats_does_not_drop_the_template(tmp_path, key):
    write_tokenizer(tmp_path / "base")
    save_random(tmp_path / "base", vocab_size=320)
    chat = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    (tmp_path / "chats.jsonl").write_text(json.dumps(chat))
    (tmp_path / "own.jinja").write_text("{% for m in messages %}{{ m.content }}<end>{% endfor %}")
    keys = (f"data.path={tmp_path / 'chats.jsonl'}", "lora.rank=2", "train.steps=0", "train.seq_len=32")
    tune(tmp_path, "run", *keys, f"data.chat_template={tmp_path / 'own.jinja'}")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True, check=False)
    keys += (f"{key}={tmp_path / ('adapter' if key == 'lora.init_from' else 'run')}",)
    with pytest.raises(InputError, match="a chat template that this run would replace") as refusal:
        tune(tmp_path, "refused", *keys)
    advice = str(refusal.value).partition("Add ")[2].partition(",")[0]
    assert "Starting from" in tune(tmp_path, "advised", *keys, advice)
