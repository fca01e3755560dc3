"""An encoder with a head, on the stand-in. `layouts.py` has a decoder's."""

import pytest

from tests.data.making import write_records
from tests.gpu.running import python
from tests.gpu.trace import Trace
from tests.heads.bases import labelled, save_base

pytestmark = pytest.mark.rehearsal


def classifying(folder, keys, **fields):
    base = save_base(folder / "base", "bert", **fields)
    file = write_records(folder / "data.jsonl", labelled(60))
    keys += " objective=classify objective.labels=[0,1,2]"  # Nothing here resolves the job.
    keys += " train.seq_len=64 train.global_batch_size=2 train.micro_batch_size=1"
    return [*keys.split(), f"model.pretrained={base}", f"data.path={file}", "launch.max_restarts=0"]


def test_packed_texts_that_attend_both_ways_compute_what_one_process_would(tmp_path):
    overrides = classifying(tmp_path, "inductor.mode=none launch.nproc_per_node=2 cp.size=2")
    said = python("-m", "tests.gpu.verifying", "none", *overrides, values=True)
    assert "In bf16" in said and "computes what one process would" in said


def test_compiled_steps_with_dropout_never_wait_for_the_device(tmp_path):
    dropout = {"attention_probs_dropout_prob": 0.1, "hidden_dropout_prob": 0.1}
    overrides = classifying(tmp_path, "inductor.mode=regional launch.nproc_per_node=1", **dropout)
    variables = {"RANK": "0", "WORLD_SIZE": "1"}
    python(
        "-m",
        "tests.gpu.one_rank",
        4,
        *overrides,
        f"run.dir={tmp_path}/run",
        variables=variables,
        trace=tmp_path,
    )
    assert Trace(tmp_path / "rank0.tsv").faults() == []
