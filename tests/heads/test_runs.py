"""A model with a head trains as it does in `transformers`, and its export gives the run's scores."""

import io
import json

import peft
import pytest
import torch
import transformers

from hyperlaunch.cli.main import main
from hyperlaunch.config.job import Job
from hyperlaunch.config.stored import load_run
from hyperlaunch.data.scored.backbone import ENCODERS
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import write_export
from hyperlaunch.train.evaluate import evaluate_run
from hyperlaunch.train.preflight import preflight, preflight_eval
from tests.data.making import chat, write_records
from tests.heads.bases import (
    CLASSES,
    WithHead,
    labelled,
    load,
    loss_and_accuracy,
    pairs,
    run_of,
    save_base,
    scores_of,
    tune,
)
from tests.pairwise import slow
from tests.train.runs import column, rows, run_here

pytestmark = pytest.mark.long
RATE = 0.05
ONE_STEP = f"train.steps=1 train.epochs=1 train.global_batch_size=8 optimizer=sgd optimizer.lr={RATE}"
ONE_STEP += " optimizer.weight_decay=0 train.max_grad_norm=null lr_schedule.warmup_steps=0"
ON_ITSELF = "data.eval_path={0}/data.jsonl"
SMALL = "model.dim=32 model.num_layers=2 model.ffn_dim=48"


def records_for(kind, count=8):
    return pairs(count) if kind == "reward" else labelled(count)


def assert_step_of_transformers(folder, kind, records, *keys, **options):
    write_records(folder / "data.jsonl", records)
    said = tune(folder, "run", f"objective={kind}", ONE_STEP, *keys)
    write_export(folder / "run", folder / "out", check=False)
    (model, tokenizer), (trained, _) = load(folder / "base"), load(folder / "out")
    model.config.get_text_config().pad_token_id = trained.config.get_text_config().pad_token_id
    loss, accuracy = loss_and_accuracy(model, tokenizer, records, **options)
    loss.backward()
    (row,) = rows(folder / "run")
    assert (row["loss"], row["accuracy"]) == pytest.approx((loss.item(), accuracy), rel=1e-5)
    for (name, before), after in zip(model.named_parameters(), trained.parameters(), strict=True):
        expected = torch.zeros_like(before) if before.grad is None else before.grad
        torch.testing.assert_close((before - after) / RATE, expected, rtol=1e-3, atol=2e-5, msg=name)
    return said


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("classify", "bert"),
        ("reward", "llama"),
        *(slow("classify", family) for family in (*ENCODERS, "llama", "gpt2") if family != "bert"),
        *(slow("reward", family) for family in ("distilbert", "gemma2", "qwen3_moe")),
    ],
)
def test_a_step_on_packed_rows_is_that_of_transformers_on_each_text_alone(tmp_path, kind, family):
    fields = {"classifier_pooling": "mean"} if family == "modernbert" else {}
    save_base(tmp_path / "base", family, 1 if kind == "reward" else 3, **fields)
    said = assert_step_of_transformers(tmp_path, kind, records_for(kind))
    assert "has a fitting head" in said and "eager" not in said
    assert ("Trees" in said) == (kind == "reward" and family not in ENCODERS)


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["engine=eager", "data.pack=false train.seq_len=128"])
@pytest.mark.parametrize("kind", ["classify", "reward"])
def test_an_encoder_sees_no_other_text_and_no_padding(tmp_path, kind, keys):
    save_base(tmp_path / "base", "bert", 1 if kind == "reward" else 3)
    key, options = {
        "reward": ("objective.center_weight=0.1", {"center_weight": 0.1}),
        "classify": ("objective.label_smoothing=0.1", {"smoothing": 0.1}),
    }[kind]
    assert_step_of_transformers(tmp_path, kind, records_for(kind), keys, key, **options)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["graph", "eager"])
def test_chats_share_their_opening_and_are_scored_ahead_of_an_end_token_that_pads(tmp_path, engine):
    base = save_base(tmp_path / "base", "llama", 3)
    (base / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    )
    records = [
        chat("a long question that all of them ask", x["text"]) | {"label": x["label"]} for x in labelled(8)
    ]
    said = assert_step_of_transformers(tmp_path, "classify", records, f"engine={engine}")
    model, tokenizer = load(tmp_path / "out")
    assert "Trees" in said and model.config.pad_token_id == tokenizer.pad_token_id == tokenizer.eos_token_id


def assert_scores_as_evaluated(run_dir, model, tokenizer, records):
    row = rows(run_dir, "eval")[-1]
    with torch.no_grad():
        loss, accuracy = loss_and_accuracy(model, tokenizer, records)
    assert (row["eval_loss"], row["eval_accuracy"]) == pytest.approx((loss.item(), accuracy), rel=1e-4)
    assert "eval_perplexity" not in row and "eval_tokens" not in row


