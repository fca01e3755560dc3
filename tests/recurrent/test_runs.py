"""Whole runs of hybrids in one process."""

import pytest
import torch
import transformers

from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.trainer import train
from hyperlaunch.verify.compare import verify
from tests.objectives.pair_files import random_pairs, run_of, save
from tests.recurrent.hybrids import VOCAB_SIZE, save_hybrid
from tests.train.runs import column, run_here

pytestmark = [pytest.mark.long, pytest.mark.slow]
PASSED = "The layout computes what one process would.\n"


def job_of(folder, name, keys):
    texts = [{"prompt": x["prompt"], "completion": x["chosen"]} for x in random_pairs(60)]
    data = "" if "objective=dpo" in keys else f"data.path={save(folder / 'texts.jsonl', texts)}"
    run = run_of(folder, name, f"model.pretrained={folder}/base data.tokenizer=bytes", data, keys)
    return preflight(Job(run), 1)


def test_a_run_that_began_unpacked_resumes_so(tmp_path):
    """As do those of releases that turned packing off for these models."""
    save_hybrid("lfm2", tmp_path / "base")
    run_here(train, job_of(tmp_path, "whole", "data.pack=false"))
    run_here(train, job_of(tmp_path, "parts", "data.pack=false train.steps=1"))
    assert job_of(tmp_path, "parts", "checkpoint.allow_changes=true").recipe.data.pack
    for steps in (2, 3):
        run_here(train, job_of(tmp_path, "parts", f"train.steps={steps}"))
    assert column(tmp_path / "parts") == column(tmp_path / "whole")


def test_another_recurrence_is_not_packed_and_takes_pairs_on_the_eager_engine(tmp_path):
    torch.manual_seed(0)
    config = transformers.MambaConfig(vocab_size=VOCAB_SIZE, hidden_size=16, num_hidden_layers=1)
    transformers.MambaForCausalLM(config).save_pretrained(tmp_path / "base")
    assert not job_of(tmp_path, "run", "").recipe.data.pack
    with pytest.raises(InputError, match=r"from one answer of a pair to the other.* engine=eager"):
        job_of(tmp_path, "run", "objective=dpo")
    assert run_here(verify, job_of(tmp_path, "run", "objective=dpo engine=eager")).endswith(PASSED)


def test_compiled_lora_on_wide_heads_passes_verify(tmp_path):
    save_hybrid("qwen3_5_text", tmp_path / "base", linear_key_head_dim=128, linear_value_head_dim=128)
    keys = "lora.rank=4 train.seq_len=256 train.global_batch_size=1 inductor.mode=regional"
    assert run_here(verify, job_of(tmp_path, "run", keys)).endswith(PASSED)
