model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
objective:
  kind: grpo
  rewards: [ages.first_number]
  prompts_per_step: 4
  group_size: 8
generation: {max_tokens: 8, temperature: 0.8}
train: {steps: 24, seq_len: 128}
optimizer: {lr: 2e-5}
lr_schedule: {kind: constant, warmup_steps: 6}
eval: {every: 4}
