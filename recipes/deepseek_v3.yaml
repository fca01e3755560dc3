# Pre-train the shape of DeepSeek-V3 on 32 nodes of 8 GPUs.
# See what it needs first: hyperlaunch plan +recipe=deepseek_v3 hardware=h100
defaults:
  - llama8b
  - model: deepseek_v3

launch:
  nnodes: 32  # to train, give every node the same launch.rdzv_endpoint and run.dir

train:
  seq_len: 4096
  global_batch_size: 1024

optimizer:
  lr: 2.2e-4

pp:
  stages: 8

ep:
  size: 32

moe:
  aux_loss_weight: 0.006  # 1e-4 for each of 58 layers, since the term is their mean
  bias_rate: 0.001

fsdp:
  reshard_after_forward: true

recompute:
  policy: full
