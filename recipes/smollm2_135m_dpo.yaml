# Teach SmolLM2-135M-Instruct to prefer some answers to others. It runs on a CPU, and downloads 269 MB once.
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

objective: dpo

data:  # Records with `prompt`, `chosen` and `rejected`. Name your own files here, relative to this recipe.
  path: ../examples/pairs.jsonl
  fields: {as_chat: true}
  eval_fraction: 0.2

train:
  steps: 8
  seq_len: 256
  global_batch_size: 2  # enough for one or two ranks
  micro_batch_size: 1

optimizer:
  lr: 1.0e-5

eval:
  every: 4
