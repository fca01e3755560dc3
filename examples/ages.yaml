model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
objective:
  kind: grpo
  rewards: [ages.first_number]
  prompts_per_step: 4
  group_size: 8
generation: {max_tokens: 12, temperature: 0.8}
train: {steps: 12, seq_len: 160}
optimizer: {lr: 1e-5}
lr_schedule: {kind: constant, warmup_steps: 4}
eval: {every: 4}
