"""Published hybrids, packed and on each axis, against `transformers` with each document alone."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.export.command import export
from hyperlaunch.train.preflight import preflight
from hyperlaunch.train.trainer import train
from tests.family_trial import BATCH, LENGTH, STEPS, first_weight_off, steady_reference, write_data
from tests.published import load_as_named, save_published
from tests.ranks import on_ranks
from tests.train.runs import column
from tests.train.test_layouts import in_turn

pytestmark = [pytest.mark.ranks, pytest.mark.slow]
AXES = {"fsdp": "fsdp.reshard_after_forward=true", "pp": "pp.stages=2", "tp": "tp.size=2", "cp": "cp.size=2"}
DENSE = ("Qwen3.5", "Nemotron-H", "LFM2", "Falcon-H1")
MIXTURES = ("Qwen3.5 MoE", "Qwen3-Next", "Nemotron 3 Nano", "Granite 4.0 H", "LFM2 MoE")
RATE = 0.05


def save_with_long_memory(family, folder):
    """At the initial decays, most heads would forget a token long before a chunk ends."""
    save_published(family, folder)
    tensors = load_file(folder / "model.safetensors")
    for name, x in tensors.items():
        if name.endswith("A_log"):
            x.copy_(torch.linspace(-5, -1, len(x)))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("family", [*DENSE, *MIXTURES])
def test_packed_documents_train_as_they_would_alone(tmp_path, family):
    save_with_long_memory(family, tmp_path / "base")
    steps = [[document[None] for document in step] for step in write_data(tmp_path)["documents.jsonl"]]
    reference = steady_reference(load_as_named(tmp_path / "base").train(), steps, RATE)
    assert reference is not None

    keys = f"""model.pretrained={tmp_path}/base data.path={tmp_path}/documents.jsonl data.shuffle=false
        train.steps={STEPS} train.global_batch_size={BATCH} train.seq_len={LENGTH} train.max_grad_norm=null
        optimizer=sgd optimizer.lr={RATE} engine=graph inductor.mode=none launch.device=cpu""".split()
    axes = AXES | ({"ep": "ep.size=2"} if family in MIXTURES else {})
    runs = [compose([*keys, key, f"run.dir={tmp_path / axis}"]) for axis, key in axes.items()]
    assert preflight(Job(runs[0]), 2).recipe.data.pack
    on_ranks(2, in_turn, [(train, run) for run in runs])

    for axis in axes:
        assert column(tmp_path / axis) == pytest.approx(reference["losses"], rel=1e-5), axis
        export(tmp_path / axis, tmp_path / axis / "export")
        model = load_as_named(tmp_path / axis / "export")
        assert first_weight_off(model, reference, 1e-3) is None, axis
