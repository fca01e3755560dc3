# The shape of Qwen3-4B, with random weights.
vocab_size: 151936
dim: 2560
num_layers: 36
num_heads: 32
num_kv_heads: 8
head_dim: 128
ffn_dim: 9728
qk_norm: true
tie_embeddings: true
norm_eps: 1.0e-6
rope_theta: 1000000.0
