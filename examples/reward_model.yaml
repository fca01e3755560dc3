model: {_target_: reward_model.RewardModel, args: {length: "${train.seq_len}"}}
objective: {_target_: reward_model.bradley_terry}
data: {_target_: reward_model.pairs, args: {length: "${train.seq_len}"}, eval_fraction: 0.2}
train: {epochs: 8, seq_len: 128, global_batch_size: 16, micro_batch_size: 8}
optimizer: {lr: 3e-3}
launch: {nproc_per_node: 2}
