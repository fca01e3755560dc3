# The shape of Qwen3.5-35B-A3B's text model, with random weights. Three layers of four are recurrent.
_target_: transformers.AutoModelForCausalLM
args:
  model_type: qwen3_5_moe_text
  vocab_size: 248320
  hidden_size: 2048
  num_hidden_layers: 40
  num_attention_heads: 16
  num_key_value_heads: 2
  head_dim: 256
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  num_experts: 256
  num_experts_per_tok: 8
  moe_intermediate_size: 512
  shared_expert_intermediate_size: 512
  max_position_embeddings: 262144
  rope_parameters: {rope_type: default, rope_theta: 10000000.0, partial_rotary_factor: 0.25}
