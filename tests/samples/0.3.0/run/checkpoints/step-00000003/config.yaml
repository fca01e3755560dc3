format_version: 3
run:
  dir: /tmp/hyperlaunch-sample/run
  seed: 0
launch:
  device: cpu
  nproc_per_node: 2
  nnodes: '1'
  rdzv_endpoint: null
  max_restarts: 3
  timeout_s: 600.0
model:
  pretrained: /tmp/hyperlaunch-sample/base
  revision: null
  _target_: null
  args: {}
  freeze: []
  train_vision: false
  quantize: null
  kind: llama
  vocab_size: 256
  dim: 128
  num_layers: 4
  num_heads: 4
  num_kv_heads: 2
  head_dim: null
  ffn_dim: null
  norm_eps: 1.0e-05
  tie_embeddings: false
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
  rank: 2
  gate_up_rank: null
  alpha: null
  rank_stabilized: false
  dropout: null
  targets:
  - v_proj
  also_train:
  - embed_tokens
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
  on_policy: false
  prompts_per_step: null
  group_size: 8
  rewards: []
  reward_weights: []
  reward_args: {}
  reward_model: null
  reward_model_revision: null
  reward_timeout_s: 60.0
  environment: null
  environment_args: {}
  max_turns: 8
  scale_rewards: group
  normalize: step
  cut_off: keep
  overlong_tokens: 0
  kl_weight: 0.0
  updates_per_step: 1
  clip_low: 0.2
  clip_high: 0.2
  labels: []
  center_weight: 0.0
generation:
  max_tokens: 256
  temperature: 1.0
  server: null
  server_dir: null
  server_wait_s: null
  server_timeout_s: 1800.0
  server_gpus: 1
  server_args: []
  merge_adapter: false
  cache_gib: null
  ahead: false
  max_correction: 2.0
  max_gap: null
data:
  path:
  - /tmp/hyperlaunch-sample/tokens.npy
  _target_: null
  args: {}
  weights: []
  eval_path:
  - /tmp/hyperlaunch-sample/tokens.npy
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
  share_prefixes: null
  pictures: null
  processor_args: {}
  max_picture_pixels: 80000000
  fetch_urls: false
  feature_cache_gib: 20.0
  fields:
    text: []
    prompt: []
    completion: []
    messages: []
    text_pair: []
    label: null
    chosen: chosen
    rejected: rejected
    input_ids: null
    labels: labels
    role: role
    content: content
    images: []
    system: system
    as_chat: false
train:
  steps: 3
  epochs: null
  seq_len: 8
  global_batch_size: 4
  micro_batch_size: 1
  max_grad_norm: 1.0
  check_memory: true
  callbacks:
  - _target_: sample_callback.Total
    args: {}
  ema_decay: 0.8
optimizer:
  kind: adamw
  _target_: null
  args: {}
  state_dtype: fp32
  lr: 0.05
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.0
  momentum: 0.0
  groups: []
lr_schedule:
  kind: cosine
  _target_: null
  args: {}
  warmup_steps: 0
  warmup_ratio: null
  total_steps: 6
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
  prompts: []
  as_chat: auto
log:
  every: null
  answers_every: 20
  tensorboard: false
  wandb_project: null
  mlflow_experiment: null
profile:
  steps: []
engine: auto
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
  extra:
  - _target_: sample_pass.Nothing
    after: canonicalize
  disable: []
  dump: false
hardware: null
search_path:
- /tmp/hyperlaunch-sample
