format_version: 1
run:
  dir: /tmp/hyperlaunch-sample/run
  seed: 0
launch:
  device: cpu
  nproc_per_node: null
  nnodes: '1'
  rdzv_endpoint: null
  max_restarts: 3
  timeout_s: 600.0
model:
  pretrained: null
  _target_: null
  args: {}
  freeze: []
  kind: llama
  vocab_size: 256
  dim: 2
  num_layers: 1
  num_heads: 1
  num_kv_heads: 1
  head_dim: null
  ffn_dim: 2
  norm_eps: 1.0e-05
  tie_embeddings: true
  qkv_bias: false
  qk_norm: false
  padding_idx: null
  rope_theta: 10000.0
  rope_factor: 1.0
  rope_low_freq_factor: 1.0
  rope_high_freq_factor: 4.0
  rope_original_len: 8192
lora:
  rank: 0
  alpha: null
  targets: []
data:
  path:
  - /tmp/hyperlaunch-sample/records.jsonl
  weights: []
  eval_path: []
  tokenizer: null
  chat_template: null
  shuffle: true
  pack: true
  fields:
    text: []
    prompt:
    - instruction
    - input
    completion:
    - output
    messages: []
    role: role
    content: content
train:
  steps: 2
  seq_len: 48
  global_batch_size: 1
  micro_batch_size: 1
  max_grad_norm: 1.0
  check_memory: true
optimizer:
  kind: sgd
  lr: 0.0003
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.0
  momentum: 0.0
lr_schedule:
  kind: constant
  warmup_steps: 0
  total_steps: null
  decay_steps: null
  min_ratio: 0.1
checkpoint:
  every: 500
  keep: 3
  async: true
  init_from: null
  allow_changes: false
eval:
  every: 0
  max_samples: null
log:
  every: 10
  tensorboard: false
  wandb_project: null
profile:
  steps: []
precision: auto
fsdp:
  enabled: true
  reshard_after_forward: false
  replicas: 1
  reduce_once: null
pp:
  stages: 1
  schedule: 1f1b
  chunks: 1
  cuts: []
tp:
  size: 1
  plan: {}
cp:
  size: 1
overlap:
  enabled: true
  prefetch_mb: 2048.0
bucketing:
  enabled: true
  size_mb: null
inductor:
  mode: none
  cuda_graphs: false
recompute:
  policy: none
  budget_mb: null
loss:
  chunk_mb: null
audit:
  allow: {}
passes:
  extra: []
  disable: []
  dump: false
hardware: null
search_path:
- /tmp/hyperlaunch-sample
