# Pre-train the shape of Llama 3.1 8B on one node of 8 GPUs, with FSDP.
# See what it needs first: hyperlaunch plan +recipe=llama8b hardware=h100
defaults:
  - model: llama8b

data:
  path: null  # Python's standard library. Name your own files here, relative to this recipe.
  tokenizer: null  # bytes. For real text, name a tokenizer: a folder or a hub id.

train:
  steps: 1000
  seq_len: 8192
  global_batch_size: 8  # one sequence for each GPU; multiples of 8 accumulate gradients
  micro_batch_size: 1

optimizer:
  lr: 3.0e-4
  weight_decay: 0.1
  groups: [no_decay]  # not on norms and biases

lr_schedule:
  kind: cosine
  warmup_steps: 100

fsdp:
  reshard_after_forward: auto  # frees only those gathered weights for which there is no room

recompute:
  policy: auto  # as little as the memory allows
