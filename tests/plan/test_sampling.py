"""What a plan counts for a run that samples."""

import pytest
import transformers

from hyperlaunch.plan.text import sampling_text
from tests.plan.planning import plan_of

GRPO = "+recipe=tiny objective=grpo generation.max_tokens=8 model.num_layers=1 hardware=h100"
GRPO += " launch.nproc_per_node=1 objective.rewards=[hyperlaunch.rewards.exact_match]"


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["", "generation.server=http://localhost:8000"])
def test_a_reward_model_counts_by_its_config_alone(tmp_path, sampler):
    """It has the shape of Qwen3-8B, and so 7,568,409,600 parameters with its head."""
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}
    config = transformers.Qwen3Config(num_key_value_heads=8, num_labels=1, dtype="bfloat16", **sizes)
    config.architectures = ["Qwen3ForSequenceClassification"]
    config.save_pretrained(tmp_path)
    keys = f"{GRPO} {sampler}".split()
    without, plan = plan_of(*keys), plan_of(*keys, f"objective.reward_model={tmp_path}")
    added = plan.fullest.needed_bytes - without.fullest.needed_bytes
    weights_and_context = 2 * 7_568_409_600 + plan.machine.hardware.context_gib * 2**30
    assert weights_and_context < added < 1.01 * weights_and_context
    assert "reward model takes" in sampling_text(plan) and "reward" not in sampling_text(without)
