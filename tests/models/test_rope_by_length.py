"""RoPE whose frequencies depend on the length: each document gets those that it would get alone."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F

from hyperlaunch.config.job import Job
from hyperlaunch.nn.lengths import document_lengths
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.trainer import train
from tests.objectives.pair_files import run_of
from tests.pairwise import slow
from tests.published import PUBLISHED, load_as_named, save_published
from tests.train.runs import column, run_here
from tests.train.tuning import tune

LIMIT = 16
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
GEMMA = PUBLISHED["Gemma 3"]["text_config"] | {"max_position_embeddings": LIMIT, "rope_scaling": DYNAMIC}
KINDS = {
    "longrope": ("Phi-4-mini", {"original_max_position_embeddings": LIMIT}),
    "dynamic": ("Llama 3", {"max_position_embeddings": LIMIT, "rope_scaling": DYNAMIC, "rope_theta": 100.0}),
    "dynamic in some layers": ("Gemma 3", {"text_config": GEMMA | {"rope_theta": 100.0}}),
}


def test_the_lengths_of_packed_documents_of_pairs_and_of_padded_rows():
    positions = torch.tensor([[0, 1, 2, 0, 0, 1, 0], [0, 1, 2, 3, 1, 2, 0]])
    assert document_lengths({"positions": positions}).tolist() == [[3, 3, 3, 1, 2, 2, 1], [4] * 6 + [1]]
    tokens = torch.tensor([[5, 0, 0, 0], [5, 6, 7, 0], [5, 6, 7, 8]])
    labels = torch.tensor([[0, 9, -100, -100], [6, -100, -100, -100], [6, 7, 8, 9]])
    assert document_lengths({"tokens": tokens, "labels": labels})[:, 0].tolist() == [2, 3, 4]


@torch.no_grad()
def loss_alone(model, documents, padded_to=0):
    total = 0.0
    for ids in documents:
        inputs = F.pad(ids[:-1], (0, max(padded_to + 1 - len(ids), 0)))
        # A copy, since the library keeps the frequencies of the longest sequence so far.
        logits = copy.deepcopy(model)(input_ids=inputs[None]).logits[0, : len(ids) - 1]
        total += F.cross_entropy(logits.double(), ids[1:], reduction="sum").item()
    return total / sum(len(ids) - 1 for ids in documents)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("longrope", "train.micro_batch_size=2"),
        slow("longrope", "data.pack=false"),
        slow("longrope", "engine=eager"),
        slow("dynamic", "train.micro_batch_size=1"),
        slow("dynamic", "data.pack=false"),
        slow("dynamic", "engine=eager data.pack=false"),
        slow("dynamic in some layers", "train.micro_batch_size=2"),
    ],
)
def test_documents_on_both_sides_of_the_limit_have_the_loss_that_they_have_alone(tmp_path, kind, keys):
    name, fields = KINDS[kind]
    save_published(name, tmp_path / "base", initializer_range=0.2, **fields)  # so that attention is sharp
    documents = [torch.randint(1, 240, (length,)) for length in (5, LIMIT + 1, LIMIT + 2, 9, 40, 12)]
    (tmp_path / "ids.jsonl").write_text(
        "".join(json.dumps({"input_ids": x.tolist()}) + "\n" for x in documents)
    )
    num_rows = len(documents) if "data.pack=false" in keys else 2
    given = f"data.path={tmp_path / 'ids.jsonl'} train.seq_len=56 train.global_batch_size={num_rows} {keys}"
    tune(tmp_path, "run", "engine=graph", "train.steps=1", *given.split())
    model = load_as_named(tmp_path / "base")
    assert column(tmp_path / "run") == [pytest.approx(loss_alone(model, documents), rel=1e-6)]
    assert column(tmp_path / "run") != [pytest.approx(loss_alone(model, documents, padded_to=56), rel=1e-5)]


@pytest.mark.slow
def test_both_engines_give_a_pair_the_frequencies_of_its_longer_answer(tmp_path):
    name, fields = KINDS["longrope"]
    save_published(name, tmp_path / "base", initializer_range=0.2, vocab_size=257, **fields)
    keys = f"model.pretrained={tmp_path / 'base'} data.tokenizer=bytes objective=dpo objective.loss=simpo"
    for engine in ("graph", "eager"):
        run_here(train, preflight(Job(run_of(tmp_path, engine, keys, f"engine={engine} optimizer.lr=0")), 1))
    assert column(tmp_path / "graph") == pytest.approx(column(tmp_path / "eager"), rel=1e-5)
