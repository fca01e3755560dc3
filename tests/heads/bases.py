"""Tiny pretrained models with tokenizers, records for them, and what `transformers` makes of both."""

import random
import string

import torch
import torch.nn.functional as F
import transformers

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.data.scored.backbone import ENCODERS
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.trainer import train
from tests.data.making import CHATML, write_tokenizer
from tests.tiny_families import tiny_config, with_random_weights
from tests.train.runs import run_here

KEYS = "train.seq_len=64 train.global_batch_size=4 train.steps=2 inductor.mode=none launch.device=cpu"
CLASSES = ("bad", "fair", "good")
POSITIONS = 40
WithHead = transformers.AutoModelForSequenceClassification


def save_tokenizer(folder, bos=False):
    """A decoder's. It has no pad token."""
    write_tokenizer(folder, bos=bos)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token="<end>", chat_template=CHATML
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_base(folder, family, num_labels=None, **fields):
    """With `num_labels` it has a head. Else it is saved as it was pretrained, with an output layer."""
    config = tiny_config(family)
    if family in ENCODERS:
        words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
        words += [f"##{letter}" for letter in string.ascii_lowercase]
        inputs = [
            "input_ids",
            *["token_type_ids"] * (family in ("bert", "albert", "electra")),
            "attention_mask",
        ]
        vocabulary = {word: number for number, word in enumerate(words)}
        transformers.BertTokenizer(vocabulary, model_input_names=inputs).save_pretrained(folder)
        sizes = {"pad_token_id": 1, "max_position_embeddings": POSITIONS, "dim": 64, "hidden_dim": 96}
        sizes |= {"pooler_hidden_size": 64, "local_attention": 8}
        fields = {name: size for name, size in sizes.items() if hasattr(config, name)} | fields
        auto = transformers.AutoModelForMaskedLM
    else:
        tokenizer = save_tokenizer(folder)
        fields = {"vocab_size": len(tokenizer), "pad_token_id": None} | fields
        is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto = (
            transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
        )
    config.get_text_config().update(fields)
    if num_labels:
        config.num_labels, auto = num_labels, WithHead
    torch.manual_seed(0)
    with_random_weights(auto.from_config(config)).save_pretrained(folder)
    return folder


def _text(draw, most):
    return " ".join(
        "".join(draw.choices("abcdef", k=draw.randint(1, 3))) for _ in range(draw.randint(1, most))
    )


def labelled(count, with_pairs=True):
    draw = random.Random(0)
    records = [{"text": _text(draw, 5), "label": number % 3} for number in range(count)]
    for record in records[::2] if with_pairs else ():
        record["text_pair"] = _text(draw, 4)
    return records


def pairs(count):
    draw = random.Random(0)
    return [
        {"prompt": _text(draw, 4), "chosen": f" x {_text(draw, 3)}", "rejected": f" y {_text(draw, 3)}"}
        for _ in range(count)
    ]


def run_of(folder, name, *overrides):
    """The model is `folder`/base if there is one, and the data `folder`/data.jsonl."""
    base = [f"model.pretrained={folder / 'base'}"] if (folder / "base").exists() else []
    given = (*KEYS.split(), *base, f"data.path={folder / 'data.jsonl'}", *" ".join(overrides).split())
    keys = dict(key.split("=", 1) for key in given)
    return compose([f"run.dir={folder / name}", *(f"{key}={value}" for key, value in keys.items())])


def tune(folder, name, *overrides):
    """Returns what the user would see."""
    return run_here(train, preflight(Job(run_of(folder, name, *overrides)), 1))


def load(folder):
    model = WithHead.from_pretrained(folder, dtype=torch.float32).eval()
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def scores_of(model, tokenizer, text, text_pair=None):
    """Of one text or chat by itself."""
    if isinstance(text, list):
        return model(**tokenizer.apply_chat_template(text, return_tensors="pt", return_dict=True)).logits[0]
    return model(**tokenizer(text, text_pair, return_tensors="pt")).logits[0]


def loss_and_accuracy(model, tokenizer, records, smoothing=0.0, center_weight=0.0):
    if "chosen" in records[0]:
        chosen, rejected = (
            torch.cat([scores_of(model, tokenizer, x["prompt"] + x[answer]) for x in records])
            for answer in ("chosen", "rejected")
        )
        losses = center_weight * (chosen + rejected).square() - F.logsigmoid(chosen - rejected)
        return losses.mean(), (chosen > rejected).float().mean().item()
    texts = [(x.get("text") or x["messages"], x.get("text_pair")) for x in records]
    scores = torch.stack([scores_of(model, tokenizer, *each) for each in texts])
    labels = torch.tensor([x["label"] for x in records])
    loss = F.cross_entropy(scores, labels, label_smoothing=smoothing)
    return loss, (scores.argmax(1) == labels).float().mean().item()