@pytest.mark.parametrize(
    ("kind", "family", "keys"),
    [
        ("classify", "distilbert", ""),
        slow("reward", None, SMALL),
        slow("classify", None, f"{SMALL} model.num_experts=4 moe.aux_loss_weight=0.01"),
        slow("reward", "gpt2", "data.add_tokens=[abc]"),
        slow("reward", "qwen3_5", ""),
        slow("classify", "roberta", "lora.rank=2 model.quantize=nf4"),
    ],
)
def test_a_new_head_is_exported_for_pipelines_and_padded_batches(tmp_path, kind, family, keys):
    if family:
        save_base(tmp_path / "base", family)
    records = records_for(kind)
    named = [x | {"label": CLASSES[x["label"]]} if kind == "classify" else x for x in records]
    write_records(tmp_path / "data.jsonl", named)
    tune(tmp_path, "run", f"objective={kind} optimizer.lr=0.003", ON_ITSELF.format(tmp_path), keys)
    assert "padded batch" in " ".join(write_export(tmp_path / "run", tmp_path / "out"))
    model, tokenizer = load(tmp_path / "out")
    assert_scores_as_evaluated(tmp_path / "run", model, tokenizer, records)

    texts = ["a", "abc Ā de f ab", "fed cb"]
    found = transformers.pipeline("text-classification", tmp_path / "out", top_k=None)(texts, batch_size=3)
    for text, results in zip(texts, found, strict=True):
        scores = scores_of(model, tokenizer, text)
        names, values = (["reward"], scores) if kind == "reward" else (CLASSES, scores.softmax(0))
        expected = dict(zip(names, values.tolist(), strict=True))
        assert {x["label"]: x["score"] for x in results} == pytest.approx(expected, abs=1e-5)
    assert not (tmp_path / "out" / "generation_config.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "family", "num_labels"),
    [("reward", "llama", None), ("classify", "bert", None), ("classify", "roberta", 2)],
)
def test_the_head_trains_beside_lora_and_peft_loads_both(tmp_path, kind, family, num_labels):
    base, records = save_base(tmp_path / "base", family, num_labels), records_for(kind)
    write_records(tmp_path / "data.jsonl", records)
    keys = f"objective={kind} optimizer.lr=0.01", ON_ITSELF.format(tmp_path)
    assert "no fitting head" in tune(tmp_path, "run", *keys, "lora.rank=2")
    assert "padded batch" in " ".join(write_export(tmp_path / "run", tmp_path / "out", adapter=True))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    model = WithHead.from_pretrained(
        base, num_labels=1 if kind == "reward" else 3, ignore_mismatched_sizes=True
    )
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "out").eval()
    assert isinstance(adapted, peft.PeftModelForSequenceClassification)
    assert_scores_as_evaluated(tmp_path / "run", adapted, tokenizer, records)

    tune(tmp_path, "again", *keys, ONE_STEP, f"lora.init_from={tmp_path / 'out'}")
    assert column(tmp_path / "again") == pytest.approx(
        [rows(tmp_path / "run", "eval")[-1]["eval_loss"]], rel=1e-4
    )


@pytest.mark.slow
def test_a_language_models_checkpoint_gets_a_head_from_the_seed(tmp_path):
    write_records(tmp_path / "data.jsonl", [{"text": x["prompt"]} for x in pairs(8)])
    tune(tmp_path, "sft", SMALL)
    write_records(tmp_path / "data.jsonl", pairs(8))
    keys = f"objective=reward checkpoint.init_from={tmp_path / 'sft'} data.shuffle=false train.steps=1"
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        assert "has no head" in tune(tmp_path, name, SMALL, keys, f"run.seed={seed}")
    assert column(tmp_path / "first") == column(tmp_path / "again") != column(tmp_path / "other")
    run = load_run(tmp_path / "sft", ["objective=reward", ON_ITSELF.format(tmp_path)])
    with pytest.raises(InputError, match="would start untrained"):
        run_here(evaluate_run, preflight_eval(Job(run), 1))


