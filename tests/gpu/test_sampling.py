"""The embedded sampler, on the stand-in that computes."""

from pathlib import Path

import pytest
import torch

from tests.gpu.running import call, python

pytestmark = pytest.mark.rehearsal


def sample_on_one_gpu(folder, keys, stays_packed):
    from hyperlaunch.distributed.world import World
    from hyperlaunch.sampling import embedded, memory
    from hyperlaunch.sampling.memory import sampler_bytes
    from tests.sampling.standing import Standing, assert_are_answers_of, some_requests
    from tests.train.tuning import load_model, tuning_run

    embedded.keeps_packed = memory.keeps_packed = lambda *_: stays_packed
    folder, requests = Path(folder), some_requests(temperature=1.0)
    run = tuning_run(folder, "unused", *keys, "launch.device=cuda", "eval.prompts=[a]")
    standing = Standing.of(run, World.join("cuda", 60), folder / "run")
    sampler = standing.sampler()
    assert_are_answers_of(load_model(folder / "export"), requests, sampler.sample(requests), tolerance=0.1)

    loaded = torch.cuda.memory_allocated()
    sampler.release()
    freed = loaded - torch.cuda.memory_allocated()
    planned = sampler_bytes(standing.job, standing.model, torch.bfloat16, 1, 2**36).weights
    num_tensors = len(standing.engine.shards)  # The allocator rounds each up to 512 bytes.
    assert 0 < planned <= freed <= planned + 512 * num_tensors, (planned, freed)


@pytest.mark.parametrize(
    ("case", "stays_packed"), [("whole", False), ("qlora", False), ("qlora", True), ("experts", True)]
)
def test_one_gpu_copies_what_the_plan_says_and_gives_it_back(tmp_path, case, stays_packed):
    from tests.sampling.trained import trained

    call(sample_on_one_gpu, str(tmp_path), trained(tmp_path, case), stays_packed, values=True, gpus=1)


def test_a_pipeline_answers_eval_prompts_and_keeps_its_losses(tmp_path):
    from tests.train.runs import column, rows

    keys = "+recipe=tiny launch.device=cuda launch.max_restarts=0 pp.stages=2 train.steps=2 train.seq_len=16"
    keys += " train.global_batch_size=4 model.num_layers=2 inductor.mode=none"
    prompts = ["eval.prompts=[def,import]", "eval.every=1", "generation.max_tokens=3"]
    for name, more in (("plain", []), ("run", prompts)):
        python("-m", "hyperlaunch", *keys.split(), *more, f"run.dir={tmp_path / name}", values=True)
    assert column(tmp_path / "run") == column(tmp_path / "plain")
    assert [row["step"] for row in rows(tmp_path / "run", "answers")] == [1, 1, 2, 2]
