"""The README's first command for GPUs, made small, on two stand-in GPUs that compute."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.gpu.inputs import write_text
from tests.gpu.running import python

pytestmark = pytest.mark.rehearsal
SMALL = [
    *(
        "model.num_layers=2",
        "model.dim=128",
        "model.num_heads=4",
        "model.num_kv_heads=2",
        "model.ffn_dim=256",
    ),
    *("model.vocab_size=264", "train.seq_len=128", "train.global_batch_size=4"),
    *("optimizer.lr=3e-3", "lr_schedule.kind=constant", "lr_schedule.warmup_steps=0", "checkpoint.every=2"),
    "train.ema_decay=0.5",  # The export then holds the average, which the resume has to carry over.
]
HEADLINE = ["-m", "hyperlaunch", "+recipe=llama8b", "fsdp.reshard_after_forward=true", *SMALL]
ON_THE_CPU = ["launch.device=cpu", "launch.nproc_per_node=1", "inductor.mode=none"]
NUM_STEPS = 8


def losses_of(folder):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(1, NUM_STEPS + 1))
    return torch.tensor([row["loss"] for row in rows], dtype=torch.float64)


def exported(folder):
    python("-m", "hyperlaunch", "export", folder, folder / "model", "--dtype", "fp32", values=True, gpus=2)
    weights = load_file(folder / "model/model.safetensors")
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def test_it_trains_resumes_and_exports_as_the_cpu_does(tmp_path):
    """The limits are three times what bf16 does to the same run on the CPU."""
    command = [*HEADLINE, f"data.path={write_text(tmp_path / 'text.txt')}"]
    gpu, fp32, bf16 = folders = [tmp_path / name for name in ("gpu", "fp32", "bf16")]
    said = python(*command, f"run.dir={gpu}", "train.steps=5", values=True, gpus=2)
    assert "2 x NVIDIA H100" in said
    assert "regions" in (gpu / "logs/rank0.log").read_text().partition("pass compile")[2]
    said = python(*command, f"run.dir={gpu}", f"train.steps={NUM_STEPS}", values=True, gpus=2)
    assert "Resuming after step 5" in said
    for folder in (fp32, bf16):
        python(
            *command, *ON_THE_CPU, f"precision={folder.name}", f"run.dir={folder}", f"train.steps={NUM_STEPS}"
        )

    found, expected, rounded = map(losses_of, folders)
    error, of_bf16 = ((x - expected).abs().max().item() for x in (found, rounded))
    print(
        f"\nLosses {found[0]:.3f} to {found[-1]:.3f}, off by {error:.1e}; by {of_bf16:.1e} in bf16 on the CPU"
    )
    assert expected[-1] < expected[0] - 1
    assert 0 < error <= 3 * of_bf16

    found, expected, rounded = map(exported, folders)
    error, of_bf16 = ((x - expected).norm().item() for x in (found, rounded))
    print(f"Exported weights off by {error:.1e}; by {of_bf16:.1e} in bf16 on the CPU")
    assert error <= 3 * of_bf16
