"""Published models with a head have the losses of `transformers`."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from hyperlaunch.export.command import write_export
from tests.data.making import chat
from tests.heads.bases import load, tune
from tests.train.runs import rows

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"
ONE_STEP = "train.steps=1 train.global_batch_size=1 optimizer=sgd optimizer.lr=1e-4 train.seq_len=256"


def examples(name, count):
    return [json.loads(line) for line in (EXAMPLES / name).read_text().splitlines()[:count]]


def tuned(folder, records, keys):
    """The evaluation on the records after a step, and the export's model and tokenizer."""
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    tune(folder, "run", ONE_STEP, keys, f"data.eval_path={folder / 'data.jsonl'}")
    write_export(folder / "run", folder / "out")
    return rows(folder / "run", "eval")[-1], *load(folder / "out")


@torch.no_grad()
def test_distilbert_as_a_classifier(tmp_path):
    answers = [(x[part], part) for x in examples("pairs.jsonl", 6) for part in ("chosen", "rejected")]
    answers.append(("Naïve café-goers, 潮, [SEP] and so on. " * 40, "chosen"))
    records = [{"text": text, "label": label} for text, label in answers]
    with torch.enable_grad():
        row, model, tokenizer = tuned(
            tmp_path, records, "objective=classify model.pretrained=distilbert/distilbert-base-uncased"
        )
    batch = tokenizer([x["text"] for x in records], padding=True, truncation=True, max_length=256)
    labels = torch.tensor([model.config.label2id[x["label"]] for x in records])
    output = model(**batch.convert_to_tensors("pt"), labels=labels)
    assert row["eval_loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    assert row["eval_accuracy"] == pytest.approx((output.logits.argmax(1) == labels).float().mean().item())


def test_smollm2_as_a_reward_model(tmp_path):
    records = examples("pairs.jsonl", 4)
    keys = "objective=reward model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct data.fields.as_chat=true"
    row, model, tokenizer = tuned(tmp_path, records, keys)
    chats = [chat(x["prompt"], x[part])["messages"] for part in ("chosen", "rejected") for x in records]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
    with torch.no_grad():
        chosen, rejected = model(**batch).logits[:, 0].chunk(2)
    assert row["eval_loss"] == pytest.approx(-F.logsigmoid(chosen - rejected).mean().item(), rel=1e-4)
    assert row["eval_chosen_reward"] == pytest.approx(chosen.mean().item(), abs=1e-4)
