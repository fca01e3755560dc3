model: {dim: 32, num_layers: 2}
objective: {_target_: rating_task.Rating}
data: {path: ratings.csv, eval_fraction: 0.2}
train: {epochs: 10, seq_len: 32, global_batch_size: 8, micro_batch_size: 8}
optimizer: {lr: 1e-3}
