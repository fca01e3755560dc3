"""`verify` with pictures, on the stand-in that computes."""

import pytest

from tests.gpu.running import python

pytestmark = pytest.mark.rehearsal


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_vl", "model.train_vision=true pp.stages=2 launch.nproc_per_node=2 inductor.mode=none"),
        ("llava", "model.train_vision=true launch.nproc_per_node=2 inductor.cuda_graphs=true"),
        ("gemma3", "launch.nproc_per_node=1"),
    ],
)
def test_a_layout_with_pictures_computes_what_one_process_would(tmp_path, family, keys):
    from tests.pictures.families import save_family
    from tests.pictures.reference import write_chats

    given = [f"model.pretrained={save_family(family, tmp_path / 'model')}", "data.pictures=true"]
    given += [
        f"data.path={write_chats(tmp_path, (1, 0, 2))}",
        "train.seq_len=64",
        "train.global_batch_size=2",
    ]
    given += ["train.micro_batch_size=1", "launch.device=cuda", "launch.max_restarts=0", *keys.split()]
    said = python("-m", "tests.gpu.verifying", "none", *given, values=True)
    print(said)
    assert "In bf16" in said and "computes what one process would" in said
