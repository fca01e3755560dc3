"""Each axis and schedule through the real launcher, with all its ranks on the stand-in."""

import json

import pytest

from tests.gpu.inputs import write_pretrained
from tests.gpu.layouts import CHATS, EAGER, GRAPHS, ON_EACH_AXIS, ON_ONE_RANK, Layout
from tests.gpu.running import plan_of, python, reads_on_host
from tests.gpu.trace import Trace
from tests.launch.launchers import losses

pytestmark = pytest.mark.rehearsal
LAYOUTS = {
    **ON_ONE_RANK,
    **ON_EACH_AXIS,
    "fp32": Layout(1, "precision=fp32"),
    "fp32_packed": Layout(1, f"precision=fp32 {CHATS}"),
    "three_axes": Layout(8, "pp.stages=2 tp.size=2 inductor.mode=none"),
}
QUICK = ("cp", "replayed")
ON_THE_EAGER_ENGINE = [name for name, layout in LAYOUTS.items() if EAGER in layout.overrides]
CAPTURED = [name for name in LAYOUTS if name not in ON_THE_EAGER_ENGINE]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.quick] * (name in QUICK)) for name in CAPTURED]
)
def test_a_layout_steps_without_a_fault(name, tmp_path):
    assert_no_fault(LAYOUTS[name], tmp_path)


@pytest.mark.parametrize("name", ON_THE_EAGER_ENGINE)
def test_the_eager_engine_trains_saves_and_resumes(name, tmp_path):
    """It has no plan, and reads from the device in each step, so it runs on the stand-in that computes."""
    layout = LAYOUTS[name]
    command = ["-m", "hyperlaunch", *layout.overrides, "model.dim=128", "model.num_layers=2"]
    command += [f"launch.nproc_per_node={layout.num_ranks}", "launch.max_restarts=0", f"run.dir={tmp_path}"]
    python(*command, "train.steps=2", values=True)
    assert "Resuming after step 2" in python(*command, "train.steps=4", values=True)
    found = dict(losses(tmp_path))
    assert len(found) == 4 and found[4] < found[1]


def test_the_ranks_of_a_torchrun_give_the_launchers_losses(tmp_path):
    """There the first rank does the launcher's checks, before it claims its GPU."""
    command = ["-m", "hyperlaunch", "+recipe=tiny", "inductor.mode=none", "train.steps=3"]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=gpu",
    ]
    python(*command, f"run.dir={tmp_path}/launcher", values=True, gpus=2)
    said = python(*torchrun, *command, f"run.dir={tmp_path}/torchrun", values=True, gpus=2)
    assert "on 2 x " in said and "2 x cpu" not in said
    assert len(found := losses(tmp_path / "torchrun")) == 3 and found == losses(tmp_path / "launcher")


def test_a_student_and_its_teacher_step_without_a_fault(tmp_path):
    teacher = write_pretrained(tmp_path / "teacher", "smollm2_135m", "model.num_layers=2")
    keys = (
        f"objective=distill objective.teacher={teacher} model.vocab_size=49152 loss.chunk_mb=32 pp.stages=2"
    )
    assert_no_fault(Layout(2, keys), tmp_path)


def test_symmetric_memory_is_registered_alike_on_all_ranks(tmp_path):
    assert_no_fault(Layout(2, "fsdp.reshard_after_forward=true fsdp.symmetric_memory=true"), tmp_path)
    first, second = (Trace(tmp_path / f"rank{rank}.tsv").all("window") for rank in (0, 1))
    assert first == second and {flags for *_, flags in first} == {"1"}  # NCCL_WIN_COLL_SYMMETRIC


def assert_no_fault(layout, tmp_path):
    overrides = [*layout.overrides, f"launch.nproc_per_node={layout.num_ranks}", "launch.max_restarts=0"]
    overrides += ["train.steps=7", f"run.dir={tmp_path}/run"]
    python("-m", "tests.gpu.watched", *overrides, trace=tmp_path)
    plan, is_replayed = plan_of(*overrides), GRAPHS in overrides
    for rank in range(layout.num_ranks):
        trace = Trace(tmp_path / f"rank{rank}.tsv")
        assert len(trace.steps) == 7
        assert trace.faults(5 if is_replayed else 3, reads_on_host(plan)) == []
        assert len(trace.all("graph_launch")) == (5 if is_replayed else 0)
        planned = plan.ranks[plan.target.mesh.index(rank, ["pp"])]
        sizes = (*trace.memory[:2], planned.peak_bytes, planned.reserved_bytes)
        print(f"rank {rank}: MiB allocated and reserved, then as planned:", *(size >> 20 for size in sizes))
        assert trace.memory.reserved_bytes <= planned.reserved_bytes
        # NCCL orders the communicators' launches, and connects when each is made.
        assert all(settings == ["1", "0"] for _, *settings in trace.all("communicator"))
        assert {link(event) for event in trace.all("message")} == {
            link(event) for event in trace.all("message") if int(event[2]) <= layout.num_ranks
        }, "a send or receive was not connected by a probe"


def link(message):
    kind, communicator, _, peer = message
    return kind, communicator, peer


@pytest.mark.quick
def test_the_8b_recipe_trains_saves_and_resumes_at_a_smaller_size(given, tmp_path):
    command = ["-m", "hyperlaunch", "+recipe=llama8b", "fsdp.reshard_after_forward=true", *given["text"]]
    command += ["model.num_layers=2", "model.dim=512", "model.ffn_dim=1024", "model.vocab_size=49152"]
    command += ["train.seq_len=1024", "checkpoint.every=2", f"run.dir={tmp_path}"]
    said = python(*command, "train.steps=3", gpus=2, card="a100")
    assert "2 x NVIDIA A100" in said and "bf" in said
    assert "regions" in (tmp_path / "logs/rank0.log").read_text().partition("pass compile")[2]
    assert "Resuming after step 3" in python(*command, "train.steps=4", gpus=2, card="a100")
    assert [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").open()] == [1, 2, 3, 4]
