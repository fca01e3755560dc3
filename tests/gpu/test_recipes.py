"""Each GPU recipe at its true size, one rank at a time, on a card with just what `plan` says it reserves."""

import math

import pytest

from hyperlaunch.config.places import shipped, yaml_files
from hyperlaunch.plan.machine import runtime_bytes
from tests.gpu.inputs import write_pretrained
from tests.gpu.running import plan_of, python, reads_on_host
from tests.gpu.trace import Trace

pytestmark = pytest.mark.rehearsal
FOR_CPUS = {"tiny", "tiny_moe", "shift", "smollm2_135m", "smollm2_135m_dpo"}
SAMPLING = {"qwen3_4b_grpo"}  # in test_reinforcement.py
RECIPES = {
    "llama8b": ("text", "+recipe=llama8b fsdp.reshard_after_forward=true"),
    "llama1b": ("text", "+recipe=llama1b"),
    "llama8b_sft": ("chats", "+recipe=llama8b_sft"),
    "llama8b_lora": ("chats", "+recipe=llama8b_lora"),
    "llama8b_qlora": ("chats", "+recipe=llama8b_qlora"),
    "llama8b_fp8": ("text", "+recipe=llama8b precision=fp8"),
    "llama8b_dpo": ("pretrained", "+recipe=llama8b_dpo"),
    "qwen3_5_4b_lora": ("qwen3_5_4b", "+recipe=qwen3_5_4b_lora"),
    "qwen3_5_35b_a3b": ("qwen3_5_35b_a3b", "+recipe=qwen3_5_35b_a3b"),
    "gemma4_e4b_lora": ("gemma4_e4b", "+recipe=gemma4_e4b_lora"),
    "gpt_oss_20b_lora": ("gpt_oss_20b", "+recipe=gpt_oss_20b_lora"),
    "gemma3_4b_pictures": ("pictures", "+recipe=gemma3_4b_pictures"),
    "llama70b": ("text", "+recipe=llama70b"),
    "qwen3_30b_a3b": ("text", "+recipe=qwen3_30b_a3b"),
    "deepseek_v3": ("text", "+recipe=deepseek_v3"),
    "llama8b_128k": ("text", "+recipe=llama8b train.seq_len=131072 cp.size=8 train.global_batch_size=1"),
}
# The others run on H100s. These have one card to themselves.
ON_ONE_CARD = {"qwen3_5_4b_lora": "rtx4090", "gemma4_e4b_lora": "rtx4090", "gpt_oss_20b_lora": "h100"}


@pytest.mark.quick
def test_every_gpu_recipe_is_rehearsed():
    assert yaml_files(shipped("recipes")).keys() - FOR_CPUS - SAMPLING <= RECIPES.keys()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.quick] * (name == "llama8b")) for name in RECIPES]
)
def test_a_recipe_runs_in_the_memory_of_its_plan(name, given, tmp_path):
    data, keys = RECIPES[name]
    inputs = given.get(data) or [
        *given["chats"],
        f"model.pretrained={write_pretrained(tmp_path / data, data)}",
    ]
    overrides, card = [*keys.split(), *inputs, f"run.dir={tmp_path}/run"], ON_ONE_CARD.get(name, "h100")
    if name in ON_ONE_CARD:
        overrides += ["launch.nproc_per_node=1", "train.global_batch_size=2"]
    plan = plan_of(*overrides, card=card)
    # `recompute.policy=auto` looks at the card, so it gets the one that was planned for.
    whole_card = plan.machine.memory_bytes if plan.kept else None
    # The stages in the middle of a pipeline hold only blocks, as the two ends do too.
    for planned in {rank.rank: rank for rank in (plan.ranks[0], plan.ranks[-1])}.values():
        size = plan.machine.world_size
        place = {"RANK": planned.rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": min(size, 8)}
        python(
            *("-m", "tests.gpu.one_rank", 4, *overrides, f"hardware={card}"),
            variables={name: str(value) for name, value in place.items()},
            mib=math.floor((whole_card or planned.reserved_bytes) / 2**20),
            trace=tmp_path,
            card=card,
        )
        trace = Trace(tmp_path / f"rank{planned.rank}.tsv")
        allocated, reserved, _ = (size / 2**30 for size in trace.memory)
        print(
            f"\n{name}, rank {planned.rank}: {allocated:.1f} GiB allocated and {reserved:.1f} reserved;",
            end=" ",
        )
        print(f"the plan has {planned.peak_bytes / 2**30:.1f} and {planned.reserved_bytes / 2**30:.1f}")
        assert trace.faults(reads=reads_on_host(plan)) == []
        assert trace.memory.reserved_bytes <= planned.reserved_bytes <= 1.05 * trace.memory.reserved_bytes
        assert planned.runtime_bytes == runtime_bytes(plan.machine.hardware, len(trace.all("communicator")))
