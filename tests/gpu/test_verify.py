"""`verify` on the stand-in that computes: each axis, schedule and kernel, and three planted faults."""

import math

import pytest

from tests.gpu.layouts import LAYOUTS, Layout
from tests.gpu.running import python

pytestmark = pytest.mark.rehearsal
# Most of a run's time goes into compiling, so layouts whose keys agree share one. Their ranks multiply.
COMBINED = [
    "fsdp+compiled+packed+replayed",
    "fsdp_offload+offload",
    "fsdp_fp8+fp8",
    "tp+1f1b",
    "tp_rings+gpipe",
    "cp_ring+interleaved",
    "cp_all_to_all+zero_bubble",
    "replicas+qlora",
    "cp_permutes+offload_replayed",
    "uncompiled+own_optimizer",
    "fsdp_fp16+fp16",
]
ALONE = [name for name in LAYOUTS if not any(name in each.split("+") for each in COMBINED)]
# The others run on an H100. A T4 has no bf16, and an A100 multiplies for experts in Triton.
CARDS = {"replicas+qlora": "t4", "ep_all_to_all": "a100", "flex": "rtx4090", "cp": "b200", "dpo": "rtx5090"}
CARDS["cp_recurrent"] = "t4"  # which scans in chunks
QUICK = "fsdp_offload+offload"
# Triton's interpreter is slow. A vocabulary that was unaligned stays so.
SMALLER = {
    "model.dim=256": "model.dim=128",
    "model.num_layers=4": "model.num_layers=2",
    "model.vocab_size=50257": "model.vocab_size=1001",
    "train.seq_len=256": "train.seq_len=128",
    "loss.chunk_mb=16": "loss.chunk_mb=1",
}


def verify(names, fault="none", status=0):
    parts = [LAYOUTS[name] for name in names.split("+")]
    keys = " ".join(dict.fromkeys(key for part in parts for key in part.keys.split()))
    assert len({key.partition("=")[0] for key in keys.split()}) == len(keys.split()), f"{keys} disagree"
    layout = Layout(math.prod(part.num_ranks for part in parts), keys)
    overrides = [SMALLER.get(key, key) for key in layout.overrides]
    if "pp.chunks" in keys:
        overrides.append("model.num_layers=4")
    if "model.num_experts" in keys:  # Their kernels run a program for each row.
        overrides += ["model.num_layers=1", "train.global_batch_size=2"]
    if "attention_models" in keys:  # Flex's run one for each small block of each head.
        overrides += ["+model.args.num_layers=1", "train.global_batch_size=2"]
    if "OwnHybrid" in keys:
        overrides.append("train.global_batch_size=2")
    overrides += [f"launch.nproc_per_node={layout.num_ranks}", "launch.max_restarts=0"]
    card = CARDS.get(names, "h100")
    if card == "t4":
        overrides.append("precision=fp16")
    return python("-m", "tests.gpu.verifying", fault, *overrides, status=status, card=card, values=True)


@pytest.mark.parametrize(
    "names", [pytest.param(names, marks=[pytest.mark.quick] * (names == QUICK)) for names in COMBINED + ALONE]
)
def test_a_layout_computes_what_one_process_would(names):
    said = verify(names)
    print(said)
    assert ("In fp16" if "fp16" in names or CARDS.get(names) == "t4" else "In bf16") in said
    assert "computes what one process would" in said


def test_a_wrong_argument_of_a_kernel_is_found():
    said = verify("fsdp_bf16", "wrong_argument", status=1)
    assert "differs from one plain process. In bf16" in said


def test_a_missing_wait_is_found():
    said = verify(QUICK, "missing_wait", status=1)
    assert "found a race" in said and "that NCCL's" in said


@pytest.mark.quick
def test_an_early_free_is_found():
    said = verify(QUICK, "early_free", status=1)
    assert "found a race" in said and "writes memory that a copy to the host reads" in said
