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
  revision: null
  _target_: null
  args: {}
  freeze: []
  quantize: null
  kind: llama
  vocab_size: 256
  dim: 4
  num_layers: 1
  num_heads: 1
  num_kv_heads: 1
  head_dim: null
  ffn_dim: 4
  norm_eps: 1.0e-05
  tie_embeddings: true
  qkv_bias: false
  qk_norm: false
  padding_idx: null
  rope_theta: 10000.0
  rope_factor: 1.0
  rope_scaling: llama3
  rope_low_freq_factor: 1.0
  rope_high_freq_factor: 4.0
  rope_original_len: 8192
  kv_rank: null
  query_rank: null
  rope_dim: 64
  num_experts: 0
  experts_per_token: 2
  expert_dim: null
  num_dense_layers: 0
  router: softmax
  num_shared_experts: 0
  num_expert_groups: 1
  groups_per_token: 1
  routed_scale: 1.0
lora:
  rank: 0
  gate_up_rank: null
  alpha: null
  rank_stabilized: false
  dropout: null
  targets: []
  also_train: []
  init_from: null
objective:
  kind: next_token
  _target_: null
  args: {}
  aux_losses: {}
  z_loss: 0.0
  label_smoothing: 0.0
  loss: sigmoid
  beta: 0.1
  margin: 0.5
  cross_entropy_weight: null
  teacher: null
  teacher_revision: null
  temperature: 1.0
  divergence: forward
data:
  path:
  - /tmp/hyperlaunch-sample/questions.jsonl
  _target_: null
  args: {}
  weights: []
  eval_path: []
  eval_fraction: 0.0
  subset: []
  split: []
  eval_split: []
  revision: []
  tokenizer: null
  tokenizer_revision: null
  add_tokens: []
  chat_template: null
  allow_dropped: []
  shuffle: true
  pack: true
  fields:
    text: []
    prompt: []
    completion: []
    messages: []
    chosen: chosen
    rejected: rejected
    input_ids: null
    labels: labels
    role: role
    content: content
    system: system
    as_chat: false
train:
  steps: 3
  epochs: null
  seq_len: 192
  global_batch_size: 2
  micro_batch_size: 1
  max_grad_norm: 1.0
  check_memory: true
optimizer:
  kind: sgd
  _target_: null
  args: {}
  state_dtype: fp32
  lr: 0.5
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.0
  momentum: 0.0
  groups: []
lr_schedule:
  kind: constant
  warmup_steps: 0
  warmup_ratio: null
  total_steps: null
  decay_steps: null
  min_ratio: 0.1
checkpoint:
  every: 500
  per_epoch: 1
  keep: 3
  keep_best: false
  resume_from: null
  async: true
  init_from: null
  allow_changes: false
eval:
  every: 0
  per_epoch: 1
  patience: null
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
  reduce_dtype: fp32
  symmetric_memory: false
pp:
  stages: 1
  schedule: 1f1b
  chunks: 1
  cuts: []
tp:
  size: 1
  plan: {}
  rings: null
cp:
  size: 1
  mode: auto
ep:
  size: 1
  mode: auto
moe:
  aux_loss_weight: null
  z_loss_weight: 0.0
  bias_rate: 0.0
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
  slice_tokens: null
offload:
  optimizer: false
  activations: false
  weights: false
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
