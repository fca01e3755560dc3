# The shape of gpt-oss-20b, with random weights.
_target_: transformers.AutoModelForCausalLM
args:
  model_type: gpt_oss
  vocab_size: 201088
  hidden_size: 2880
  intermediate_size: 2880
  num_hidden_layers: 24
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  sliding_window: 128
  num_local_experts: 32
  num_experts_per_tok: 4
  pad_token_id: 199999
