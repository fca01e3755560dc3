# The shape of Qwen3.5-4B's text model, with random weights. Three layers of four are recurrent.
_target_: transformers.AutoModelForCausalLM
args:
  model_type: qwen3_5_text
  vocab_size: 248320
  hidden_size: 2560
  intermediate_size: 9216
  num_hidden_layers: 32
  num_attention_heads: 16
  num_key_value_heads: 4
  head_dim: 256
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  max_position_embeddings: 262144
  tie_word_embeddings: true
  rope_parameters: {rope_type: default, rope_theta: 10000000.0, partial_rotary_factor: 0.25}
