# The shape of Gemma 4 E4B's text model, with random weights. Over a third of them are a second table of tokens.
_target_: transformers.AutoModelForCausalLM
args:
  model_type: gemma4
  text_config:
    vocab_size: 262144
    hidden_size: 2560
    hidden_size_per_layer_input: 256
    intermediate_size: 10240
    num_hidden_layers: 42
    num_kv_shared_layers: 18
    num_attention_heads: 8
    num_key_value_heads: 2
    head_dim: 256
    global_head_dim: 512
    sliding_window: 512
    final_logit_softcapping: 30.0
