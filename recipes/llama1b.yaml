# Pre-train the shape of Llama 3.2 1B on one node, with FSDP over every GPU.
defaults:
  - model: llama1b

data:
  path: null  # Python's standard library. Name your own files here, relative to this recipe.
  tokenizer: null  # bytes. For real text, name a tokenizer: a folder or a hub id.

train:
  steps: 1000
  seq_len: 4096
  global_batch_size: 32
  micro_batch_size: 2

optimizer:
  lr: 3.0e-4
  weight_decay: 0.1
  groups: [no_decay]  # not on norms and biases

lr_schedule:
  kind: cosine
  warmup_steps: 100
