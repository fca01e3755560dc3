"""`verify` for what published models add to the CUDA path, on the stand-in that computes."""

import json

import pytest
import torch

from tests.gpu.running import python

pytestmark = pytest.mark.rehearsal


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("Nemotron 3 Nano", {"hybrid_override_pattern": "E", "num_hidden_layers": 1}),  # no gate
        ("Phi-4-mini", {"num_hidden_layers": 1, "original_max_position_embeddings": 24}),  # LongRoPE
        ("Gemma 4 26B-A4B", {"num_hidden_layers": 1, "layer_types": ["full_attention"]}),  # a scale for each
    ],
)
def test_a_published_model_computes_what_one_process_would_in_a_cuda_graph(tmp_path, name, fields):
    from tests.published import PUBLISHED, save_published

    if "text_config" in PUBLISHED[name]:
        fields = {"text_config": PUBLISHED[name]["text_config"] | fields}
    save_published(name, tmp_path / "base", **fields)
    documents = [{"input_ids": torch.randint(1, 240, (length,)).tolist()} for length in (40, 20, 10, 30, 22)]
    (tmp_path / "ids.jsonl").write_text("".join(json.dumps(document) + "\n" for document in documents))
    given = [f"model.pretrained={tmp_path / 'base'}", f"data.path={tmp_path / 'ids.jsonl'}", "engine=graph"]
    given += ["train.seq_len=64", "train.global_batch_size=2", "train.micro_batch_size=1"]
    given += ["inductor.cuda_graphs=true", "launch.device=cuda", "launch.nproc_per_node=1"]
    said = python("-m", "tests.gpu.verifying", "none", *given, "launch.max_restarts=0", values=True)
    print(said)
    assert "In bf16" in said and "computes what one process would" in said