@pytest.mark.slow
def test_a_classifier_gets_other_classes_and_keeps_its_own_in_their_order(tmp_path):
    write_records(tmp_path / "data.jsonl", labelled(8))
    save_base(tmp_path / "base", "distilbert")
    tune(tmp_path, "run", "objective=classify objective.labels=[a,b,c]")
    write_export(tmp_path / "run", tmp_path / "out", check=False)
    from_run = f"objective=classify checkpoint.init_from={tmp_path / 'run'}"
    for start in (from_run, f"objective=classify model.pretrained={tmp_path / 'out'}"):
        with pytest.raises(InputError, match="has learned them as a, b, c"):
            tune(tmp_path, "refused", start, "objective.labels=[B,a,c]")

    # Neither an evaluation nor a resume may draw a head in place of the one that has trained.
    wider = "objective.labels=[a,b,c,d]"
    with pytest.raises(InputError, match=r"classifier\.weight has shape"):
        run = load_run(tmp_path / "run", [wider, ON_ITSELF.format(tmp_path)])
        run_here(evaluate_run, preflight_eval(Job(run), 1))
    with pytest.raises(InputError, match=r"classifier\.weight has shape"):
        tune(tmp_path, "run", "objective=classify train.steps=3 checkpoint.allow_changes=true", wider)

    tune(tmp_path, "wider", from_run, wider, "optimizer.lr=1e-30")
    write_export(tmp_path / "wider", tmp_path / "wider_out", check=False)
    before, after = (load(tmp_path / name)[0] for name in ("out", "wider_out"))
    assert after.classifier.out_features == 4
    torch.testing.assert_close(after.pre_classifier.weight, before.pre_classifier.weight)


@pytest.mark.slow
def test_an_encoder_whose_tokenizer_is_only_a_list_of_word_pieces(tmp_path):
    base = save_base(tmp_path / "base", "bert", 3)
    numbers = transformers.AutoTokenizer.from_pretrained(base).get_vocab()
    (base / "vocab.txt").write_text("\n".join(sorted(numbers, key=numbers.get)))
    (base / "tokenizer.json").unlink()
    assert_step_of_transformers(tmp_path, "classify", labelled(8))
    assert load(tmp_path / "out")[1].get_vocab() == numbers


@pytest.mark.slow
def test_eval_and_chat_know_the_classes_once_the_training_data_is_gone(tmp_path, monkeypatch, capsys):
    names = ["${oc.env:HOME}", "a, b: [c]", "no"]
    records = [x | {"label": names[x["label"]]} for x in labelled(8)]
    file, held_out = (write_records(tmp_path / name, records) for name in ("data.jsonl", "held_out.jsonl"))
    save_base(tmp_path / "base", "bert")
    tune(tmp_path, "run", f"objective=classify data.eval_path={held_out}")
    file.unlink()
    said = run_here(evaluate_run, preflight_eval(Job(load_run(tmp_path / "run", ["eval.max_samples=99"])), 1))
    assert f"eval loss {rows(tmp_path / 'run', 'eval')[-1]['eval_loss']:.6f}" in said and "accuracy" in said

    monkeypatch.setattr("sys.stdin", io.StringIO("ab c\tde\n"))
    capsys.readouterr()
    assert main(["chat", str(tmp_path / "run")]) == 0
    write_export(tmp_path / "run", tmp_path / "out", check=False)
    shares, shown = scores_of(*load(tmp_path / "out"), "ab c", "de").softmax(0), capsys.readouterr().out
    assert all(f"{name} {share:.3f}" in shown for name, share in zip(names, shares, strict=True))


@pytest.mark.slow
def test_a_plan_has_no_output_layer(tmp_path, capsys):
    file, counts = write_records(tmp_path / "data.jsonl", labelled(8)), {}
    for kind in ("next_token", "classify"):
        assert main(["plan", "--json", "+recipe=tiny", f"objective={kind}", f"data.path={file}"]) == 0
        counts[kind] = json.loads(capsys.readouterr().out)["parameters"]
    assert counts["next_token"] - counts["classify"] == 128 * (256 - 3)


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        (None, "model=shift", "puts no head on model.kind=shift"),
        (None, "model._target_=tests.objectives.own.Scorer", "name its loss in objective._target_"),
        (None, "objective.labels=[a]", "two or more names"),
        (None, "data.fields.labels=stars", "Use data.fields.text and .label"),
        ("bert", "data.share_prefixes=true", "does not work with an encoder"),
        ("bart", "", "cannot get a head here"),
        ("xlnet", "", "cannot get a head here"),
    ],
)
def test_what_cannot_get_a_head_is_refused(tmp_path, family, keys, message):
    write_records(tmp_path / "data.jsonl", labelled(4))
    if family:
        config = transformers.AutoConfig.for_model(family, **{"n_layer": 1} if family == "xlnet" else {})
        config.save_pretrained(tmp_path / "base")
    with pytest.raises(InputError, match=message):
        preflight(Job(run_of(tmp_path, "run", "objective=classify", keys)), 1)
