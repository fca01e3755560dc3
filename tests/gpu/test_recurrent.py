"""The kernels of recurrent layers on the stand-in: their values, and that no step waits for the device."""

import pytest

from tests.gpu.layouts import CHATS, HYBRID, PAIRS
from tests.gpu.running import plan_of, python
from tests.gpu.trace import Trace

pytestmark = pytest.mark.rehearsal
QUICK = "dtype1 and documents and delta"


@pytest.mark.parametrize("cases", [pytest.param(QUICK, marks=pytest.mark.quick), f"not ({QUICK})"])
def test_the_kernels_compute_what_the_plain_recurrence_does(cases):
    said = python("-m", "pytest", "-m", "gpu", "-k", cases, "tests/recurrent/test_kernels.py", values=True)
    assert " passed" in said and "skipped" not in said


@pytest.mark.parametrize(
    ("card", "data", "sentence"),
    [
        ("h100", PAIRS, "run on the kernels of flash-linear-attention"),
        ("t4", PAIRS, "run in chunks"),
        ("t4", CHATS, "run in chunks"),
    ],
)
def test_a_step_never_waits_for_the_device_and_stays_within_its_plan(card, data, sentence, tmp_path):
    """SimPO has no reference model, whose pass would come between the steps."""
    overrides = [*HYBRID.split(), *data.split(), *["objective.loss=simpo"] * (data == PAIRS)]
    overrides += ["train.seq_len=2048", "train.global_batch_size=1", "train.micro_batch_size=1"]
    overrides += ["inductor.mode=none", "launch.nproc_per_node=1", f"run.dir={tmp_path}/run"]
    plan, place = plan_of(*overrides, card=card), {"RANK": "0", "WORLD_SIZE": "1"}
    said = python("-m", "tests.gpu.one_rank", 5, *overrides, variables=place, trace=tmp_path, card=card)
    trace = Trace(tmp_path / "rank0.tsv")
    assert sentence in plan.scans and sentence in said
    # Branches have other sizes in each batch, so a later one may need another page.
    assert [fault for fault in trace.faults() if data != PAIRS or "allocates" not in fault] == []
    assert trace.memory.reserved_bytes <= plan.ranks[0].reserved_bytes
