"""Steps that leave out padding, on the stand-in."""

import random

import pytest

from tests.gpu.running import plan_of, python
from tests.gpu.trace import Trace
from tests.objectives.pair_files import save

pytestmark = pytest.mark.rehearsal
KEYS = "model.dim=64 model.num_layers=2 inductor.mode=none train.micro_batch_size=1 launch.max_restarts=0"
# The lengths of the texts, and the run's keys.
CASES = {
    "two programs in a step": (
        [1000, 30, 40, 50, 20, 60, 10, 25],
        "data.pack=false train.seq_len=2048 train.global_batch_size=8 lora.rank=8 lora.dropout=0.1",
    ),
    "more documents than so short a row would take": (
        [4] * 126,
        "train.seq_len=4096 train.global_batch_size=2",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_shorter_programs_compute_what_one_process_would(tmp_path, name):
    (lengths, keys), draw = CASES[name], random.Random(0)
    file = save(tmp_path / "a.jsonl", [{"text": "".join(draw.choices("abcdef", k=n))} for n in lengths])
    overrides = [*KEYS.split(), *keys.split(), f"data.path={file}", "launch.nproc_per_node=2"]
    said = python("-m", "tests.gpu.verifying", "with_free_programs", *overrides, values=True)
    assert "In bf16" in said and "computes what one process would" in said


def test_steps_of_many_shapes_never_wait_for_the_device_and_stay_within_the_plan(tmp_path):
    draw = random.Random(0)
    lengths = [4000, *(min(int(draw.lognormvariate(6, 1)), 4000) + 2 for _ in range(36))]
    file = save(tmp_path / "a.jsonl", [{"text": "a" * length} for length in lengths])
    keys = "model.dim=512 inductor.mode=none data.pack=false train.seq_len=4096 train.global_batch_size=8"
    overrides = [*keys.split(), "train.micro_batch_size=1", "launch.nproc_per_node=1"]
    overrides += [f"data.path={file}", f"run.dir={tmp_path}/run"]
    variables = {"RANK": "0", "WORLD_SIZE": "1", "TRIMS_PADDING": "1"}
    python("-m", "tests.gpu.one_rank", 7, *overrides, variables=variables, trace=tmp_path)
    trace, planned = Trace(tmp_path / "rank0.tsv"), plan_of(*overrides).ranks[0]
    # A shape that comes for the first time may need another page.
    assert [fault for fault in trace.faults() if "allocates" not in fault] == []
    assert trace.memory.reserved_bytes <= planned.reserved_bytes
