# Sample answers to prompts, and learn from their rewards.
kind: grpo
