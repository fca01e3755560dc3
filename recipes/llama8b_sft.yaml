# Fine-tune all of Llama 3.1 8B Instruct on chats, on one node of 8 GPUs.
model:
  pretrained: meta-llama/Llama-3.1-8B-Instruct  # gated: accept its licence and set HF_TOKEN, or name a folder

data:
  # A few example chats, enough to try the recipe. Name your own JSON Lines with `messages` here.
  path: ../examples/chat.jsonl
  eval_path: null

train:
  steps: 500
  seq_len: 4096
  global_batch_size: 16
  micro_batch_size: 1

optimizer:
  lr: 1.0e-5

lr_schedule:
  kind: cosine
  warmup_steps: 20

checkpoint:
  every: 100
  keep: 2

fsdp:
  reshard_after_forward: auto

recompute:
  policy: auto
