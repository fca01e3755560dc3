# Teach all of Qwen3-4B mathematics with GRPO, on one node of 8 GPUs. With generation.server, vLLM samples.
# It needs: pip install 'hyperlaunch[transformers,math]'
defaults:
  - objective: grpo

model:
  pretrained: Qwen/Qwen3-4B

data:
  # A few generated problems, enough to try the recipe. Name your own records with `prompt` and `answer` here.
  path: ../examples/problems.jsonl
  fields: {as_chat: true}

objective:
  rewards: [hyperlaunch.rewards.math_answer]
  prompts_per_step: 32
  group_size: 8

generation:
  max_tokens: 8192

train:
  steps: 300
  seq_len: 16384  # It holds a prompt with at least one answer. A group that fits computes its prompt once.

optimizer:
  lr: 1.0e-6

checkpoint:
  every: 20
  keep: 2

fsdp:
  reshard_after_forward: auto

recompute:
  policy: auto
